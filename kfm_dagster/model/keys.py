"""Keys, and the digests of masks and revisions. They are stored data: their bytes may never change."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import pairwise
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote_plus
from uuid import UUID

import rfc8785

from kfm_dagster.model.errors import NotCanonical, UsageError
from kfm_dagster.model.records import Envelope, Input, MaskSettings, Operation, Recipe, Revision, Slot
from kfm_dagster.model.shared_lists import once_for_each_list

MAX_DEPTH = 64

# For text, small integers and null, this writes what RFC 8785 does, and far faster than its library.
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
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
    return "sha256:" + hashlib.sha256(canonical(value, name)).hexdigest()


def canonical(value: Any, name: str = "value") -> bytes:
    try:
        return rfc8785.dumps(_tagged(value, name, 0))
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
    source = recipe.source
    if source and source.withheld and source.withheld.event_key and source.withheld.version == recipe.version:
        return source.withheld.event_key
    return event_key(recipe.slot.dataset, recipe.version, source.uri if source else "")


def source_content(source: Revision) -> str | None:
    """The checksum of one file, or a digest of the names and bytes of several. None until all are read."""
    if source.parts:
        kind, named = "parts", [(each.name, source_content(each)) for each in source.parts]
    elif source.files:
        kind, named = "files", [(each.name, each.checksum) for each in source.files]
    else:
        return source.snapshot.checksum if source.snapshot else None
    return sha256(json.dumps([kind, sorted(named)])) if all(content for _, content in named) else None


def operation_key(recipe: Recipe) -> str:
    """SHA-256 of one object in the JSON of RFC 8785. Its members, in order: `before`, inputs, `after`."""
    before = {
        "code_version": recipe.code_version,
        "config": dict(sorted(recipe.config.items(), key=lambda each: each[0].encode("utf-16be"))),
        "dataset_version": recipe.dataset_version,
        "event_key": recipe_event_key(recipe),
    }
    after = {
        "invalidations": recipe.invalidations,
        "mask": digest(mask_form(recipe.mask)) if recipe.mask else None,
        "parameters": digest(recipe.parameters, "parameters") if recipe.parameters else None,
        "partition": recipe.slot.partition,
        "result": recipe.result,
        "source": source_content(recipe.source) if recipe.source else None,
    }
    hasher = _inputs_in_key(recipe.inputs).hashed_after(_compact(before)[:-1])
    hasher.update(f",{_compact(after)[1:]}".encode())
    key = "sha256:" + hasher.hexdigest()
    reads = [[each.kind, each.name, each.digest] for each in recipe.reads or ()]
    return sha256(json.dumps([key, sorted(reads)])) if reads else key


@dataclass(slots=True)
class _InputsInKey:
    """A list of inputs as a key has it. Slots that differ only in what follows it share its hashing."""

    # Its items' JSON, without the brackets, and the first and last of them.
    text: bytes
    ends: tuple[tuple[str, ...], ...]
    _last: "tuple[str, hashlib._Hash] | None" = None

    @classmethod
    def of(cls, inputs: Sequence[Input]) -> "_InputsInKey":
        listed = sorted((*input_place(each), *input_content(each)) for each in inputs)
        return cls(_compact(listed)[1:-1].encode(), (*listed[:1], *listed[-1:]))

    @classmethod
    def merged(cls, parts: Sequence["_InputsInKey"]) -> "_InputsInKey | None":
        """None if the parts' items would mingle when they are sorted."""
        parts = sorted(parts, key=lambda each: each.ends)
        if any(one.ends[1] > after.ends[0] for one, after in pairwise(parts)):
            return None
        return cls(b",".join(each.text for each in parts), (parts[0].ends[0], parts[-1].ends[1]))

    def hashed_after(self, start: str) -> "hashlib._Hash":
        if (last := self._last) is None or last[0] != start:
            last = self._last = start, hashlib.sha256(b'%b,"inputs":[%b]' % (start.encode(), self.text))
        return last[1].copy()


_inputs_in_key = once_for_each_list(_InputsInKey.of, _InputsInKey.merged)


def recipe_key(recipe: Recipe) -> str:
    """The operation key before the body's reads and its result enter it."""
    return operation_key(replace(recipe, reads=None, result=None))


def recipe_key_of(operation: Operation) -> str:
    return operation.recipe_key or recipe_key(operation.recipe)


def config_digests(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: digest(value, f"config.{name}") for name, value in config.items()}


def mask_form(mask: MaskSettings) -> dict[str, Any]:
    """A mask as it enters a digest. A setting that is added later may appear only when it is used."""
    return {
        "resolution": mask.resolution,
        "latitude": mask.latitude,
        "longitude": mask.longitude,
        "keep": mask.keep,
        "min_count": mask.min_count,
        "bounds": mask.bounds,
        **({"distinct": True} if mask.distinct and mask.min_count > 1 else {}),
    }


def input_place(read: Input) -> tuple[str, str, str]:
    return read.argument, read.slot.dataset, read.slot.partition


def input_content(read: Input) -> tuple[str, str]:
    # The codec counts because the bytes `1` and the number 1 share a checksum.
    return read.effect or read.version or "absent", read.artifact.codec if read.artifact else ""


def seed(slot: Slot) -> int:
    """32 bits, which every random number generator takes."""
    return int(digest([slot.dataset, slot.partition])[-8:], 16)


def revision_id(revision: Revision) -> str:
    """Equal for two listings of one file, and for two envelopes that ask for the same work."""
    if revision.withheld:
        return revision.withheld.revision_id
    parameters = revision.envelope.parameters if revision.envelope else None
    parts = [revision.slot.dataset, revision.slot.partition, revision.uri, revision.revision, parameters]
    return digest(parts if revision.files is None else [*parts, "files"]).removeprefix("sha256:")[:24]


def of_envelope(slot: Slot, envelope: Envelope) -> Revision:
    uri, version = envelope.source_uri, envelope.version
    return Revision(slot=slot, uri=uri, revision=version, envelope=envelope, withheld=envelope.withheld)
