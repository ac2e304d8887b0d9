"""Jobs that decide which version a slot has next."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from kfm_dagster.engine.admin import decisions, intake, repeats
from kfm_dagster.engine.admin import rollback as rollbacks
from kfm_dagster.engine.admin.accepting import Acceptance
from kfm_dagster.engine.queries import runs, versions
from kfm_dagster.model.errors import NotPublished, Refused, UsageError
from kfm_dagster.model.journal import Began
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.urls import redacted
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.jobs.call import Call, Decision, blank
from kfm_dagster.plugin.location import Location
from kfm_dagster.plugin.steps import config


class _Rollback(Decision):
    dataset: str | None = blank("The dataset, unless you name a run.")
    partition: str | None = blank("Its partition, if it has any.")
    to: int | None = Field(None, description="The version to go to. Default: the last good one.")
    run: str | None = blank("Take back all that this run published. The start of its id is enough.")
    downstream: bool = Field(False, description="Also take back what was built from it.")
    dry_run: bool = Field(False, description="Only log the plan.")


class _Invalidate(Decision):
    dataset: str = Field(description="The dataset whose body must run again.")
    partition: str | None = blank("Default: all of them.")


class _Accept(Decision):
    dataset: str | None = blank("Default: everything.")
    partition: str | None = blank("Default: all of them.")
    verify: int = Field(3, description="How many slots of each dataset to replay first.")
    run_config: dict[str, Any] = Field({}, description="The assets' run config, if they take any.")


class _Withdraw(Decision):
    id: str = Field(description="A source revision's id from kfm_history, the start of it, or its event_id.")


def rollback(call: Call, form: _Rollback) -> None:
    """Go back to the last good version, or to one that you add as `to`, or take back a run's versions."""
    engine, asked = call.engine, call.asked(form)
    if form.partition and not form.dataset:
        raise UsageError("A partition needs a dataset.")
    slot = call.slot(form.dataset, form.partition) if form.dataset else None
    own = [each for each in call.latest if each.decision.action == "rollback" and not each.decision.target]
    if not form.dry_run and call.is_repeat(stands=all(repeats.head_stands(engine, each) for each in own)):
        return
    if slot and form.to is None:
        _refuse_second_step(call, slot, asked)
    done = rollbacks.rollback(
        engine,
        call.project.declared_or_bare,
        asked,
        slot=slot,
        to=form.to,
        run_id=runs.run_named(engine, form.run, call.context.instance.get_run_ids()) if form.run else None,
        downstream=form.downstream,
        dry_run=form.dry_run,
        beyond=call.project.beyond,
    )
    if not form.dry_run:
        call.report([each.slot for each in done.moved])
    call.say(*done.lines())


def _refuse_second_step(call: Call, slot: Slot, asked: decisions.Asked) -> None:
    """A form that comes again with one more field set, such as `downstream`, means the same bad version."""
    last = repeats.last(call.engine, slot, "rollback")
    again = last and (last.decision.who, last.decision.reason) == (asked.who, asked.reason.strip())
    if last and again and repeats.head_stands(call.engine, last):
        raise Refused(
            f"You have rolled {slot} back for this reason already. Nothing was done. To bring its readers "
            f"in line, materialize them. To go further, name a version as `to`: {slot.command('history')}"
        )


def invalidate(call: Call, form: _Invalidate) -> None:
    """Make the next run execute the body. The published versions stay until then."""
    asked, targets = call.asked(form), call.slots(form.dataset, form.partition)
    if not targets:
        raise NotPublished(f"{form.dataset} has never run, so there is nothing to invalidate.")
    ran = (isinstance(event, Began) for each in call.latest for event in repeats.since(call.engine, each))
    if not call.is_repeat(stands={each.slot for each in call.latest} == set(targets) and not any(ran)):
        decisions.invalidate(call.engine, targets, asked)
        what = targets[0] if len(targets) == 1 else f"{len(targets):,} partitions of {targets[0].dataset}"
        call.say(f"Invalidated {what}. The next run executes the body.")


def accept(call: Call, form: _Accept) -> None:
    """Record that today's code gives the published versions, so that a refactoring costs no backfill."""
    if form.verify < 0:
        raise UsageError("`verify` must be 0 or more.")
    done = Acceptance(
        orchestrator=Location(call.project, call.context.instance),
        run_config=form.run_config,
        asked=call.asked(form),
        verify=form.verify,
        replay=partial(_replay, call, form.run_config),
        admit=call.refuse_rerun,
    ).carry_out([call.dataset(form.dataset)] if form.dataset else [], form.partition or None)
    call.say(f"Accepted {counted(len(done.accepted), 'slot')}, after replaying {len(done.replayed)}.")
    if done.refused:
        raise Refused("\n".join(f"Refused {each.slot}. {each.reason}" for each in done.refused[:20]))


def _replay(call: Call, run_config: Mapping[str, Any], slot: Slot) -> str | None:
    """Replay the slot in a run of its own. Gives the reason if that did not give the same result."""
    graph, key = call.project.graph, call.project.keys[slot.dataset]
    op = graph.assets(key).node_def.name
    given = run_config.get("ops", {}).get(op)
    try:
        result = call.asset_job().execute_in_process(
            run_config={
                **{name: part for name, part in run_config.items() if name != "execution"},
                "ops": {op: given} if given else {},
            },
            instance=call.context.instance,
            partition_key=slot.partition or None,
            asset_selection=graph.inseparable(key),
            tags={tags.REPLAY: "true"},
            raise_on_error=False,
        )
    except dg.DagsterInvalidConfigError as error:
        return f"{config.problem(error.errors)} In this form, that goes into `run_config`."
    attempt, _ = versions.attempts_of_run(call.engine, result.run_id).get(slot, (None, None))
    if attempt is None:
        return f"Its replay failed. See run {result.run_id[:8]}."
    return None if attempt.outcome is Outcome.REPLAYED else attempt.reason


def withdraw(call: Call, form: _Withdraw) -> None:
    """Take an envelope or a source file off the record, for good. Runs take the greatest that is left."""
    asked = call.asked(form)
    if not call.is_repeat(stands=True):
        revision = intake.withdraw(call.engine, form.id.strip(), asked).revision
        call.say(
            f"Withdrew {revision.revision} of {revision.slot} ({redacted(revision.uri)}). The published "
            "version stays until a run replaces it, or you roll it back."
        )
