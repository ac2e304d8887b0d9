"""Keeping the passwords in the IO manager's URLs out of its config, all of which Dagster's UI shows."""

import re
from collections.abc import Mapping
from typing import Any

import dagster as dg

from kfm_dagster.model.secrets import names_a_secret

_MASK = "***"
_PARAMETER = re.compile(r"(?<=[?&;\s])([\w.-]+)=[^&]*")
# Up to the last @, since a password may hold one that was not escaped.
_AFTER_USER = re.compile(r"^([^/]*//[^:/]*:).+(?=@)", re.DOTALL)


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with each password masked. The whole URLs go to `whole_urls`, which is not config."""
    found, whole = dict(settings), dict(settings.get("whole_urls") or {})
    for name, url in _urls(settings).items():
        if (shown := _masked(url)) != url:
            found[name], whole[f"{name} {shown}"] = shown, url
    return found | {"whole_urls": whole or None}


def unmasked(settings: Mapping[str, Any]) -> dict[str, str]:
    """The whole URL behind each masked one. A run's form may have put another in its place."""
    whole = settings["whole_urls"] or {}
    return {name: whole.get(f"{name} {url}", url) for name, url in _urls(settings).items()}


def _urls(settings: Mapping[str, Any]) -> dict[str, str]:
    given = ((name, settings.get(name)) for name in ("ledger_url", "store_url", "public_url"))
    return {name: url for name, url in given if isinstance(url, str) and not isinstance(url, dg.EnvVar)}


def _masked(url: str) -> str:
    if url.startswith("sqlite:"):
        return url
    url = _PARAMETER.sub(lambda each: f"{each[1]}={_MASK}" if names_a_secret(each[1]) else each[0], url)
    return _AFTER_USER.sub(rf"\1{_MASK}", url)
