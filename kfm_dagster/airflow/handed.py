"""Arguments that a plain task hands over. They may be a dataset's rows, so they must stay erasable."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from kfm_dagster.airflow import context, internals
from kfm_dagster.airflow.declaration import CONFIG, PARTITION
from kfm_dagster.airflow.inputs import replacing
from kfm_dagster.airflow.nodes import Node
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.model.config_records import WITHHELD
from kfm_dagster.model.errors import Blocked, Refused

_DIGEST = "kfm/digest"


def fields(node: Node, config: Collection[str]) -> set[str]:
    """The fields of the config that come from an XCom."""
    given = {name for name, each in {**node.written, **node.expanded}.items() if _is_handed(each)}
    unnamed = set(config) - node.config.keys() - context.VALUES if given & {"", CONFIG} else set()
    return given.intersection(config) | unnamed


def _is_handed(value: Any) -> bool:
    found = []

    def look(_: str, part: Any) -> Any:
        tasks = part.iter_references() if isinstance(part, internals.ResolveMixin) else ()
        found.append(
            any(not Node.of(each) for each, _ in tasks) or (isinstance(part, str) and "xcom" in part)
        )
        return part

    replacing("", value, look)
    return any(found)


def withheld(engine: Engine, config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """What is recorded in place of these fields. No erasure reaches the record of a config."""
    return {name: {WITHHELD: True, _DIGEST: _digest(engine, config[name])} for name in names}


def _digest(engine: Engine, value: Any) -> str:
    plain = to_jsonable_python(value, serialize_unknown=True, bytes_mode="hex")
    return engine.store.keyed_digest(plain, create=True)


def refuse_another(node: Node, config: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    """A replay takes what was withheld from its own run, so that must be the same."""
    for name, each in record.items():
        then = each.get(_DIGEST) if isinstance(each, Mapping) else None
        if then and then != _digest(node.engine, config.get(name)):
            raise Blocked(
                f"{node.task_id} cannot be replayed, since a plain task now gives another {name}. The "
                "earlier one may have held a dataset's rows, so it was not recorded."
            )


def refuse_as_partition(node: Node, before: Sequence[Upstream]) -> None:
    """Partition keys are shown everywhere and never erased, so only the user may make one of such data."""
    if not node.mapped or node.partition is not None or PARTITION in node.expanded:
        return
    of_the_group = (each for each in node.written.values() if internals.is_of_a_group(each))
    if not any(map(_is_handed, node.expanded.values() or of_the_group)):
        return
    for each in (each for each in before if each.protection.guarded or each.protection.takedowns):
        raise Refused(
            f"{node.task_id} is mapped over values that may come from {each.slot.dataset}, which is "
            "protected, and they would become its partition keys. State the keys, as with "
            'partition="{{ ti.map_index }}".'
        )
