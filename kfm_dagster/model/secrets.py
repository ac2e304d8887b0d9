"""Telling secrets from settings, by their names and by their form."""

import re
from collections.abc import Mapping
from typing import Any

_NAME = re.compile(
    r"(password|passwd|secret|token|credential|(api|access|private)_?key|_pass|_pwd)s?(?![a-z])",
    re.IGNORECASE,
)
_IN_TEXT = re.compile(
    r"(?P<url>://[^/\s:]*:)[^/\s]*(?=@)|(?P<field>[?&;\s](sig|[\w-]*signature|\w*token|password|pwd)=)[^&;\s]*",
    re.IGNORECASE,
)


def names_a_secret(name: str) -> bool:
    return bool(_NAME.search(name))


def holds_a_secret(text: str) -> bool:
    return bool(_IN_TEXT.search(text))


def without_secrets(name: str, value: Any) -> Any:
    """A setting with its passwords and tokens left out. A number, as in `max_tokens`, is never a secret."""
    if isinstance(value, Mapping):
        secret = name if names_a_secret(name) else ""
        return {key: without_secrets(secret or str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(name, item) for item in value]
    if not isinstance(value, str) or value.isdigit():
        return value
    return "" if names_a_secret(name) else _IN_TEXT.sub(lambda found: found["url"] or found["field"], value)
