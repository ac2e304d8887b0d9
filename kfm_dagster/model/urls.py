"""Credentials in the query of a web address, known by their parameters' names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote_plus

REDACTED = "REDACTED"

_PAIR = re.compile(r"(?<=[?&])([^=?&#]+)=([^&#]*)")
# Names are compared by their letters alone, so that `api_key`, `apiKey` and `X-Api-Key` are one.
_CERTAIN = re.compile(
    r".*((api|app|access|auth|private|secret|subscription|license|consumer)(key|token)"
    r"|secret|password|passwd|credentials?)|pwd|authorization|bearer"
)
# These are credentials for some servers, and select data on others.
_LIKELY = re.compile(r"key|auth|appid|jwt|pass|(user|client|service)key|.*token")


@dataclass(frozen=True, slots=True)
class Withheld:
    """The digests that an address gave before its credentials were redacted. The event key is `version`'s."""

    revision_id: str
    version: str = ""
    event_key: str = ""


def is_credential(name: str, *, certainly: bool = False) -> bool:
    letters = re.sub("[^a-z]", "", unquote_plus(name).lower())
    return bool(_CERTAIN.fullmatch(letters) or (not certainly and _LIKELY.fullmatch(letters)))


def parameters(uri: str) -> dict[str, str]:
    """The query's names and values, as they are spelled. Only a web address has any."""
    return dict(_PAIR.findall(_split(uri)[1]))


def with_values(uri: str, values: Mapping[str, str]) -> str:
    """The address with other values for those of these parameters that it has."""
    start, query = _split(uri)
    return start + _PAIR.sub(lambda pair: f"{pair[1]}={values.get(pair[1], pair[2])}", query)


def redacted(uri: str) -> str:
    """The address as it may be recorded and shown."""
    return with_values(uri, {name: REDACTED for name in parameters(uri) if is_credential(name)})


def _split(uri: str) -> tuple[str, str]:
    start, mark, query = uri.partition("?")
    return (start, mark + query) if re.match("https?://", uri, re.IGNORECASE) else (uri, "")
