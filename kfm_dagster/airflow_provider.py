"""Tell Airflow of `@task.kfm`. Airflow loads this while it starts, so it imports nothing."""


def provider_info() -> dict[str, object]:
    return {
        "package-name": "kfm-dagster",
        "name": "KFM",
        "description": "Tasks that are safe to run twice: idempotent, gated and reversible.",
        "task-decorators": [{"name": "kfm", "class-name": "kfm_dagster.airflow.task"}],
    }
