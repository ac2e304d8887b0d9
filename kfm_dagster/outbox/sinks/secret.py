"""Settings that may be credentials. They are read when they are used, and never shown."""

from typing import Protocol

from kfm_dagster.model.errors import UsageError


class Deferred(Protocol):
    """Such as Dagster's EnvVar."""

    def get_value(self) -> str | None: ...


Secret = str | Deferred


def reveal(secret: Secret, what: str) -> str:
    value = secret.get_value() if hasattr(secret, "get_value") else secret
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} is not set. Give it as text, or set its environment variable.")
    return value
