"""Drawing the overview. The template escapes all that it is given."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from kfm_dagster.cli.output import pasteable
from kfm_dagster.cli.report.heat import LEGEND
from kfm_dagster.cli.report.overview import Overview
from kfm_dagster.model.names import counted, duration
from kfm_dagster.telemetry.budget import Budget, budget_left, percent


def render(overview: Overview) -> str:
    pages = Environment(
        loader=PackageLoader("kfm_dagster.cli.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for each in (pasteable, percent, budget_left, duration, counted, _burn_line):
        pages.filters[each.__name__.lstrip("_")] = each
    return pages.get_template("page.html").render(overview=overview, legend=LEGEND)


def _burn_line(budget: Budget) -> str:
    """The points of a line in a box of 100 by 100, with a full budget at the top."""
    left = [1.0, *budget.burn_down]
    step = 100 / (len(left) - 1)
    return " ".join(f"{index * step:.1f},{100 - 100 * max(each, 0):.1f}" for index, each in enumerate(left))
