"""The default code version: a digest of a function and of the own code and values that it reaches."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kfm_dagster.model.errors import NotCanonical
from kfm_dagster.versioning.parts import Parts
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.state import State
from kfm_dagster.versioning.walk import Walk


def code_version(function: Callable[..., Any]) -> str:
    """The version of the code as it is loaded now. No source file is read."""
    return _walk(function)[0]


def code_parts(function: Callable[..., Any]) -> dict[str, str]:
    """A short digest for each name that the version rests on. These enter no key."""
    home = _home(function)
    return Parts(OwnCode(home), _walk(function)[1], home).of(function)


def _walk(function: Callable[..., Any]) -> tuple[str, State]:
    project, state = OwnCode(_home(function)), State()
    try:
        # A walk may meet a cache before the code that writes to it, so it repeats until it learns nothing.
        while True:
            known = state.size()
            version = Walk(project, state).digest(function)
            if state.size() == known:
                return version, state
    except RecursionError:
        raise NotCanonical(
            f"{getattr(function, '__name__', 'The function')} reaches a value that nests too deeply to be "
            "part of a code version. Give the asset a code_version."
        ) from None


def _home(function: Any) -> dict[str, Any]:
    """The globals of the module that defines the function beneath its wrappers."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _home(function.func)
    call = function if inspect.isroutine(function) else type(function).__call__
    return getattr(call, "__globals__", {})
