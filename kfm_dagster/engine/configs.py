"""The config that a replay needs. The ledger and its WAL cannot be erased, so they hold only digests."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import attempts, history
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.records import Operation, Slot


def keep(engine: Engine, config: Mapping[str, Any]) -> str | None:
    """Gives its key in the private store."""
    if not config:
        return None
    key = f"config/{engine.store.keyed_digest(config, create=True)}.json"
    engine.store.private.put(key, json.dumps(config).encode())
    return key


def of(engine: Engine, operation: Operation) -> Mapping[str, Any]:
    if operation.config_file is None:
        return operation.config
    try:
        config: Mapping[str, Any] = json.loads(engine.store.read(operation.config_file))
    except FileNotFoundError:
        raise ArtifactDamaged(
            f"The config that {operation.recipe.slot} was built with is missing from the store. "
            f"Put {engine.store.private.url(operation.config_file)} back from a backup."
        ) from None
    return config


def heads(engine: Engine, slots: Iterable[Slot]) -> dict[Slot, Operation]:
    """The operation behind each slot's head."""
    with engine.session() as session:
        return history.head_operations(session, slots)


def attempted(engine: Engine, dataset: str) -> dict[Slot, Attempt]:
    """The latest attempt at each of the dataset's slots that was no replay."""
    with engine.session() as session:
        return attempts.latest(session, dataset, replays=False)
