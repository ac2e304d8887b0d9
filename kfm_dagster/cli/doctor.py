"""`kfm doctor`."""

from collections.abc import Iterator

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.doctor_dagster import check_dagster
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.maintenance.doctor import Finding
from kfm_dagster.engine.maintenance.doctor.branch import check_branch
from kfm_dagster.engine.maintenance.doctor.ledger import check_ledger
from kfm_dagster.engine.maintenance.doctor.sinks import check_sinks
from kfm_dagster.engine.maintenance.doctor.store import check_store
from kfm_dagster.engine.maintenance.doctor.versions import check_versions
from kfm_dagster.engine.queries.exposure import notices
from kfm_dagster.model.errors import KfmError


@click.command("doctor")
@options.as_json
@options.workspace
def doctor_command(workspace: Workspace, as_json: bool) -> None:
    """Check the set-up, and say how to fix each fault.

    It covers the ledger, the store, the sinks, the libraries and the Dagster instance. It sends no
    announcement, and removes the one small object that it writes to each half of the store.
    """
    findings = list(_examine(workspace))
    faults = sum(each.status == "fault" for each in findings)
    if as_json:
        print_json(findings)
    else:
        for each in findings:
            say(f"{each.status:<6}{each.part:<12}{each.message}")
            if each.fix:
                say(f"{'':<18}Fix: {each.fix}")
        say(f"\nFaults: {faults}.")
    if faults:
        raise SystemExit(1)


def _examine(workspace: Workspace) -> Iterator[Finding]:
    try:
        project, engine = workspace.project, workspace.engine
        declared = [project.definition(dataset) for dataset in project.keys]
        sinks = list(check_sinks(engine))
    except KfmError as error:
        yield Finding("definitions", "fault", str(error), "Mend that first: the other checks need them.")
        yield from check_versions(())
        return
    where = "in the DAGs" if workspace.dags else "on the IO manager"
    yield Finding("definitions", "ok", f"Datasets {where}: {len(declared)}.")
    if engine.branch:
        yield check_branch(engine)
        return
    store = list(check_store(engine))
    yield from (ledger := list(check_ledger(engine, store_works=store[0].status == "ok")))
    yield from store
    if all(each.status != "fault" for each in (*ledger, *store)) and engine.has_ledger:
        for each in (
            each for each in notices(engine, project.keys) if each.kind not in ("takedown", "store")
        ):
            part = "ledger" if each.kind == "pair" else "public"
            yield Finding(part, "note" if each.kind == "undeclared" else "fault", each.message, each.next)
    yield from sinks
    gates = [gate for each in declared for gate in each.all_gates]
    masks = [each.governance.mask for each in declared if each.governance]
    yield from check_versions([*gates, *masks, *engine.receivers])
    if workspace.dags:
        problem = "Airflow has no kfm sensor, so a failed delivery waits for the dataset's next run."
        yield Finding("airflow", "note", problem, "To retry sooner, schedule: kfm outbox drain")
    else:
        yield from check_dagster(workspace)
