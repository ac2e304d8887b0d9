"""`kfm.jobs`: the plan and an operator's decisions as Dagster jobs, each with a form in the UI."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_type_hints

import dagster as dg
from pydantic import Field

from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.admin.signing import Signing
from kfm_dagster.engine.admin.takedown import Takedown
from kfm_dagster.engine.queries import plans
from kfm_dagster.model.errors import KfmError, Refused, UsageError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.io_manager import engine_in
from kfm_dagster.plugin.planning import plan_project
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads

# Retried, a rollback could go back two versions.
_ONCE = {"dagster/max_retries": "0"}


class _Decision(dg.Config):
    who: str = Field(description="Who asks. Dagster does not know, so this is recorded as you write it.")
    reason: str = Field(description="Why, for the record.")


class _Rollback(_Decision):
    dataset: str | None = Field(None, description="The dataset, unless you name a run.")
    partition: str | None = Field(None, description="Its partition, if it has any.")
    to: int | None = Field(None, description="The version to go to. Default: the last good one.")
    run: str | None = Field(None, description="Take back all that this run published.")
    downstream: bool = Field(False, description="Also take back what was built from it.")
    dry_run: bool = Field(False, description="Only log the plan.")


class _Held(_Decision):
    dataset: str = Field(description="The dataset whose result is held.")
    partition: str | None = Field(None, description="Its partition, if it has any.")
    checksum: str = Field(description="The result that you looked at: kfm/checksum on its failed check.")


class _Approval(_Held):
    signatures: list[str] = Field(
        [], description="The approvers' signatures, if it needs any: each file's text."
    )


class _Takedown(_Decision):
    dataset: str = Field(
        description="The dataset to take out of public view, with all that was built from it."
    )
    partition: str | None = Field(None, description="Default: all of them.")
    earlier: bool = Field(False, description="Only the versions before the published one.")
    dry_run: bool = Field(False, description="Only log what it would reach.")


class _Freeze(_Decision):
    dataset: str | None = Field(None, description="Default: everything.")


class _Plan(dg.Config):
    dataset: str | None = Field(None, description="Default: everything.")
    partition: str | None = Field(None, description="Default: all of them.")


class _Verify(dg.Config):
    dataset: str | None = Field(None, description="Default: everything.")
    deep: bool = Field(False, description="Read every version's bytes.")


def jobs(
    *, io_manager_key: str = "io_manager", assets: Iterable[dg.AssetsDefinition] = ()
) -> list[dg.JobDefinition]:
    """Jobs to plan, roll back, approve, reject, take down, verify, freeze and unfreeze, such as kfm_plan.

    Args:
        io_manager_key: The key of the kfm.IdempotentIOManager. Any but the default ends the jobs' names.
        assets: Needed only for `execute_in_process`, where Dagster does not tell a job of the assets.
    """
    given = list(assets)
    actions = (_plan, _rollback, _approve, _reject, _takedown, _verify, _freeze, _unfreeze)
    return [_job(action, io_manager_key, given) for action in actions]


def _job(
    action: Callable[["_Call", Any], None], key: str, assets: list[dg.AssetsDefinition]
) -> dg.JobDefinition:
    name = f"kfm{action.__name__}" + ("" if key == "io_manager" else f"_{key}")
    form = get_type_hints(action)["form"]

    @dg.op(
        name=f"{name}_form",
        config_schema=form.to_fields_dict(),
        required_resource_keys={key},
        out=dg.Out(dg.Nothing),
    )
    def step(context: dg.OpExecutionContext) -> None:
        try:
            action(_Call(context, _project(context, key, assets)), form(**context.op_config))
        except KfmError as error:
            raise dg.Failure(str(error), allow_retries=False) from None

    @dg.job(name=name, description=action.__doc__, executor_def=dg.in_process_executor, tags=_ONCE)
    def job() -> None:
        step()

    return job


def _project(context: dg.OpExecutionContext, key: str, assets: list[dg.AssetsDefinition]) -> Project:
    whole = internals.graph_of_location(context)
    graph = Graph.of_assets(assets) if whole is None else Graph(whole)
    return Project(engine_in(context.resources, key, "kfm.jobs"), graph, key)


@dataclass(frozen=True)
class _Call:
    context: dg.OpExecutionContext
    project: Project

    def asked(self, form: _Decision) -> decisions.Asked:
        if not form.who.strip():
            raise UsageError("A decision needs the name of who asks, for the record.")
        self.project.engine.require_ledger()
        return decisions.Asked(form.who.strip(), form.reason, Run(self.context.run_id, self.context.job_name))

    def dataset(self, name: str | None) -> str | None:
        if name is not None and not self.project.keys:
            raise UsageError("This job knows no assets. For execute_in_process, write kfm.jobs(assets=...).")
        return None if name is None else self.project.dataset(name)

    def slot(self, name: str, partition: str | None) -> Slot:
        slot = Slot(self.dataset(name) or "", partition or "")
        if self.project.graph.spec(self.project.keys[slot.dataset]).partitions_def and not partition:
            raise UsageError(f"{slot.dataset} is partitioned. Name the partition too.")
        return slot


def _plan(call: _Call, form: _Plan) -> None:
    """Show what each slot needs, and why. It changes nothing."""
    names = [name] if (name := call.dataset(form.dataset)) else []
    found = plan_project(call.project, call.context.instance, names, partition=form.partition)
    rows, summary = list(plans.rows(found)), plans.summary(found) if found else "There is no slot to plan."
    for dataset, partitions, action, block, _, why in rows:
        call.context.log.info(
            f"{Slot(dataset, partitions)}: {action}{f', blocked by {block}' if block else ''}. {why}"
        )
    call.context.log.info(summary)
    records = [dg.TableRecord(dict(zip(plans.HEADERS, map(str, row), strict=True))) for row in rows]
    schema = dg.TableSchema([dg.TableColumn(name) for name in plans.HEADERS])
    call.context.add_output_metadata({"summary": summary, "plan": dg.MetadataValue.table(records, schema)})


def _rollback(call: _Call, form: _Rollback) -> None:
    """Go back to an earlier version of a dataset, or take back all that a run published."""
    done = rollback(
        call.project.engine,
        call.project.declared_or_bare,
        call.asked(form),
        slot=None if form.dataset is None else call.slot(form.dataset, form.partition),
        to=form.to,
        run_id=form.run,
        downstream=form.downstream,
        dry_run=form.dry_run,
        beyond=call.project.beyond,
    )
    if not form.dry_run:
        report_heads(call.project, call.context.instance, [each.slot for each in done.moved])
    for line in done.lines():
        call.context.log.info(line)


def _approve(call: _Call, form: _Approval) -> None:
    """Publish a result that is held for approval."""
    project, slot = call.project, call.slot(form.dataset, form.partition)
    signing = Signing(signatures={str(at): each for at, each in enumerate(form.signatures)})
    definition = project.definition(slot.dataset)
    if missing := approvals.approve(
        project.engine, definition, slot, form.checksum, call.asked(form), signing
    ).missing:
        raise Refused(f"The signatures are on record, and {slot} still needs {missing}.")
    report_heads(project, call.context.instance, [slot])
    call.context.log.info(f"Approved and published {slot}.")


def _reject(call: _Call, form: _Held) -> None:
    """Turn down a result that is held for approval."""
    project, slot = call.project, call.slot(form.dataset, form.partition)
    approvals.reject(project.engine, project.definition(slot.dataset), slot, form.checksum, call.asked(form))
    call.context.log.info(f"Rejected the held result of {slot}.")


def _takedown(call: _Call, form: _Takedown) -> None:
    """Take a dataset, and all that was built from it, out of public view. It erases nothing."""
    project, asked = call.project, call.asked(form)
    target = Slot(call.dataset(form.dataset) or "", form.partition or "")
    request = Takedown(
        project.engine, project.definitions(), target, form.earlier, False, project.stored_elsewhere
    )
    done = request.plan() if form.dry_run else request.carry_out(asked)
    if not form.dry_run:
        report_heads(
            project, call.context.instance, [each for each in done.reached if each.dataset in project.keys]
        )
    for line in done.lines():
        call.context.log.info(line)


def _verify(call: _Call, form: _Verify) -> None:
    """Check the ledger and the store against each other. It changes nothing."""
    faults = call.project.verify(call.dataset(form.dataset), deep=form.deep)
    for each in faults:
        call.context.log.error(f"{each.slot or each.kind}: {each.problem} {each.repair}")
    if faults:
        raise dg.Failure(f"Faults found: {len(faults)}. The log has each one's repair.", allow_retries=False)
    call.context.log.info("No fault was found.")


def _freeze(call: _Call, form: _Freeze) -> None:
    """Stop new publications. Duplicates, replay and rollback still work."""
    decisions.freeze(call.project.engine, call.dataset(form.dataset), call.asked(form))
    call.context.log.info(f"Froze {form.dataset or 'everything'}.")


def _unfreeze(call: _Call, form: _Freeze) -> None:
    """Lift a freeze."""
    decisions.unfreeze(call.project.engine, call.dataset(form.dataset), call.asked(form))
    call.context.log.info(f"Lifted the freeze on {form.dataset or 'everything'}.")
