"""`kfm accept`."""

from collections.abc import Sequence
from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.runs import read_run_config
from kfm_dagster.cli.slot_runs import Launcher
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin.accepting import Acceptance
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin import tags


@click.command("accept")
@options.datasets
@options.partition
@click.option(
    "--verify",
    type=click.IntRange(0),
    default=3,
    metavar="N",
    help="How many slots of each dataset to replay first. Default: 3.",
)
@options.config
@options.reason
@options.as_json
@options.workspace
def accept_command(
    workspace: Workspace,
    datasets: Sequence[str],
    partition: str | None,
    verify: int,
    config: Path | None,
    reason: str,
    as_json: bool,
) -> None:
    """Record that today's code gives the published versions.

    After a refactoring or an upgrade, this spares the backfill. By default: every dataset.
    """
    launcher = Launcher(workspace, {tags.REPLAY: "true"}, read_run_config(config))

    def replay(slot: Slot) -> str | None:
        if workspace.dags:
            return (
                f"Only Airflow can replay it first: {slot.command('replay')}. If that succeeds, or to do "
                "without, add --verify 0."
            )
        endings = launcher.launch(workspace.dagster.project.keys[slot.dataset], [slot.partition])
        return next((each.reason for each in endings if each.outcome != Outcome.REPLAYED), None)

    done = Acceptance(
        orchestrator=workspace.orchestrator,
        run_config=launcher.run_config,
        asked=workspace.asked(reason),
        verify=verify,
        replay=replay,
    ).carry_out(datasets, partition)
    if as_json:
        print_json(done)
    else:
        for each in done.refused:
            say(f"Refused {each.slot}. {each.reason}")
        say(f"Accepted {counted(len(done.accepted), 'slot')}, after replaying {len(done.replayed)}.")
    if done.refused:
        raise SystemExit(1)
