"""Libraries that only some users install."""

from importlib import import_module
from typing import Any

from kfm_dagster.model.errors import MissingExtra


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {module}, which is not installed. "
            f'In a clone of kfm_dagster, run: pip install ".[{extra}]"'
        ) from error
