"""`days` copies a source file for each partition, as a range whose commits are batched."""

import math
from unittest import mock

from kfm_dagster.engine import ahead, lifecycle
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.sources.source import Source
from tests.proof.pipeline import content

DAYS = "xyz"
IN_A_BATCH = ("batch.before_commit", "batch.committed")


def run(pipeline, version=None):
    """With a `version`, that arrives first."""
    (folder := pipeline.folder / "days").mkdir(exist_ok=True)
    for day in DAYS if version else ():
        (part := folder / "part").write_bytes(content(version))
        part.replace(folder / f"{day}_v{version}")
    definition = Definition(dataset="days", source=Source(folder / "{partition}_v{revision}"))
    works = [Work(definition=definition, partition=day, body=_copy) for day in DAYS]
    # On a busy machine no slot would be quick enough.
    with mock.patch.object(ahead, "QUICK", math.inf):
        return lifecycle.run(pipeline.engine, works)


def _copy(step, *_):
    return Produced(value=step.source.read_bytes())
