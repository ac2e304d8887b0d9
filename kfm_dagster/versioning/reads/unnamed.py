"""What reaches a result though no name in its code leads there: globals in text, and libraries' settings."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from kfm_dagster.versioning import libraries
from kfm_dagster.versioning.reads import signs, syntax
from kfm_dagster.versioning.uses import reading

_WORD = re.compile(r"(@?)([^\W\d]\w*)")
_READS_A_FILE = {"read_text", "read", "get_template"}


def globals_in_text(function: FunctionType, texts: Iterable[str], mentions: Collection[str]) -> Iterator[str]:
    """The globals that a library may look up for it. `texts` and `mentions` are of all the reached code."""
    code, namespace = function.__code__, function.__globals__
    own = reading(code).mentions
    if not own & (signs.EVALUATES_TEXT | signs.TAKES_A_FORMULA):
        return
    tables = {
        name for name, value in namespace.items() if libraries.package(type(value)) in signs.TABLE_LIBRARIES
    }
    # The text of a file is not known yet, so it may name any table.
    found = set(tables) if _READS_A_FILE & set(mentions) else set()
    for text in texts:
        formula = "~" in text and own & signs.TAKES_A_FORMULA
        found |= {word for at, word in _WORD.findall(text) if at or formula or word in tables}
    for name in sorted((found & namespace.keys()) - {*code.co_varnames, *code.co_cellvars}):
        if not (name.startswith("__") or isinstance(namespace[name], ModuleType)):
            yield name


def library_settings(namespace: Mapping[str, Any]) -> Iterator[tuple[str, ast.stmt]]:
    """The module's statements that set something in an imported package, each with the package."""
    for name, statements in syntax.settings(syntax.source(namespace)).items():
        value = namespace.get(name)
        if isinstance(value, ModuleType):
            module = value.__name__
        else:
            module = (
                value.__module__ if callable(value) and hasattr(value, "__name__") else type(value).__module__
            )
        yield from ((str(module).partition(".")[0], each) for each in statements)
