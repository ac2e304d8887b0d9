"""Measures nested data without recursion, so that what is too deep or too large can be refused first."""

from collections.abc import Mapping
from typing import Any

_CONTAINERS = (Mapping, list, tuple, set, frozenset)


def is_deeper(value: Any, most: int) -> bool:
    """Whether anything lies within more than `most` containers. One that holds itself is too deep."""
    level = [value]
    for _ in range(most + 1):
        # A part that is held many times is visited once on each level.
        level = _contents(list({id(each): each for each in _containers(level)}.values()))
        if not level:
            return False
    return True


def holds_more(value: Any, most: int) -> bool:
    """Whether it holds more than `most` values. A part counts as often as it is held."""
    level, count = [value], 0
    while containers := _containers(level):
        if (count := count + sum(map(len, containers))) > most:
            return True
        level = _contents(containers)
    return False


def _containers(values: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, _CONTAINERS)}
    return [each for each in values if type(each) in kinds]


def _contents(containers: list[Any]) -> list[Any]:
    return [item for each in containers for item in _items(each)]


def _items(container: Any) -> Any:
    """Dagster's records are tuples that refuse to be iterated."""
    if isinstance(container, tuple):
        return tuple.__iter__(container)
    return container.values() if isinstance(container, Mapping) else container
