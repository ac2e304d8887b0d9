"""A code object's instructions, without what comments and line breaks do to them."""

import dis
import inspect
from collections.abc import Sequence
from types import CodeType

from kfm_dagster.model.keys import sha256

_KINDS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
_IDLE = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_GOTO = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXITS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_CLASS_NOTES = {"__doc__", "__qualname__", "__firstlineno__"}

# An operation with its argument, and the positions that follow it: next, jump target, exception handler.
Node = tuple[str, int | None, int | None, int | None]


def instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions, with those that newer Pythons fuse when they share a line taken apart again."""
    found = []
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "")
        if name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST"):
            first, _, second = name.partition("_FAST_")
            found.append(each._replace(opname=f"{first}_FAST", argval=each.argval[0]))
            found.append(each._replace(opname=second, argval=each.argval[1]))
        elif name == "KW_NAMES":
            found.append(each._replace(argval=code.co_consts[each.arg or 0]))
        else:
            found.append(each._replace(opname="LOAD_CONST" if name == "LOAD_SMALL_INT" else name))
    return found


def shape(code: CodeType) -> str:
    """A digest of the signature and of the graph of instructions, numbered as a walk meets them."""
    nodes, start = _graph(code)
    same = _merged(nodes)
    order, numbers, lines = [same[start]], {same[start]: 0}, []
    for position in order:
        operation, *links = nodes[position]
        targets = [None if link is None else same[link] for link in links]
        for target in targets:
            if target is not None and target not in numbers:
                numbers[target] = len(order)
                order.append(target)
        lines.append((operation, [None if target is None else numbers[target] for target in targets]))
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    return sha256(repr((counts, code.co_flags & _KINDS, code.co_varnames[: sum(counts[1:])], lines)))


def _graph(code: CodeType) -> tuple[dict[int, Node], int]:
    steps = instructions(code)
    at = {each.offset: position for position, each in reversed(list(enumerate(steps)))}
    idle = {position for position, each in enumerate(steps) if each.opname in _IDLE}
    for position, each in enumerate(steps):
        note = each.opname == "STORE_NAME" and each.argval in _CLASS_NOTES
        if note and steps[position - 1].opname == "LOAD_CONST":
            idle |= {position - 1, position}

    def landing(position: int) -> int:
        seen = set()
        while position not in seen and (position in idle or steps[position].opname in _GOTO):
            seen.add(position)
            position = position + 1 if position in idle else at[steps[position].argval]
        return position

    handlers = {
        offset: entry
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    nodes: dict[int, Node] = {}
    for position in reversed(range(len(steps))):
        each = steps[position]
        if position in idle:
            continue
        name, jump = each.opname.replace("_FORWARD", "").replace("_BACKWARD", ""), None
        if each.opcode in _JUMPS:
            name, jump = _threaded(name, landing(at[each.argval]), nodes)
        else:
            name += f" {_argument(each)}"
        handler = handlers.get(each.offset)
        ends = each.opname in _EXITS | _GOTO or position + 1 == len(steps)
        nodes[position] = (
            f"{name} {handler.depth} {handler.lasti}" if handler else name,
            None if ends else landing(position + 1),
            jump,
            landing(at[handler.target]) if handler else None,
        )
    return nodes, landing(0)


def _threaded(name: str, target: int, nodes: dict[int, Node]) -> tuple[str, int | None]:
    """Python 3.11 joins the jumps of `a and b or c` only within a line. This joins them everywhere."""
    if name.endswith("_OR_POP") and target in nodes:
        operation, following, jump, _ = nodes[target]
        sense, other = name.split("_")[2], operation.split(" ")[0]
        if other in (name, f"POP_JUMP_IF_{sense}"):
            return other, jump
        if other.endswith(("_OR_POP", "IF_TRUE", "IF_FALSE")):
            return f"POP_JUMP_IF_{sense}", following
    return name, target


def _merged(nodes: dict[int, Node]) -> dict[int, int]:
    """One position for all that behave alike, since the compiler copies exits to give each a line number."""
    same: dict[int, int] = {}
    first: dict[object, int] = {}
    for position, (operation, *links) in nodes.items():
        behaviour = operation, *(link if link is None else same.get(link, link) for link in links)
        same[position] = first.setdefault(behaviour, position)
    return same


def _argument(instruction: dis.Instruction) -> str:
    if instruction.opcode in dis.hasconst or instruction.opname == "LOAD_CONST":
        return _constant(instruction.argval)
    if isinstance(instruction.argval, str):
        return f"{instruction.argval} {'NULL' in instruction.argrepr}"
    return str(instruction.arg)


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return shape(value)
    if isinstance(value, tuple | frozenset):
        items: Sequence[str] = [_constant(item) for item in value]
        return f"({','.join(items)})" if isinstance(value, tuple) else f"{{{','.join(sorted(items))}}}"
    return hex(value) if type(value) is int else repr(value)
