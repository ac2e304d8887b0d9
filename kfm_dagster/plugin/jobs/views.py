"""Jobs that show the plan, the history and the faults."""

import dagster as dg
from pydantic import Field

from kfm_dagster.engine.queries import plans, records, versions
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Slot
from kfm_dagster.model.urls import redacted
from kfm_dagster.plugin.jobs.call import Call, blank
from kfm_dagster.plugin.planning import plan_project


class Selection(dg.Config):
    dataset: str | None = blank("Default: everything.")
    partition: str | None = blank("Default: all of them.")

    def has(self, slot: Slot) -> bool:
        return not self.partition or slot.partition == self.partition


class _Verify(dg.Config):
    dataset: str | None = blank("Default: everything.")
    deep: bool = Field(False, description="Read every version's bytes.")
    repair: bool = Field(False, description="First write mirrors and public copies again.")


def plan(call: Call, form: Selection) -> None:
    """Show what each slot needs, and why. It changes nothing."""
    names = [call.dataset(form.dataset)] if form.dataset else []
    found = plan_project(call.project, call.context.instance, names, partition=form.partition or None)
    rows, summary = list(plans.rows(found)), plans.summary(found) if found else "There is no slot to plan."
    for dataset, partitions, action, block, _, why in rows:
        call.say(f"{Slot(dataset, partitions)}: {action}{f', blocked by {block}' if block else ''}. {why}")
    call.say(summary)
    call.context.add_output_metadata({"summary": summary})
    call.table("plan", plans.HEADERS, rows)


def history(call: Call, form: Selection) -> None:
    """List the versions, newest first, and the source revisions that are on record. It changes nothing."""
    engine = call.engine
    engine.require_ledger()
    names = call.datasets(form.dataset)
    wanted = [slot for name in names for slot in versions.states(engine, name) if form.has(slot)]
    found = sorted(versions.versions(engine, wanted), key=lambda each: (each.at, each.sequence), reverse=True)
    known, aside = records.on_record(engine, names[0] if form.dataset else None)
    revisions = [each for each in known if form.has(each.revision.slot)]
    call.say(f"{counted(len(found), 'version')} and {counted(len(revisions), 'source revision')} on record.")
    call.say(*(f"The message {each.id} was set aside: {each.reason}" for each in aside[:20]))
    call.table(
        "versions",
        ("Slot", "Version", "When", "Outcome", "Checksum", "Label", "Run"),
        (
            (
                *(each.slot, each.sequence, f"{each.at:%Y-%m-%d %H:%M:%S}Z", each.outcome),
                (each.checksum or "").removeprefix("blake3:")[:12] + " (revoked)" * each.revoked,
                *(each.label, (each.run_id or "")[:8]),
            )
            for each in found
        ),
    )
    call.table(
        "source revisions",
        ("Slot", "Id", "Revision", "Withdrawn", "Source"),
        (
            (it.slot, each.id, it.revision, "yes" * each.withdrawn, redacted(it.uri))
            for each in revisions
            for it in [each.revision]
        ),
    )


def verify(call: Call, form: _Verify) -> None:
    """Check the ledger and the store against each other. Without `repair`, it changes nothing."""
    from kfm_dagster.engine.maintenance.faults.catalogues import undeclared_publishers
    from kfm_dagster.engine.maintenance.verify import repair

    dataset = call.dataset(form.dataset) if form.dataset else None
    if form.repair:
        repair(call.engine, dataset=dataset, deep=form.deep)
    faults = call.project.verify(dataset, deep=form.deep)
    call.say(*undeclared_publishers(call.engine.store, dataset))
    for each in faults:
        call.context.log.error(call.with_jobs(f"{each.slot or each.kind}: {each.problem} {each.repair}"))
    if faults:
        raise Refused(f"Faults found: {len(faults)}. The log has each one's repair.")
    call.say("No fault was found.")
