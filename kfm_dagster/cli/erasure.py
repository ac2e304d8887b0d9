"""`kfm takedown`, `kfm purge` and `kfm places`: removing what may no longer be shown or kept."""

from collections.abc import Sequence
from pathlib import Path

import click

from kfm_dagster.cli import options, signing
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import checkout, places
from kfm_dagster.engine.admin import purge
from kfm_dagster.engine.admin.takedown import Takedown, TakenDown
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.jobs.erasure import BEYOND_US, erasures, purged_except


@click.command("takedown")
@options.dataset
@options.partition
@click.option("--earlier", is_flag=True, help="Only the versions before the published one.")
@click.option("--erase", is_flag=True, help="Also erase the bytes permanently, with their snapshots.")
@click.option("--dry-run", is_flag=True, help="Only show what it would reach.")
@click.option("--lift", is_flag=True, help="Let runs make public copies again.")
@signing.options
@options.optional_reason
@options.yes
@options.as_json
@options.workspace
def takedown_command(
    workspace: Workspace,
    dataset: str,
    partition: str | None,
    earlier: bool,
    erase: bool,
    dry_run: bool,
    lift: bool,
    keys: Sequence[Path],
    signatures: Sequence[Path],
    request: Path | None,
    reason: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Take a dataset, and all that was built from it, out of public view.

    It reaches every version, and keeps new ones out until it is lifted. Private runs go on.
    """
    project, target = workspace.project, Slot(workspace.dataset(dataset), partition or "")
    takedown = Takedown(
        workspace.engine, project.definitions(), target, earlier, erase, project.stored_elsewhere
    )
    if (erase or dry_run) if lift else (keys or signatures or request):
        raise UsageError("--lift takes no --erase or --dry-run, and only --lift takes signatures.")
    if request:
        return signing.write([takedown.lift_request()], request, as_json)
    decision = workspace.asked(options.required(reason))
    if lift:
        missing = takedown.lift(decision, signing.read(keys, signatures))
        lifted = f"The takedown of {target} is lifted. Its next run may publish. Erased bytes stay purged."
        said = f"Signed. The takedown stands, and lifting it needs {missing}." if missing else lifted
        return print_json({"lifted": not missing, "missing": missing}) if as_json else say(said)
    if not (dry_run or yes):
        if as_json:
            raise UsageError("--json cannot ask first. Add --yes.")
        _tell(takedown.plan(), as_json)
        click.confirm("Erase these? It cannot be undone." if erase else "Take them down?", abort=True)
    done = takedown.plan() if dry_run else takedown.carry_out(decision)
    if not dry_run:
        workspace.report([each for each in done.reached if each.dataset in project.keys])
    return _tell(done, as_json)


def _tell(done: TakenDown, as_json: bool) -> None:
    if as_json:
        print_json(done)
    else:
        say("\n".join([*done.lines(), BEYOND_US]))


@click.command("purge")
@options.dataset
@options.partition
@click.option("--checksum", metavar="C", help="The bytes, by the start of their checksum. Default: the head.")
@click.option("--source/--no-source", default=None, help="Erase the snapshots behind them too. Default: yes.")
@click.option("--downstream", is_flag=True, help="Also erase all that was built from them.")
@click.option("--only", is_flag=True, help="Leave what was built from them.")
@click.option("--lift", is_flag=True, help="Allow purged bytes again. This does not bring them back.")
@options.reason
@options.yes
@options.as_json
@options.workspace
def purge_command(
    workspace: Workspace,
    dataset: str,
    partition: str | None,
    checksum: str | None,
    source: bool | None,
    downstream: bool,
    only: bool,
    lift: bool,
    reason: str,
    yes: bool,
    as_json: bool,
) -> None:
    """Erase an artifact's bytes permanently, and keep the record of it."""
    engine, decision, slot = workspace.engine, workspace.asked(reason), workspace.slot(dataset, partition)
    if downstream and only:
        raise UsageError("Give --downstream or --only, not both.")
    if lift and (source is not None or downstream or only):
        raise UsageError("--lift takes only --checksum. Without that, it lifts all of the slot's purges.")
    if lift:
        lifted = purge.lift(engine, slot, checksum, decision)
        return (
            print_json({"lifted": lifted})
            if as_json
            else say(f"A run may store these again: {', '.join(lifted)}")
        )
    if as_json and not yes:
        raise UsageError("--json cannot ask before it erases. Add --yes.")
    project, reach = workspace.project, downstream if downstream or only else None
    checksums, definitions = (
        purge.named(engine, slot, checksum, source=source is not False),
        project.definitions(),
    )
    if not as_json:
        say(
            "\n".join(
                erasures(purge.plan(engine, slot, checksums, definitions, reach), erased_too=downstream)
            )
        )
    if not yes:
        click.confirm("Erase these bytes? It cannot be undone.", abort=True)
    done = purge.purge(engine, slot, checksums, definitions, decision, reach)
    touched = {each.dataset for one in done.erasures for each in one.holders}
    elsewhere, folders = (
        project.stored_elsewhere(touched),
        [*checkout.holding(engine, touched), *done.out_of_reach],
    )
    workspace.report({each for one in done.erasures for each in one.holders})
    if as_json:
        return print_json(
            {"purged": done.erasures, "kept": done.kept, "out_of_reach": [*elsewhere, *folders]}
        )
    return say(purged_except(elsewhere, folders))


@click.command("places")
@click.option("--forget", metavar="URL", help="Answer for a former place that cannot be cleared.")
@click.option("--reason", help="Why, for the record. --forget needs it.")
@options.as_json
@options.workspace
def places_command(workspace: Workspace, forget: str | None, reason: str | None, as_json: bool) -> None:
    """List where public copies go, and the former places that could not be cleared."""
    engine = workspace.engine
    if forget:
        places.forget(engine, forget, workspace.asked(options.required(reason)).to("forget"))
    now, left = [each.url for each in places.today(engine)], places.left(engine)
    if as_json:
        print_json(
            {"places": now, "former": [{"url": each.url, "datasets": had} for each, had in left.items()]}
        )
        return
    say(f"Public copies go to: {', '.join(now)}")
    for place, datasets in left.items():
        say(f"{places.describe(place, datasets)}\n  {places.advice(place)}")
