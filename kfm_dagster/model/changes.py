"""How two recipes differ, in words. Config, parameters and constants are named, never quoted."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from kfm_dagster.model.keys import digest, input_content, input_place, recipe_event_key
from kfm_dagster.model.reads import ABSENT, FOUND, UNKNOWN, Kind, Read
from kfm_dagster.model.records import Input, Operation, Recipe, Revision, Slot
from kfm_dagster.model.shared_lists import once_for_each_list
from kfm_dagster.model.snapshots import each_file
from kfm_dagster.model.urls import redacted

_MOST_NAMED = 8


def changes(earlier: Operation, new: Recipe, code: Mapping[str, str]) -> tuple[str, ...]:
    """What has changed since an operation. `code` has a digest for each function and constant of today's."""
    old, found = earlier.recipe, []
    if old.source_uri != new.source_uri:
        found.append(f"the source is now {new.source_uri or 'none'}")
    elif old.version == new.version and recipe_event_key(old) != recipe_event_key(new):
        found.append("a credential in the source's URL changed")
    else:
        found += _file_changes(old.source, new.source)
    if old.version != new.version or old.dataset_version != new.dataset_version:
        found.append(f"the version is now {new.version}")
    if old.code_version != new.code_version:
        found.append(code_change(earlier.code, code))
    found += [f"config {name} changed" for name in _differing(old.config, new.config)]
    found += [f"parameter {name} changed" for name in _differing(old.parameters, new.parameters)]
    if old.mask != new.mask:
        found.append("the mask changed")
    if old.invalidations != new.invalidations:
        found.append("the slot was invalidated")
    moved = _moved_since(old.inputs)(new.inputs)
    found += [f"input {slot} changed" for slot in moved[:5]]
    if len(moved) > 5:
        found.append(f"{len(moved) - 5} more inputs changed")
    return tuple(found)


@once_for_each_list
def _moved_since(old: Sequence[Input]) -> Callable[[Sequence[Input]], Sequence[Slot]]:
    return once_for_each_list(partial(_moved, old))


def _moved(old: Sequence[Input], new: Sequence[Input]) -> Sequence[Slot]:
    before, after = ({input_place(each): input_content(each) for each in one} for one in (old, new))
    return sorted({Slot(*place[1:]) for place in before | after if before.get(place) != after.get(place)})


def _file_changes(old: Revision | None, new: Revision | None) -> list[str]:
    before, after = ({redacted(each.uri): each.snapshot for each in each_file(one)} for one in (old, new))
    found = [
        f"the file {uri} was removed"
        if uri not in after
        else f"the file {uri} was added"
        if uri not in before
        else f"the content of {uri} changed"
        for uri in sorted(before | after)
        if uri not in before or uri not in after or before[uri] != after[uri]
    ]
    return found[:5] + [f"{len(found) - 5:,} more files changed"] * (len(found) > 5)


def code_change(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """A name that only one side has may just have come into use, so it is given only for want of another."""
    names = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    names = names or (sorted(old.keys() ^ new.keys()) if old and new else [])
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return f"the code changed ({', '.join(names[:_MOST_NAMED] + more)})" if names else "the code changed"


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in sorted({*old, *new})
        if name not in old or name not in new or digest(old[name]) != digest(new[name])
    ]


def read_change(then: Read | None, now: Read) -> str:
    if now.kind is Kind.LIBRARY and then:
        return f"{now} went from {then.digest} to {now.digest}"
    if now.kind is Kind.RESOURCE:
        return f"{now} changed"
    if then is None or then.digest == UNKNOWN:
        return f"there is no record of {str(now).rstrip(',')}"
    if ABSENT in (then.digest, now.digest) and now.kind in FOUND:
        return f"{now} {'has gone' if now.digest == ABSENT else 'is there now'}"
    return f"{now} changed"
