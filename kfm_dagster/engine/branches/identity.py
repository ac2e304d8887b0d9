"""Check that a ledger and a store are this branch's, and that its production is still the same."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from kfm_dagster.engine import pairing
from kfm_dagster.engine.branches import places
from kfm_dagster.engine.branches.places import RECORD_KEY, Place, UnusableBranch, damaged
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import following, journal, pair, read_only
from kfm_dagster.ledger.database import Database, database_exists, safe_url
from kfm_dagster.ledger.following import Record
from kfm_dagster.ledger.schema import REVISION
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import LedgerError, LedgerUnreachable, UsageError
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.store.blobs import Backend
from kfm_dagster.store.local import LocalBlobs

T = TypeVar("T")

UNTORN = Retry(8, initial=0.01, maximum=0.5, classify=lambda error: isinstance(error, read_only.Torn))


def reading(url: str, read: Callable[[Session], T]) -> T:
    def once() -> T:
        with read_only.snapshot(url) as session:
            return read(session)

    return UNTORN.call(once)


def check_production(production: Engine, name: str) -> None:
    url = production.ledger
    found = reading(url, read_only.revision) if not production.embedded or database_exists(url) else None
    if found not in (None, REVISION):
        raise UnusableBranch(
            f"The branch {name} cannot read the ledger at {safe_url(url)}, which has format {found} where "
            f"this release has {REVISION}. A branch never migrates production, so use one release for both."
        )
    if found is None or (ours := reading(url, pair.read)) is None:
        raise UnusableBranch(
            f"The branch {name} has no production to read: nothing has run with the ledger at "
            f"{safe_url(url)}. Check KFM_HOME and KFM_LEDGER_URL, or materialize there once, without "
            "a branch."
        )
    if (theirs := pairing.of_store(production.store)) is None or theirs.store != ours.store:
        raise UnusableBranch(
            f"The branch {name} cannot read production, whose ledger belongs to another store than the one "
            f"at {production.store.private.url('')}. Correct KFM_LEDGER_URL or KFM_STORE_URL."
        )


def check_place(branch: Engine, production: Engine) -> None:
    """It comes before anything is written, since the settings may name production's own ledger or store."""
    name, place = branch.branch, Place(branch.ledger_url, branch.store_url)
    if (noted := places.noted(production, name)) not in (None, place.shown):
        raise UnusableBranch(
            f"The branch {name} is kept in {noted}, and the settings name {place}. Correct "
            "KFM_BRANCH_LEDGER_URL and KFM_BRANCH_STORE_URL, or choose another name."
        )
    own = _location(branch.store.private)
    inside = any(
        own.startswith(_location(each)) for each in (production.store.private, production.store.public)
    )
    if inside or branch.store.private.exists(pairing.PAIR_KEY):
        raise UsageError(
            f"The branch {name} would write to {own}, which is a production store or lies inside one. "
            "Set KFM_BRANCH_STORE_URL to a place of its own."
        )
    if not branch.embedded:
        following.make_schema(branch.ledger)
    # In the opposite order of their making, since another process may be beginning the branch.
    found = in_store(branch)
    if not database_exists(branch.ledger):
        if found and found.name == name:
            raise damaged(name, f"its ledger is not at {safe_url(branch.ledger)}")
    elif in_ledger(branch) is None and reading(branch.ledger, _is_in_use):
        raise UsageError(
            f"The branch {name} would write to the ledger at {safe_url(branch.ledger)}, which is not a "
            "branch's. Set KFM_BRANCH_LEDGER_URL to a database or schema of its own."
        )


def in_ledger(branch: Engine) -> Record | None:
    """Asking makes no ledger."""
    try:
        return reading(branch.ledger, following.record) if database_exists(branch.ledger) else None
    except LedgerUnreachable:
        raise
    except (LedgerError, ValueError):
        raise damaged(branch.branch, "its ledger cannot be read") from None


def in_store(branch: Engine) -> Record | None:
    with suppress(FileNotFoundError):
        try:
            return from_text(Record, branch.store.private.read(RECORD_KEY))
        except ValueError:
            raise damaged(branch.branch, f"its store's {RECORD_KEY} cannot be read") from None
    return None


def begin(branch: Engine, production: Engine, session: Session) -> None:
    """Make the branch if it is new, and check that its ledger and store belong together."""
    name = branch.branch
    if read_only.revision(session) is None:
        # It was deleted after this process had opened its database.
        Database(branch.ledger).dialect.engine.dispose()
    with session.transaction(exclusive=True):
        record, theirs = following.record(session), in_store(branch)
        for other in (each for each in (record, theirs) if each and each.name != name):
            raise UnusableBranch(
                f"The branch {name} cannot be kept in {Place(branch.ledger_url, branch.store_url)}, where "
                f"the branch {other.name} is. Put {places.PLACEHOLDER} in the URLs, to give each a place of "
                "its own."
            )
        if theirs and (record is None or record.id != theirs.id):
            raise damaged(name, "its ledger has gone, or is not its store's")
        if theirs is None and not journal.is_empty(session):
            raise damaged(name, "its store has gone")
        if record is None:
            made_against = reading(production.ledger, pair.read)
            assert made_against
            following.begin(
                session, record := Record(name=name, id=uuid.uuid4().hex, production=made_against.store)
            )
    # After the ledger's commit, so that a kill in between leaves a branch that can be finished.
    if theirs is None:
        branch.store.private.put(RECORD_KEY, to_text(record).encode())
    if branch.home == places.folder(production, name):
        places.note(production, name, Place(branch.ledger_url, branch.store_url))


def check_same_production(record: Record, production: Session, url: str) -> None:
    if (found := pair.read(production)) is None or found.store != record.production:
        raise UnusableBranch(
            f"The branch {record.name} was made against another production ledger than the one at "
            f"{safe_url(url)}. Correct KFM_LEDGER_URL, or begin it again after: kfm branch delete "
            f"{record.name}"
        )


def _is_in_use(session: Session) -> bool:
    if read_only.revision(session) is None or following.record(session):
        return False
    return pair.read(session) is not None or not journal.is_empty(session)


def _location(blobs: Backend) -> str:
    url = blobs.root.resolve().as_uri() if isinstance(blobs, LocalBlobs) else blobs.url("")
    return url.removesuffix("/") + "/"
