"""Airflow tasks that are safe to run twice. Nothing here imports Dagster.

The names in `__all__` are public, and nothing else is.
"""

from kfm_dagster.model.extras import require

require("airflow.sdk", "airflow")

from kfm_dagster.airflow.decorator import task  # noqa: E402
from kfm_dagster.airflow.manager import Manager  # noqa: E402
from kfm_dagster.airflow.plain import load  # noqa: E402

__all__ = ["Manager", "load", "task"]
