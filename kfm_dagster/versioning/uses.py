"""The names that a code object reads, imports and writes to."""

from collections.abc import Iterator
from dataclasses import dataclass
from dis import Instruction
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, Literal

from kfm_dagster.versioning.bytecode import instructions, shape

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "subtract"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "move_to_end"),
}

# `.name` or `[constant]`.
Step = tuple[Literal[".", "["], Any]


@dataclass(frozen=True, slots=True)
class Use:
    """A name and the steps taken from it. The code may rebind the last step, or change what is there."""

    name: str
    is_global: bool
    path: tuple[Step, ...] = ()
    write: Literal["rebind", "change"] | None = None


@dataclass(frozen=True, slots=True)
class Import:
    """An import statement that binds `name` to `attributes` of what `__import__` returns."""

    name: str
    module: str
    level: int
    members: tuple[str, ...]
    attributes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Reading:
    """`mentions` holds the names of all the attributes and globals that the code uses."""

    shape: str
    uses: tuple[Use, ...]
    imports: tuple[Import, ...]
    mentions: frozenset[str]


@lru_cache(maxsize=4096)
def reading(code: CodeType) -> Reading:
    codes = list(_nested(code))
    lists = [
        [each for each in instructions(one) if each.opname not in ("NOP", "EXTENDED_ARG")] for one in codes
    ]
    return Reading(
        shape(code),
        tuple(dict.fromkeys(use for steps in lists for use in _uses(steps))),
        tuple(each for steps in lists for each in _imports(steps)),
        frozenset(name for one in codes for name in one.co_names),
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _uses(steps: list[Instruction]) -> Iterator[Use]:
    # In `cache[f(x)] = y`, the store starts at the same place in the text as the name that it writes to.
    written = {
        _start(each)
        for each in steps
        if each.opname in _STORES or (each.opname in _ATTRIBUTES and each.argval in MUTATORS)
    } - {None}
    for position, each in enumerate(steps):
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield Use(each.argval, each.opname == "STORE_GLOBAL", write="rebind")
        elif each.opname in _GLOBALS | _LOCALS:
            yield _follow(each, steps, position + 1, _start(each) in written)


def _follow(root: Instruction, steps: list[Instruction], position: int, written: bool) -> Use:
    path: list[Step] = []
    write: Literal["rebind", "change"] | None = None
    while True:
        match [(each.opname, each.argval) for each in steps[position : position + 3]]:
            case [("LOAD_ATTR" | "LOAD_METHOD", name), *_]:
                path.append((".", name))
                position += 1
                continue
            case [("LOAD_CONST", str() | int() as key), ("BINARY_SUBSCR", _), *_]:
                path.append(("[", key))
                position += 2
                continue
            case [("STORE_ATTR" | "DELETE_ATTR", name), *_]:
                path, write = [*path, (".", name)], "rebind"
            case [("COPY", 1), ("LOAD_ATTR", name), *_] if written:
                path, write = [*path, (".", name)], "rebind"
            case [("LOAD_CONST", key), ("STORE_SUBSCR" | "DELETE_SUBSCR", _) | ("COPY", 2), *_] if written:
                path, write = [*path, ("[", key)], "rebind"
            case _ if written or (path and path[-1][1] in MUTATORS and path[-1][0] == "."):
                write = "change"
        return Use(root.argval, root.opname in _GLOBALS, tuple(path), write)


def _start(instruction: Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return (place.lineno, place.col_offset) if place and place.col_offset is not None else None


def _imports(steps: list[Instruction]) -> Iterator[Import]:
    for position, each in enumerate(steps):
        if each.opname != "IMPORT_NAME":
            continue
        level, members = steps[position - 2].argval, steps[position - 1].argval or ()
        attributes: list[str] = []
        rest = (steps[index] for index in range(position + 1, len(steps)))
        for step in takewhile(lambda step: step.opname != "IMPORT_NAME", rest):
            if step.opname == "IMPORT_FROM":
                attributes.append(step.argval)
            elif step.opname.startswith("STORE_"):
                yield Import(step.argval, each.argval, level, members, tuple(attributes))
                attributes = []
                if not members:
                    break
            elif members:
                break
