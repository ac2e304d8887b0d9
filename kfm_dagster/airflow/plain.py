"""Reading one of our tasks' results in a plain task."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import get_current_context

from kfm_dagster.airflow.nodes import Nodes
from kfm_dagster.airflow.references import references_in, refuse_replaced
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.watched import load_as_read, load_input
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.records import Input
from kfm_dagster.versioning.reads.watch import current


def load(result: Any, *, protected: bool = False) -> Any:
    """The value of a task's result, in another task of its DAG. A mapped task's are a dict by partition.

    Airflow logs what a plain task returns and keeps it in XCom, so `protected` data must be asked for.
    """
    references = references_in(result)
    engines = {each.dataset: each.engine for each in Nodes(get_current_context()["dag"]).all.values()}
    if len(datasets := {each.slot.dataset for each in references}) != 1 or not datasets <= engines.keys():
        raise UsageError(
            "load takes the result of one kfm task of this DAG. For any other dataset, write "
            "Manager().load(DATASET, PARTITION)."
        )
    engine = engines[datasets.pop()]
    reads = versions.as_inputs(engine, [each.slot for each in references])
    refuse_replaced(engine, references)
    values = {each.slot.partition: _value(engine, each, protected) for each in reads}
    return values.popitem()[1] if isinstance(result, Mapping) else values


def _value(engine: Engine, read: Input, protected: bool) -> Any:
    if current():
        # In one of our own bodies it is a read, and passes on its protection.
        return load_as_read(engine, read.slot, None, None)
    if (read.protection.guarded or read.protection.takedowns) and not protected:
        raise Refused(
            f"{read.slot} is protected, and Airflow keeps what a plain task returns or logs. Make this a "
            "kfm task or, if no value will leave it, write load(..., protected=True)."
        )
    return load_input(engine, read)
