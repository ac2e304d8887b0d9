"""The flags that steer a run: Dagster's run tags, and the conf of an Airflow run."""

from collections.abc import Mapping

from kfm_dagster.model.errors import UsageError

REPLAY = "kfm/replay"
FORCE = "kfm/force"
TRUE = ("true", "1", "yes")


def is_set(given: Mapping[str, object], flag: str) -> bool:
    value = str(given.get(flag, "false")).strip().lower()
    if value not in (*TRUE, "false", "0", "no"):
        raise UsageError(f"The run tag {flag} must be true or false, not {given[flag]!r}.")
    return value in TRUE


def is_forced(given: Mapping[str, object]) -> bool:
    if is_set(given, FORCE) and is_set(given, REPLAY):
        raise UsageError(f"A run cannot be tagged both {FORCE} and {REPLAY}, since a replay changes nothing.")
    return is_set(given, FORCE)
