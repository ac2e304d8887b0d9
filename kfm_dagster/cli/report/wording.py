"""Figures as people read them. Rounding never makes one look better than it is."""

import math

from kfm_dagster.telemetry.budget import Budget


def percent(share: float | None) -> str:
    return "-" if share is None else f"{math.floor(round(share * 100_000, 6)) / 1000:g}%"


def budget_left(budget: Budget) -> str:
    return f"{math.floor(round(max(budget.remaining, 0) * 100, 6))}%"
