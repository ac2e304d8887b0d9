"""The job that hands a branch's results to production."""

from functools import partial
from typing import Any

from pydantic import Field

from kfm_dagster.engine.branches import staging
from kfm_dagster.engine.branches.outlook import outlook
from kfm_dagster.plugin.jobs.call import Call, Decision
from kfm_dagster.plugin.planning import plan_project


class _Stage(Decision):
    branch: str = Field(description="The branch whose results production may reuse.")
    run_config: dict[str, Any] = Field({}, description="The assets' run config, if they take any.")


def stage(call: Call, form: _Stage) -> None:
    """Copy a branch's results to production, whose runs then reuse them. It moves no head."""
    name, definitions = form.branch.strip(), call.project.definitions()
    handed = staging.stage(call.engine, name, definitions, call.asked(form))
    plan = partial(plan_project, call.project, call.context.instance, run_config=form.run_config)
    found = outlook(call.engine, name, handed, plan, definitions)
    call.say(*found.lines())
    rows = (
        (each.dataset, each.partition, each.checksum, "yes" if each.reuse else "no", " ".join(each.reasons))
        for each in found.results
    )
    call.table("results", ("Dataset", "Partition", "Checksum", "Reused", "Why"), rows)
