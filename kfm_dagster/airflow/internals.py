"""All the names that we rely on and `airflow.sdk` does not export. If one is gone, this fails at import."""

from collections.abc import Callable, Mapping
from typing import Any

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.bases.decorator import _TaskDecorator
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS
from airflow.sdk.definitions.xcom_arg import PlainXComArg
from airflow.sdk.execution_time import context as _context
from airflow.sdk.execution_time.context import (
    InletEventsAccessor,
    _async_get_connection,
    _get_connection,
    _get_variable,
    _get_variable_keys,
    _set_variable,
    set_current_context,
)
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

__all__ = [
    "KNOWN_CONTEXT_KEYS",
    "InletEventsAccessor",
    "LazyXComSequence",
    "PlainXComArg",
    "ResolveMixin",
    "set_current_context",
]

TaskDecorator: Any = _TaskDecorator
# Every way to a Variable or a Connection leads through one of these.
get_variable, get_variable_keys, set_variable = _get_variable, _get_variable_keys, _set_variable
get_connection, async_get_connection = _get_connection, _async_get_connection


def stand_in_for(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    setattr(_context, original.__name__, replacement)


def is_masked(text: str) -> bool:
    """Whether Airflow would hide part of the text in a log."""
    return bool(redact(text) != text)


def is_of_a_group(value: Any) -> bool:
    """Whether it is an argument of a mapped task group."""
    return isinstance(value, ResolveMixin) and type(value).__name__ == "MappedArgument"


def expansion(operator: Any) -> Mapping[str, Any] | list[Any] | ResolveMixin:
    """What `expand` or `expand_kwargs` was given."""
    given: Mapping[str, Any] = operator.op_kwargs_expand_input.value
    return given
