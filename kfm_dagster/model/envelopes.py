"""Event envelopes, from the JSON that people and other tools send."""

import json
import math
import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any

from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.keys import event_key, normal_uri
from kfm_dagster.model.labels import Label, strictest
from kfm_dagster.model.nesting import holds_more
from kfm_dagster.model.records import Envelope

MAX_FILE_BYTES = 16 << 20
MAX_ENVELOPES = 10_000
MAX_VALUES = 1_000_000
MAX_ENVELOPE_BYTES = 256 << 10
MAX_FIELD_BYTES = 2048
MAX_NESTING = 32

_SPACE = re.compile(r"[ \t\r\n]*")
# Up to the next comma or opening bracket that is not in a string, so there is one match for each value.
_TO_A_VALUE = re.compile(r'(?s)(?:[^",\[{]++|"(?:[^"\\]++|\\.?)*+"?)*+[,\[{]?')
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_LABEL_WORDS = {"label", "care", "sensitivity", "classification", "access", "accesslevel", "visibility"}
_TOO_DEEP = f"it nests deeper than {MAX_NESTING} levels"
_TOO_LARGE = f"The envelope is larger than {MAX_ENVELOPE_BYTES >> 10} KiB. Put large data in its source."


def read_envelopes(data: bytes) -> list[Envelope]:
    """The envelopes in one JSON object, an array or JSON Lines. If one is bad, all are refused."""
    if len(data) > MAX_FILE_BYTES:
        raise BadEnvelope(f"The input is larger than {MAX_FILE_BYTES >> 20} MiB. Send it in parts.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadEnvelope(f"The input is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    if _has_too_many_values(text):
        raise BadEnvelope(
            f"The input has more than {MAX_VALUES:,} JSON values. Send it in parts, and keep each envelope "
            f"within {MAX_ENVELOPE_BYTES >> 10} KiB."
        )
    found: list[Envelope] = []
    for line, document in json_documents(text):
        for position, item in enumerate(document if isinstance(document, list) else [document], 1):
            if len(found) == MAX_ENVELOPES:
                raise BadEnvelope(f"The input has more than {MAX_ENVELOPES} envelopes. Send it in parts.")
            try:
                found.append(parse_envelope(item))
            except BadEnvelope as error:
                place = f"Item {position} of the array" if isinstance(document, list) else f"Line {line}"
                raise BadEnvelope(f"{place}: {error}") from None
    if not found:
        raise BadEnvelope("The input holds no envelope.")
    return found


def _has_too_many_values(text: str) -> bool:
    """They are counted in the text, since a parsed value takes up to 30 times the room."""
    if sum(map(text.count, ",[{")) <= MAX_VALUES:
        return False
    # The text's end makes up to two matches more.
    return any(islice(_TO_A_VALUE.finditer(text), MAX_VALUES + 2, None))


def json_documents(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            hint = " Save it as UTF-8." if "\0" in text else ""
            raise BadEnvelope(
                f"Line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}).{hint}"
            ) from None
        except RecursionError:
            raise BadEnvelope(f"Line {line}: {_TOO_DEEP}.") from None
        except ValueError:
            raise BadEnvelope(f"Line {line}: a number has too many digits.") from None
        except BadEnvelope as error:
            raise BadEnvelope(f"Line {line}: {error}") from None
        yield line, document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise BadEnvelope(f"the key {key[:80]!r} is given twice in one object.")
        found[key] = value
    return found


def parse_envelope(data: Any) -> Envelope:
    """An envelope from parsed JSON. Fields that we do not know are ignored."""
    if not isinstance(data, dict):
        raise BadEnvelope("An envelope must be a JSON object with dataset_id, version and source_uri.")
    # Each value takes two bytes or more.
    if holds_more(data, MAX_ENVELOPE_BYTES // 2):
        raise BadEnvelope(_TOO_LARGE)
    _check(data, "", 0)
    if len(json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()) > MAX_ENVELOPE_BYTES:
        raise BadEnvelope(_TOO_LARGE)
    dataset, version, uri = (_required(data, name) for name in ("dataset_id", "version", "source_uri"))
    key = event_key(dataset, version, uri)
    if (given := _text(data, "idempotency_key")) and given.strip().lower() != key:
        raise _bad("idempotency_key", f"dataset_id, version and source_uri give {key}. Use that, or none")
    return Envelope(
        dataset_id=dataset,
        version=version,
        source_uri=uri,
        partition=_text(data, "partition") or "",
        event_id=_text(data, "event_id"),
        event_type=_text(data, "event_type"),
        correlation_id=_text(data, "correlation_id"),
        pipeline=_text(data, "pipeline"),
        care_label=strictest(*(_label(name, _text(data, name)) for name in _label_fields(data))),
        parameters=_object(data, "parameters"),
        provenance=_object(data, "provenance"),
    )


def _check(value: Any, name: str, depth: int) -> None:
    """Whatever passes can be stored as JSON and has a canonical form."""
    if depth > MAX_NESTING:
        raise _bad(re.split(r"[.\[]", name)[0], _TOO_DEEP)
    match value:
        case dict():
            for key, item in value.items():
                if not isinstance(key, str) or _UNSTORABLE.search(key):
                    raise _bad(name or "The envelope", "it has a key that is not plain text")
                _check(item, f"{name}.{key[:80]}" if name else key[:80], depth + 1)
        case list():
            for position, item in enumerate(value):
                _check(item, f"{name}[{position}]", depth + 1)
        case str() if _UNSTORABLE.search(value):
            raise _bad(name, "it holds a NUL character or half of a surrogate pair")
        case float() if not math.isfinite(value):
            raise _bad(name, "it is not a finite number")
        case None | str() | int() | float():
            pass
        case _:
            raise _bad(name, f"a {type(value).__name__} is not a JSON value")


def _text(data: dict[str, Any], name: str) -> str | None:
    value = data.get(name)
    if value is None:
        return None
    if not isinstance(value, str):
        raise _bad(name, "it must be text, in quotes")
    value = normal_uri(value) if name == "source_uri" else value
    if len(value.encode()) > MAX_FIELD_BYTES:
        raise _bad(name, f"it is longer than {MAX_FIELD_BYTES} bytes")
    return value or None


def _required(data: dict[str, Any], name: str) -> str:
    value = (_text(data, name) or "").strip()
    if not value:
        raise _bad(name, "it is missing or empty")
    if "|" in value and name != "source_uri":
        raise _bad(name, "it holds '|', which separates the fields of an event key")
    return value


def _label_fields(data: dict[str, Any]) -> Iterator[str]:
    """`care_label` counts in any spelling. A field that only comes close to it must not be passed over."""
    guarded = any(_is_guarded(value) and _names_a_label(name) for name, value in data.items())
    for name, value in data.items():
        letters = re.sub(r"[\W_]", "", name).lower()
        if letters == "carelabel":
            yield name
        elif _names_a_label(name) or (letters in _LABEL_WORDS and _is_guarded(value)):
            raise _bad(name[:80], "it looks like a label. Give that as care_label")
        elif isinstance(value, dict) and name != "parameters":
            nested = next(
                (each for each, item in value.items() if _is_guarded(item) and _names_a_label(each)), None
            )
            if nested and not guarded:
                raise _bad(
                    f"{name[:80]}.{nested[:80]}", "a label belongs at the top. Give it there as care_label"
                )


def _names_a_label(name: str) -> bool:
    letters = re.sub(r"[\W_]", "", name).lower()[:80]
    # A close match has six of the word's letters, and counting them is far quicker.
    may_be_close = sum(map(letters.count, "carelb")) >= 6
    return may_be_close and (
        "carelabel" in letters or bool(get_close_matches(letters, ["carelabel"], cutoff=0.8))
    )


def _is_guarded(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in (Label.SENSITIVE, Label.RESTRICTED)


def _label(name: str, text: str | None) -> Label | None:
    try:
        return Label(text.strip().lower()) if text else None
    except ValueError:
        raise _bad(name, f"it must be one of {', '.join(Label)}") from None


def _object(data: dict[str, Any], name: str) -> dict[str, Any]:
    value = data.get(name)
    if not isinstance(value, dict | None):
        raise _bad(name, "it must be a JSON object")
    return value or {}


def _bad(field: str, cause: str) -> BadEnvelope:
    return BadEnvelope(f"{field} is refused: {cause}.")
