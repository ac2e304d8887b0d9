"""Work on a list of inputs that is done once, however many slots share the list."""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Looking a shorter list up would save nothing.
_LONG = 8
# For each function. A dataset's slots are planned one after another, so few lists are in use at a time.
_REMEMBERED = 8


class _ByIdentity(Generic[Item]):
    """A cache key. It keeps its tuple alive, so no other can have the same id."""

    __slots__ = ("items",)

    def __init__(self, items: tuple[Item, ...]) -> None:
        self.items = items

    def __hash__(self) -> int:
        return id(self.items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.items is other.items


def once_for_each_list(function: Callable[[Sequence[Item]], Answer]) -> Callable[[Sequence[Item]], Answer]:
    """For a pure function of frozen records. Only a tuple is remembered, since a list may change."""

    @lru_cache(_REMEMBERED)
    def remembered(key: _ByIdentity[Item]) -> Answer:
        return function(key.items)

    @wraps(function)
    def answer(items: Sequence[Item]) -> Answer:
        shared = isinstance(items, tuple) and len(items) > _LONG
        return remembered(_ByIdentity(tuple(items))) if shared else function(items)

    return answer


def extended(items: tuple[Item, ...], more: Sequence[Item]) -> tuple[Item, ...]:
    """The very same tuple if there is no more."""
    return (*items, *more) if more else items
