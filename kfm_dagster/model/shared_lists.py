"""Work on a list of inputs that is done once, however many slots share the list or a part of it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps
from itertools import chain
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Looking a shorter list up would save nothing.
_LONG = 8
# For each function. A dataset's slots are planned one after another, so few lists are in use at a time.
_REMEMBERED = 16


class Joined(tuple[Item, ...]):
    """A tuple that knows the `parts` that it was put together from."""

    parts: Sequence[tuple[Item, ...]]


def joined(parts: Iterable[tuple[Item, ...]]) -> tuple[Item, ...]:
    """One part by itself stays the very same tuple."""
    some = [each for each in parts if each]
    if len(some) == 1:
        return some[0]
    if all(len(each) <= _LONG for each in some):
        return tuple(chain.from_iterable(some))
    whole = Joined(chain.from_iterable(some))
    whole.parts = some
    return whole


def extended(items: tuple[Item, ...], more: tuple[Item, ...]) -> tuple[Item, ...]:
    return joined([items, more]) if more else items


class _ByIdentity(Generic[Item]):
    """A cache key. It keeps its tuple alive, so no other can have the same id."""

    __slots__ = ("items",)

    def __init__(self, items: tuple[Item, ...]) -> None:
        self.items = items

    def __hash__(self) -> int:
        return id(self.items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.items is other.items


def once_for_each_list(
    function: Callable[[Sequence[Item]], Answer], merge: Callable[[list[Answer]], Answer | None] | None = None
) -> Callable[[Sequence[Item]], Answer]:
    """For a pure function of frozen records. Only a tuple is remembered, since a list may change.

    `merge` makes the answer for a joined list from those for its parts, or gives None if it cannot.
    """

    @lru_cache(_REMEMBERED)
    def remembered(key: _ByIdentity[Item]) -> Answer:
        items = key.items
        merged = merge([*map(answer, items.parts)]) if merge and isinstance(items, Joined) else None
        return function(items) if merged is None else merged

    @wraps(function, updated=())
    def answer(items: Sequence[Item]) -> Answer:
        if isinstance(items, tuple) and len(items) > _LONG:
            return remembered(_ByIdentity(items))
        return function(items)

    return answer
