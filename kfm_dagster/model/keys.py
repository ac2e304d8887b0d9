"""The event key and the operation key. Both are stored data: their bytes may never change."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote_plus
from uuid import UUID

import rfc8785

from kfm_dagster.model.errors import NotCanonical, UsageError
from kfm_dagster.model.records import Input, Recipe, Slot

MAX_DEPTH = 64

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL)
_CREDENTIALS = {"signature", "sig", "awsaccesskeyid", "googleaccessid", "key-pair-id", "access_token"}
# Names such as `se` or `policy` may select data, so they go only beside the signature that they belong to.
_SIGNED_WITH = {
    "signature": {"expires", "policy"},
    "sig": {
        *("sv", "ss", "srt", "sp", "se", "st", "spr", "sr", "si", "sip", "sdd", "ses"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv", "saoid", "suoid", "scid"),
    },
}


def normal_uri(uri: str) -> str:
    """The URI without what does not select data. A path is returned as it is, trimmed."""
    match = _URL.fullmatch(uri.strip())
    if not match:
        return uri.strip()
    scheme, authority, path, query = match.groups()
    pairs = [
        (unquote_plus(pair.partition("=")[0]).lower(), pair) for pair in (query or "").split("&") if pair
    ]
    signing = _CREDENTIALS.union(*(_SIGNED_WITH.get(name, ()) for name, _ in pairs))
    kept = [
        pair for name, pair in pairs if name not in signing and not name.startswith(("x-amz-", "x-goog-"))
    ]
    host = authority.rpartition("@")[2].lower()
    return f"{scheme.lower()}://{host}{path}" + ("?" + "&".join(kept) if kept else "")


def event_key(dataset_id: str, version: str, source_uri: str) -> str:
    """KFM's idempotency key for one version of one source."""
    for name, value in (("dataset_id", dataset_id), ("version", version)):
        if "|" in value:
            raise UsageError(f"{name} {value!r} holds '|', which separates the fields of an event key.")
    return sha256(f"{dataset_id.strip()}|{version.strip()}|{normal_uri(source_uri)}")


def sha256(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def digest(value: Any, name: str = "value") -> str:
    """SHA-256 of the value's canonical JSON. `name` says where it stands, for the error if it has none."""
    try:
        return "sha256:" + hashlib.sha256(rfc8785.dumps(_tagged(value, name, 0))).hexdigest()
    except (rfc8785.CanonicalizationError, UnicodeError):
        raise NotCanonical(f"{name} cannot be part of a key: it holds text that is not Unicode.") from None


def _tagged(value: Any, name: str, depth: int) -> Any:
    """JSON that tells apart what RFC 8785 would merge or refuse, such as 1 and 1.0.

    Every array starts with a tag, so no value of the user's can spell another's form.
    """
    if depth > MAX_DEPTH:
        raise NotCanonical(f"{name} cannot be part of a key: it nests deeper than {MAX_DEPTH} levels.")
    match value:
        case Enum():
            return ["enum", value.name, _tagged(value.value, name, depth + 1)]
        case None | bool() | str():
            return value
        case int():
            return value if abs(value) < 2**53 else ["int", hex(value)]
        case float():
            return ["float", value.hex()]
        case list() | tuple():
            return ["list", *(_tagged(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value))]
        case Mapping() if all(isinstance(key, str) for key in value):
            return {key: _tagged(item, f"{name}.{key}", depth + 1) for key, item in value.items()}
        case Mapping():
            return [
                "map",
                *sorted((_tagged(pair, name, depth + 1) for pair in value.items()), key=rfc8785.dumps),
            ]
        case set() | frozenset():
            return ["set", *sorted((_tagged(item, name, depth + 1) for item in value), key=rfc8785.dumps)]
        case bytes():
            return ["bytes", value.hex()]
        case PurePath():
            return ["path", value.as_posix()]
        case date() | time() | timedelta() | Decimal() | UUID():
            return [type(value).__name__, str(value)]
    raise NotCanonical(
        f"{name} cannot be part of a key: a {type(value).__name__} has no canonical form. "
        "Use text, numbers, dates, lists or mappings."
    )


def recipe_event_key(recipe: Recipe) -> str:
    return event_key(recipe.slot.dataset, recipe.version, recipe.source_uri)


def operation_key(recipe: Recipe) -> str:
    snapshot = recipe.source.snapshot if recipe.source else None
    parts = {
        "event_key": recipe_event_key(recipe),
        "dataset_version": recipe.dataset_version,
        "partition": recipe.slot.partition,
        "code_version": recipe.code_version,
        "config": dict(recipe.config),
        "parameters": digest(recipe.parameters, "parameters") if recipe.parameters else None,
        "source": snapshot.checksum if snapshot else None,
        "mask": digest(asdict(recipe.mask)) if recipe.mask else None,
        "invalidations": recipe.invalidations,
        "inputs": sorted([*_place(each), *_content(each)] for each in recipe.inputs),
        "result": recipe.result,
    }
    return "sha256:" + hashlib.sha256(rfc8785.dumps(parts)).hexdigest()


def _place(read: Input) -> tuple[str, str, str]:
    return read.argument, read.slot.dataset, read.slot.partition


def _content(read: Input) -> tuple[str, str]:
    # The codec counts because the bytes `1` and the number 1 share a checksum.
    return read.effect or read.version or "absent", read.artifact.codec if read.artifact else ""


def seed(slot: Slot) -> int:
    """32 bits, which every random number generator takes."""
    return int(digest([slot.dataset, slot.partition])[-8:], 16)


def changes(old: Recipe, new: Recipe) -> tuple[str, ...]:
    """The parts in which two recipes differ, in words. Config and parameters are named, never quoted."""
    found = []
    if old.source_uri != new.source_uri:
        found.append(f"the source is now {new.source_uri or 'none'}")
    elif old.source and new.source and old.source.snapshot != new.source.snapshot:
        found.append(f"the content of {new.source_uri} changed")
    if old.version != new.version or old.dataset_version != new.dataset_version:
        found.append(f"the version is now {new.version}")
    if old.code_version != new.code_version:
        found.append("the code changed")
    found += [f"config {name} changed" for name in _differing(old.config, new.config)]
    found += [f"parameter {name} changed" for name in _differing(old.parameters, new.parameters)]
    if old.mask != new.mask:
        found.append("the mask changed")
    if old.invalidations != new.invalidations:
        found.append("the slot was invalidated")
    before, after = ({_place(each): _content(each) for each in recipe.inputs} for recipe in (old, new))
    moved = sorted({Slot(*place[1:]) for place in before | after if before.get(place) != after.get(place)})
    found += [f"input {slot} changed" for slot in moved[:5]]
    if len(moved) > 5:
        found.append(f"{len(moved) - 5} more inputs changed")
    return tuple(found)


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in sorted({*old, *new})
        if name not in old or name not in new or digest(old[name]) != digest(new[name])
    ]
