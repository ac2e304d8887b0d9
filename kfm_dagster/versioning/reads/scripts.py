"""What a Python script shows of its reads, when a body starts it as a subprocess or through Pipes."""

import ast
import base64
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from kfm_dagster.model.reads import Kind, Place
from kfm_dagster.versioning.project import installed
from kfm_dagster.versioning.reads import signs, syntax

_PIPES = "DAGSTER_PIPES_"
_MOST_TEXTS = 5000


def script_reads(words: Collection[str], start: str, environment: Mapping[str, str], root: str) -> set[Place]:
    """`words` are those of the command, which starts in the folder `start`. `root` is the project's.

    A script counts with the modules that it imports, and with the files, folders and variables that they or
    its arguments name. A file that is not there yet may be one that it makes.
    """
    scripts = [path for each in words if each.endswith(".py") and os.path.isfile(path := _at(start, each))]
    if not scripts and f"{_PIPES}CONTEXT" not in environment:
        return set()
    searched = [
        *map(os.path.dirname, scripts),
        start,
        root,
        *environment.get("PYTHONPATH", "").split(os.pathsep),
    ]
    folders = [_at(start, each) for each in searched]
    texts, found, asks = set[str](), set[Place](), False
    for path in scripts:
        found.add((Kind.FILE, path))
        tree = _parsed(path)
        texts.update(syntax.texts([tree]))
        asks = asks or any(signs.ASKS_THE_ENVIRONMENT.intersection(each) for each in syntax.loaded(tree))
        for name, level in _imports(tree):
            bases = [_at(path, "../" * level)] if level else folders
            files = [each for base in bases for each in _module_files(base, name)]
            scripts += [each for each in dict.fromkeys(files) if each not in scripts and not installed(each)]
    inherited = {name for name, value in environment.items() if os.environ.get(name) == value}
    found |= {(Kind.ENV, each) for each in signs.variables_named(texts) if asks}
    given = [
        value for name, value in environment.items() if name not in inherited and not name.startswith(_PIPES)
    ]
    named = [*words, *given, *_extras(environment), *sorted(texts)][:_MOST_TEXTS]
    starts = {start, root, *map(os.path.dirname, scripts)}
    found |= signs.paths_named(named, starts, folders=True)
    return found | {
        (Kind.FILE, _at(start, each)) for each in named if re.fullmatch(r"[\w./ -]{1,255}\.\w+", each)
    }


def _at(start: str, path: str) -> str:
    return os.path.normpath(os.path.join(start, path))


def _parsed(path: str) -> ast.AST:
    """A script that does not parse fails by itself."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError), open(path, "rb") as file:
        return ast.parse(file.read())
    return ast.Module([], [])


def _imports(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Each name that may be a module, and how many dots come before it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.name, 0) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((".".join(filter(None, [node.module, each.name])), node.level) for each in node.names)


def _module_files(base: str, name: str) -> Iterator[str]:
    """The module's file, and those of the packages that it lies in."""
    for part in name.split("."):
        base = os.path.join(base, part)
        yield from filter(os.path.isfile, (f"{base}.py", f"{base}/__init__.py"))


def _extras(environment: Mapping[str, str]) -> Iterator[str]:
    """The texts in the `extras` of a Pipes session, which hands them over in a variable or a file."""
    with suppress(KeyError, OSError, ValueError, zlib.error):
        given = json.loads(zlib.decompress(base64.b64decode(environment[f"{_PIPES}CONTEXT"])))
        if "path" in given:
            with open(given["path"], "rb") as file:
                given = {"data": json.load(file)}
        yield from _texts(given["data"]["extras"])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(each)
