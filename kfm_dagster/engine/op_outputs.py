"""Values that pass between the steps of one run. They are stored like artifacts, and never published."""

from collections.abc import Sequence
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import NotPublished, Refused
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Artifact
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.text import from_text, to_text

# Under `private/`. Each object there is an Artifact as JSON.
PREFIX = "outputs/"


def save(engine: Engine, identifier: Sequence[str], value: Any) -> None:
    store, retry = engine.store, engine.retry or Retry()
    with store.stage(value) as staged:
        # The name comes first, so that gc never takes the bytes for an orphan.
        retry.call(
            lambda: store.private.put(_key(identifier), to_text(staged.artifact).encode(), overwrite=True)
        )
        # A gc that has not seen the name ends its batch before this can pass.
        with engine.session() as session, session.transaction():
            purged = slots.controls(session).decisions("purge", staged.artifact.checksum)
        if purged:
            raise Refused(
                f"The op output {'/'.join(identifier)} would bring back {staged.artifact.checksum}, "
                "which was purged. See: kfm audit"
            )
        retry.call(lambda: store.keep(staged))


def load(engine: Engine, identifier: Sequence[str], annotation: Any = Any) -> Any:
    try:
        named = (engine.retry or Retry()).call(lambda: engine.store.private.read(_key(identifier)))
    except FileNotFoundError:
        raise NotPublished(
            f"The op output {'/'.join(identifier)} is not in the store. Run that op again."
        ) from None
    return engine.load(from_text(Artifact, named), annotation)


def _key(identifier: Sequence[str]) -> str:
    return PREFIX + "/".join(map(path_segment, identifier)) + ".json"
