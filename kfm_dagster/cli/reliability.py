"""`kfm slo` and `kfm gate`."""

from typing import Any

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import health
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.journal import Decided
from kfm_dagster.plugin.planning import quick_plans
from kfm_dagster.telemetry import tracing
from kfm_dagster.telemetry.budget import Standing, budget_left, percent
from kfm_dagster.telemetry.objectives import by_pipeline

_BUDGET_FIELDS = ("name", "target", "events", "bad", "ratio", "remaining", "burn_rate", "band", "enforced")


def pipelines(workspace: Workspace) -> list[str]:
    project = workspace.project
    found = sorted({project.definition(dataset).pipeline for dataset in project.keys})
    if unknown := sorted(by_pipeline(project.engine.objectives).keys() - set(found)):
        raise UsageError(
            f"There are Objectives for {', '.join(unknown)}, but no such asset group. "
            f"There is: {', '.join(found) or 'none at all'}."
        )
    return found


@click.command("slo")
@options.as_json
@options.workspace
def slo_command(workspace: Workspace, as_json: bool) -> None:
    """Show each objective, its remaining budget and its burn rate."""
    found = [health.pipeline(workspace.engine, name) for name in pipelines(workspace)]
    standings, overrides = [each.standing for each in found], [each.override for each in found]
    for standing in standings:
        tracing.report_standing(standing)
    tracing.flush()
    if as_json:
        print_json([_as_json(*each) for each in zip(standings, overrides, strict=True)])
        return
    print_table(
        [
            "pipeline",
            "objective",
            "target",
            "actual",
            "events",
            "bad",
            "budget left",
            "burn",
            "band",
            "enforced",
        ],
        [row for standing in standings for row in _rows(standing)],
        empty="There are no pipelines.",
    )
    for stop in filter(None, (each.stopped for each in found)):
        say(f"Nothing new is published: {stop}")
    for each in filter(None, overrides):
        say(f"{each.who} overrode {each.subject} until {each.until:%Y-%m-%d %H:%M} UTC: {each.reason}")


def _rows(standing: Standing) -> list[list[object]]:
    rows: list[list[object]] = []
    objectives = standing.objectives
    for budget in standing.budgets:
        target, actual = percent(budget.target), percent(budget.ratio)
        if budget.name == "latency":
            target = f"P95 {objectives.p95_seconds:g} s"
            actual = "-" if standing.p95_seconds is None else f"{standing.p95_seconds:.2f} s"
        pending = f"from {budget.enforce_after} events" if budget.enforce_after else "no"
        rows.append(
            [
                *(objectives.pipeline, budget.name, target, actual, budget.events, budget.bad),
                *(budget_left(budget), f"{budget.burn_rate:.1f}x", budget.band),
                "yes" if budget.enforced else pending,
            ]
        )
    return rows


def _as_json(standing: Standing, override: Decided | None) -> dict[str, Any]:
    return {
        "pipeline": standing.objectives.pipeline,
        "enforced_band": standing.band,
        "override_until": override and override.until,
        "p95_seconds": standing.p95_seconds,
        "objectives": [{name: getattr(each, name) for name in _BUDGET_FIELDS} for each in standing.budgets],
    }


@click.command("gate")
@options.optional_dataset
@click.option("--require-telemetry", is_flag=True, help="Also block unless OpenTelemetry can be exported.")
@options.as_json
@options.workspace
def gate_command(workspace: Workspace, dataset: str | None, require_telemetry: bool, as_json: bool) -> None:
    """For CI: exit 1, with the causes, unless promotion is safe."""
    from kfm_dagster.engine.admin.promotion import Cause, causes

    project = workspace.project
    # A policy under a misspelt name would enforce nothing.
    pipelines(workspace)
    only = None if dataset is None else project.dataset(dataset)
    planned = quick_plans(project, workspace.instance, [only] if only else project.keys)
    found = causes(
        project.engine, [(project.definition(name), plans) for name, plans in planned.items()], only
    )
    if require_telemetry and (problem := tracing.export_problem()):
        found.append(Cause("telemetry", problem))
    tracing.flush()
    if as_json:
        print_json({"passed": not found, "causes": found})
    else:
        say("Promotion is blocked:" if found else f"{only or 'Everything'} may be promoted.")
        for cause in found:
            say(f"  {cause.kind}: {cause.message}")
    workspace.context.exit(1 if found else 0)
