"""Find our tasks' results among a task's arguments, wherever they are nested."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kfm_dagster.airflow.internals import LazyXComSequence
from kfm_dagster.airflow.references import MARK, Reference, references_in
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.keys import MAX_DEPTH

# In config, this and the input's name stand where a list or a dict held an input.
PLACE = "kfm/input "


@dataclass(frozen=True, slots=True)
class Given:
    """One input. If it `fans_in`, its value is a dict by partition."""

    references: Sequence[Reference]
    fans_in: bool = False


def replacing(name: str, value: Any, leaf: Callable[[str, Any], Any], depth: int = MAX_DEPTH) -> Any:
    """The value with what `leaf` gives for each part. It is told the part's place, and may give it back."""
    if (found := leaf(name, value)) is not value or not depth:
        return found
    if type(value) is dict:
        return {key: replacing(f"{name}[{key!r}]", item, leaf, depth - 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replacing(f"{name}[{at}]", each, leaf, depth - 1) for at, each in enumerate(value))
    return value


def split(arguments: Mapping[str, Any], gathered: set[str]) -> tuple[dict[str, Given], dict[str, Any]]:
    """The inputs by name, and the other arguments. Those in `gathered` are all of a mapped task's results."""
    inputs: dict[str, Given] = {}

    def take(name: str, value: Any) -> Any:
        if isinstance(value, str) and f"'{MARK}'" in value:
            raise UsageError(
                f"The argument {name} has a task's result inside a text. Pass the result itself."
            )
        if isinstance(value, LazyXComSequence) or _is_lazy(value):
            return replacing(name, list(value[:] if isinstance(value, LazyXComSequence) else value), take)
        references = references_in(value)
        of_one_task = len({each.slot.dataset for each in references}) == 1
        if name in gathered:
            inputs[name] = Given(references, fans_in=True)
        elif of_one_task and (isinstance(value, Mapping) or all(each.mapped for each in references)):
            inputs[name] = Given(references, fans_in=not isinstance(value, Mapping))
        return PLACE + name if name in inputs else value

    rest = {name: replacing(name, value, take) for name, value in arguments.items()}
    return inputs, {name: value for name, value in rest.items() if name not in inputs}


def _is_lazy(value: Any) -> bool:
    """What `map`, `zip` and `concat` make of an XCom."""
    return isinstance(value, Sequence) and type(value).__module__.startswith("airflow.")


def joined(rest: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments again, with each input's value in its place. Lists and dicts are the caller's own."""

    def put(name: str, value: Any) -> Any:
        return values[name] if name in values and isinstance(value, str) else value

    whole = {name: value for name, value in values.items() if name.isidentifier()}
    return {name: replacing(name, value, put) for name, value in rest.items()} | whole
