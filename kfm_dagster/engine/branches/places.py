"""A branch's name, and where its ledger and store are."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import sqlalchemy as sa

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger.database import is_embedded, safe_url
from kfm_dagster.model.errors import LedgerError, UsageError
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.store.local import LocalBlobs, make_home
from kfm_dagster.store.locations import place_at

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,48}[A-Za-z0-9])?")
# In KFM_BRANCH_LEDGER_URL and KFM_BRANCH_STORE_URL, this stands for the name.
PLACEHOLDER = "{branch}"
# The file in a branch's private store that says whose that is.
RECORD_KEY = "branch.json"
_NOTE = "place.json"


class UnusableBranch(LedgerError):
    """A branch is unknown or damaged, or belongs to another production."""


@dataclass(frozen=True, slots=True)
class Place:
    """Each is empty for the branch's folder in the home."""

    ledger_url: str = ""
    store_url: str = ""

    @classmethod
    def as_set(cls, production: Engine, name: str) -> "Place":
        settings = (production.branch_ledger_url, production.branch_store_url)
        return cls(*(each.replace(PLACEHOLDER, name) for each in settings))

    @property
    def shown(self) -> "Place":
        """Without a password, and with paths that hold in any working directory."""
        ledger, store = self.ledger_url, self.store_url
        if ledger and is_embedded(ledger):
            ledger = f"sqlite:///{Path(ledger.removeprefix('sqlite:///')).absolute()}"
        elif ledger:
            options = sa.make_url(ledger).query.get("options")
            ledger = safe_url(ledger) + (f"?{urlencode({'options': options})}" if options else "")
        return Place(
            ledger, str(Path(store).expanduser().absolute()) if store and "://" not in store else store
        )

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.shown.ledger_url, self.shown.store_url))) or "the home"


def checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name[:80]!r} is not a branch's name. Use up to 50 letters, digits, dots, dashes and "
            "underscores, with a letter or digit first and last, as in pr-123."
        )
    return name


def folder(production: Engine, name: str) -> Path:
    return production.home / "branches" / checked(name)


def names(production: Engine) -> list[str]:
    """The branches that have been used from this home."""
    found = (production.home / "branches").glob("*/")
    return sorted(each.name for each in found if _NAME.fullmatch(each.name))


def in_shared_store(production: Engine) -> list[str]:
    """The branches that have a store where KFM_BRANCH_STORE_URL puts them, whoever made them."""
    before, placeholder, after = production.branch_store_url.partition(PLACEHOLDER)
    parent, _, start = before.rpartition("/")
    # A bucket for each branch cannot be listed from here.
    if not placeholder or parent in ("", "s3:/"):
        return []
    key = re.compile(
        f"{re.escape(start)}({_NAME.pattern}){re.escape(after.rstrip('/'))}/private/{RECORD_KEY}"
    )
    found = (key.fullmatch(each.key) for each in place_at(parent, production.s3_client).list(start))
    return [each[1] for each in found if each]


def noted(production: Engine, name: str) -> Place | None:
    """Where the branch was when it was first used from this home."""
    try:
        return from_text(Place, (folder(production, name) / _NOTE).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise damaged(name, f"its {_NOTE} cannot be read") from None


def note(production: Engine, name: str, place: Place) -> None:
    """A purge in production finds the branch by this."""
    # With the ledger and the store on servers, a worker may have no home to write to.
    with suppress(OSError):
        make_home(production.home)
        LocalBlobs(folder(production, name), private=True).put(_NOTE, to_text(place.shown).encode())


def damaged(name: str, cause: str) -> UnusableBranch:
    return UnusableBranch(
        f"The branch {name} is damaged: {cause}. Production is untouched. Begin it again after: "
        f"kfm branch delete {name}"
    )
