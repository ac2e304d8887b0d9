"""The default code version: a digest of a function and of the own code and values that it reaches."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from kfm_dagster.model.errors import NotCanonical
from kfm_dagster.versioning.parts import Parts
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.state import State
from kfm_dagster.versioning.walk import Walk

T = TypeVar("T")


def code_version(function: Callable[..., Any]) -> str:
    """The version of the code as it is loaded now. No source file is read."""
    project = OwnCode(home_of(function))
    return settle(function, lambda state: Walk(project, state).digest(function))


def code_parts(root: Any, home: dict[str, Any] | None = None) -> dict[str, str]:
    """A short digest for each name that the version rests on. These enter no key."""
    namespace = home_of(root) if home is None else home
    project = OwnCode(namespace)
    return settle(root, lambda state: Parts(project, state, namespace).of(root))


def settle(root: Any, walk: Callable[[State], T]) -> T:
    """A walk may meet a cache before the code that writes to it, so it repeats until it learns nothing."""
    state = State()
    try:
        while True:
            known, found = state.size(), walk(state)
            if state.size() == known:
                return found
    except RecursionError:
        raise NotCanonical(
            f"{getattr(root, '__name__', 'The function')} reaches a value that nests too deeply to be "
            "part of a code version. Give the asset a code_version."
        ) from None


def home_of(function: Any) -> dict[str, Any]:
    """The globals of the module that defines the function beneath its wrappers."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return home_of(function.func)
    call = function if inspect.isroutine(function) else type(function).__call__
    return getattr(call, "__globals__", {})
