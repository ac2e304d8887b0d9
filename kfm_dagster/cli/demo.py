"""`kfm demo`: the example, run three times in a temporary folder."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import click
import dagster as dg

from kfm_dagster.cli import options
from kfm_dagster.cli.backfill import Backfill
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.runs import outcome_counts, print_notes
from kfm_dagster.cli.slot_runs import Ending, Launcher
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Outcome, Revision
from kfm_dagster.sources import quiet
from kfm_dagster.sources.order import natural
from kfm_dagster.sources.source import Source


@click.command("demo")
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of NOAA Storm Events files, which is only read. Default: a synthetic sample.",
)
@options.as_json
@click.pass_context
def demo_command(context: click.Context, source: Path | None, as_json: bool) -> None:
    """Run the example twice, then deliver a revision.

    It works in a temporary folder, and needs no definitions and no network.
    """
    from kfm_dagster.example import definitions, sample, storms

    context.with_resource(_without_settings())
    folder = Path(context.with_resource(tempfile.TemporaryDirectory(prefix="kfm-demo-")))
    incoming = folder / "incoming"
    incoming.mkdir()
    first, newest = _deliveries((source or sample.storm_files(folder / "sample")).absolute() / storms.FILES)
    workspace = Workspace(None, context)
    workspace.definitions = definitions.build(home=folder / "home", source=incoming)
    workspace.instance = context.with_resource(
        dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})
    )
    years = ", ".join(each.slot.partition for each in newest)
    acts = [("First run: everything is new.", first), ("Second run: the same files again.", [])]
    acts += [(f"Third run: revised files arrive for {years}.", newest)] if newest else []
    tell = (lambda _: None) if as_json else say

    tell(f"Storm events from {source}." if source else "Storm events from a small synthetic sample.")
    masks = find_spec("h3")
    tell(
        "Heritage sites are synthetic." if masks else "Heritage sites are left out: they need the geo extra."
    )
    runs: list[list[Ending]] = []
    for title, files in acts:
        tell(f"\n{title}")
        for each in files:
            shutil.copyfile(each.uri, incoming / Path(each.uri).name)
        runs.append(Backfill(launcher := Launcher(workspace)).materialize())
        if launcher.interrupts.received:
            raise click.Abort
        if not as_json:
            _print_run(runs[-1], incoming, first=len(runs) == 1)
    if not newest:
        tell("\nNo year has two revisions there, so there was none to deliver.")
    if as_json:
        print_json({"synthetic": source is None, "runs": runs})
    if not all(each.ok for run in runs for each in run):
        raise SystemExit(1)
    tell("\nNothing was kept. To start a project of your own: kfm init")


@contextmanager
def _without_settings() -> Iterator[None]:
    """The demo must reach neither the user's own ledger and store nor their lineage and telemetry servers."""
    names = [name for name in os.environ if name.startswith(("KFM_", "OPENLINEAGE", "OTEL_"))]
    hidden = {name: os.environ.pop(name) for name in names}
    # It has written each file whole before it runs.
    os.environ[quiet.VARIABLE] = "0"
    try:
        yield
    finally:
        del os.environ[quiet.VARIABLE]
        os.environ.update(hidden)


def _deliveries(pattern: Path) -> tuple[list[Revision], list[Revision]]:
    """The files to start with, and the newest revision of each year that has several."""
    by_year = defaultdict(list)
    for each in sorted(Source(pattern).scan("storms", None, lambda: None), key=lambda r: natural(r.revision)):
        by_year[each.slot.partition].append(each)
    if not by_year:
        raise UsageError(f"No file in {pattern.parent} is named like {pattern.name}, as NOAA names them.")
    newest = [files.pop() for _, files in sorted(by_year.items()) if len(files) > 1]
    return [each for files in by_year.values() for each in files], newest


def _print_run(endings: Sequence[Ending], incoming: Path, *, first: bool) -> None:
    skipped = [each for each in endings if each.outcome == Outcome.DUPLICATE]
    others = [each for each in endings if each.outcome != Outcome.DUPLICATE]
    if first and all(each.ok for each in endings):
        for dataset, group in groupby(others, key=lambda each: each.dataset):
            say(f"  {dataset:<19} {outcome_counts(list(group))}")
    else:
        for each in others:
            reason = each.reason.replace(f"{incoming}{os.sep}", "")
            say(f"  {each.slot!s:<19} {each.outcome:<10} {reason}")
    if skipped:
        which = f"{len(skipped)} others" if others else f"all {len(skipped)}"
        say(f"  {which:<19} {Outcome.DUPLICATE:<10} {skipped[0].reason}")
    print_notes(others)
    say(f"  Bodies run: {sum(each.body_ran for each in endings)} of {len(endings)}.")
