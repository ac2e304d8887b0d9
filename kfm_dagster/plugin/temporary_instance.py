"""A temporary Dagster instance that is set up when it is first used."""

from typing import Any, Self

import dagster as dg


class TemporaryInstance(dg.DagsterInstance):
    """Making the databases takes a quarter of a command that has nothing to do, and so never uses them."""

    def __init__(self) -> None:
        self._made: dg.DagsterInstance | None = None

    @property
    def is_ephemeral(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if self._made is None:
            made = dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})
            # Its storages refer back to it, so the two share one state.
            self.__dict__ = vars(made)
            self._made = made
        return object.__getattribute__(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._made is not None:
            self._made.dispose()
