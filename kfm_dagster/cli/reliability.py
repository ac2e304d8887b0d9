"""`kfm slo` and `kfm gate`."""

from typing import Any

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.survey import Survey, pipelines
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import health
from kfm_dagster.engine.queries.attention import named_late
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Slot
from kfm_dagster.telemetry import tracing
from kfm_dagster.telemetry.budget import Standing, budget_left, percent

_BUDGET_FIELDS = ("name", "target", "events", "bad", "ratio", "remaining", "burn_rate", "band", "enforced")


@click.command("slo")
@options.as_json
@options.workspace
def slo_command(workspace: Workspace, as_json: bool) -> None:
    """Show each objective, its remaining budget and its burn rate."""
    pipelines(workspace)
    survey = Survey(workspace)
    found = survey.pipelines
    standings, overrides = [each.standing for each in found], [each.override for each in found]
    for standing in standings:
        tracing.report_standing(standing)
    tracing.flush()
    if as_json:
        print_json([_as_json(each, _unresolved(survey, each)) for each in found])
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
        until = f"{each.until:%Y-%m-%d %H:%M} UTC"
        say(f"{each.who} overrode {each.subject} until {until}: {verbatim(each.reason)}")
    for pipeline in found:
        if (last := pipeline.standing.last_deadline) and last.late:
            when = f"{last.at:%Y-%m-%d %H:%M} UTC"
            say(f"{pipeline.name} missed its deadline of {when}. Not up to date: {named_late(last.late)}.")
        if slots := _unresolved(survey, pipeline):
            say(f"Unresolved in {pipeline.name}: {listed(slots)}. See: kfm status")


def _unresolved(survey: Survey, pipeline: health.Pipeline) -> list[Slot]:
    """The pipeline's slots that need a person."""
    own = survey.workspace.project.members(pipeline.name)
    return [slot for slot, each in survey.findings.items() if each.command and slot.dataset in own]


def _rows(standing: Standing) -> list[list[object]]:
    rows: list[list[object]] = []
    objectives = standing.objectives
    for budget in standing.budgets:
        target, actual = percent(budget.target), percent(budget.ratio)
        if budget.name == "latency":
            target = f"P95 {objectives.p95_seconds:g} s"
            actual = "-" if standing.p95_seconds is None else f"{standing.p95_seconds:.2f} s"
        left = (budget_left(budget), f"{budget.burn_rate:.1f}x", budget.band)
        pending = f"from {budget.enforce_after} events" if budget.enforce_after else "no"
        rows.append(
            [
                *(objectives.pipeline, budget.name, target, actual, budget.events, budget.bad),
                *(left if budget.events else ("-", "-", "-")),
                "yes" if budget.enforced else pending,
            ]
        )
    return rows


def _as_json(pipeline: health.Pipeline, unresolved: list[Slot]) -> dict[str, Any]:
    standing, override, last = pipeline.standing, pipeline.override, pipeline.standing.last_deadline
    return {
        "pipeline": standing.objectives.pipeline,
        "enforced_band": standing.band,
        "override_until": override and override.until,
        "p95_seconds": standing.p95_seconds,
        "objectives": [{name: getattr(each, name) for name in _BUDGET_FIELDS} for each in standing.budgets],
        "last_deadline": last and {"at": last.at, "late": last.late},
        "unresolved": unresolved,
    }


@click.command("gate")
@options.optional_dataset
@click.option("--require-telemetry", is_flag=True, help="Also block unless OpenTelemetry can be exported.")
@options.as_json
@options.workspace
def gate_command(workspace: Workspace, dataset: str | None, require_telemetry: bool, as_json: bool) -> None:
    """For CI: exit 1, with the causes, unless promotion is safe."""
    from kfm_dagster.engine.admin.promotion import causes

    project = workspace.project
    # A policy under a misspelt name would enforce nothing.
    pipelines(workspace)
    only = None if dataset is None else project.dataset(dataset)
    planned = workspace.quick_plans([only] if only else project.keys)
    declared = [(project.definition(name), plans) for name, plans in planned.items()]
    found = causes(project.engine, declared, only, require_telemetry=require_telemetry)
    tracing.flush()
    if as_json:
        print_json({"passed": not found, "causes": found})
    else:
        say("Promotion is blocked:" if found else f"{only or 'Everything'} may be promoted.")
        for cause in found:
            say(f"  {cause.kind}: {cause.message}")
    workspace.context.exit(1 if found else 0)
