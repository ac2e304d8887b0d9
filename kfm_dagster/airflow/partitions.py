"""Which partition a task instance makes."""

from collections.abc import Mapping
from typing import Any

from kfm_dagster.airflow.declaration import PARTITION
from kfm_dagster.airflow.inputs import Given
from kfm_dagster.airflow.internals import is_of_a_group
from kfm_dagster.airflow.nodes import Node, key_of
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Slot


def partition_of(node: Node, stated: Any, arguments: Mapping[str, Any], inputs: Mapping[str, Given]) -> str:
    """What the task states. A mapped one that states none has its input's, or what it maps over."""
    if (stated := arguments.get(PARTITION, stated)) is not None or node.partition is not None:
        if not (key := key_of(stated)) or key == "None":
            raise UsageError(f"The partition of {node.task_id} is empty in this run, or is not a text.")
        return key
    if not node.mapped:
        return ""
    single = (each.references[0] for each in inputs.values() if not each.fans_in)
    inherited = dict.fromkeys(each.slot.partition for each in single if each.mapped)
    of_the_group = [name for name, each in node.written.items() if is_of_a_group(each)]
    names = arguments.keys() - node.written.keys() if node.expanded else of_the_group
    if not (key := key_of(*inherited, *(arguments[name] for name in sorted(names)))):
        raise UsageError(
            f"Each instance of {node.task_id} needs a partition of its own. Write .expand(partition=[...]), "
            'or a template such as partition="{{ task.op_kwargs.site.id }}".'
        )
    return key


def refuse_if_shared(instance: Any, slot: Slot) -> None:
    """Each instance of a mapped task says which slot it makes and then looks, so the later of two sees it."""
    key = f"kfm/slot {sha256(slot.partition)[-24:]}".replace("/", "_").replace(" ", "_")
    instance.xcom_push(key, instance.map_index)
    said = instance.xcom_pull(task_ids=[instance.task_id], key=key)
    for other in set(said) - {instance.map_index, None}:
        # An instance that was cleared keeps its XComs until it starts again.
        states = instance.get_task_states(
            dag_id=instance.dag_id, task_ids=[instance.task_id], run_ids=[instance.run_id], map_index=other
        )
        if {"running", "success"} & set(states.get(instance.run_id, {}).values()):
            raise UsageError(
                f"The instances {other} and {instance.map_index} of {instance.task_id} would both make "
                f"{slot}. Give each a partition of its own, as with .expand(partition=[...])."
            )
