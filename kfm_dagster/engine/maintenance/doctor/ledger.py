"""The ledger, and what waits in its outbox."""

import os
from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from kfm_dagster.engine import preflight
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor import Finding
from kfm_dagster.ledger import journal, outbox, pair, rights
from kfm_dagster.ledger.database import Database, is_embedded, safe_url
from kfm_dagster.ledger.schema import REVISION
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import KfmError, LedgerUnreachable, Outage, UsageError, describe
from kfm_dagster.model.names import listed
from kfm_dagster.outbox.mirror import WAL_PREFIX


def check_ledger(engine: Engine, *, store_works: bool) -> Iterator[Finding]:
    # A ledger or store URL that is wrong is reported elsewhere.
    with suppress(UsageError):
        for problem in preflight.unsafe_folders(engine):
            yield Finding("settings", "fault", problem, "See docs/deployment.md.")
    try:
        if is_embedded(engine.ledger) and not os.path.lexists(engine.ledger.removeprefix("sqlite:///")):
            yield _empty(engine, store_works)
            return
        database = Database(engine.ledger, upgrade=False)
        try:
            yield from _contents(engine, database, store_works)
        finally:
            database.dialect.engine.dispose()
    except LedgerUnreachable as error:
        yield Finding("ledger", "fault", error.problem, "Start the server, or correct KFM_LEDGER_URL.")
    except (KfmError, sa.exc.DBAPIError) as error:
        fix = "Point KFM_LEDGER_URL at a ledger that this user can use. See docs/deployment.md."
        yield Finding("ledger", "fault", error.problem if isinstance(error, Outage) else describe(error), fix)


def _contents(engine: Engine, database: Database, store_works: bool) -> Iterator[Finding]:
    name = safe_url(engine.ledger)
    with database.session() as session:
        if lacking := rights.lacking(session):
            problem = f"The user of {name} lacks {', '.join(lacking)}."
            yield Finding("ledger", "fault", problem, "Grant the rights in docs/deployment.md.")
            return
        if others := rights.other_ledgers(session):
            problem = f"The database has other ledgers than this role's, in the schemas: {', '.join(others)}."
            yield Finding("ledger", "note", problem, "If all roles should share one, see docs/deployment.md.")
        found = database.revision()
        if found and found > REVISION:
            problem = f"{name} has format {found}, and this release knows formats up to {REVISION}."
            yield Finding("ledger", "fault", problem, "Upgrade kfm_dagster.")
        elif found and found < REVISION:
            yield Finding(
                "ledger", "note", f"The next run upgrades {name} to {REVISION}.", "Back it up first."
            )
        elif found is None or journal.is_empty(session):
            yield _empty(engine, store_works)
        else:
            yield Finding("ledger", "ok", f"{name} answers, and has format {found}.")
            ours = pair.read(session)
            for each in (each for each in (ours.restores if ours else ()) if each.gaps):
                lost = listed([f"{gap.slot} from entry {gap.position}" for gap in each.gaps])
                yield Finding("ledger", "note", f"The restore on {each.at:%Y-%m-%d} left out {lost}.")
            yield from _backlog(engine, session)


def _empty(engine: Engine, store_works: bool) -> Finding:
    name = safe_url(engine.ledger)
    if store_works and any(engine.store.private.list(WAL_PREFIX)):
        fix = "Point KFM_LEDGER_URL at the right ledger, or rebuild this one with: kfm restore"
        return Finding("ledger", "fault", f"{name} is empty, but the store has history.", fix)
    return Finding("ledger", "ok", f"{name} is new. The first run fills it.")


def _backlog(engine: Engine, session: Session) -> Iterator[Finding]:
    queues, defined = outbox.queues(session), {each.name for each in engine.receivers}
    if not queues:
        yield Finding("outbox", "ok", "Everything has been delivered.")
    for sink in sorted({each.sink for each in queues}):
        own = [each for each in queues if each.sink == sink]
        pending, failed = sum(each.pending for each in own), sum(each.failed for each in own)
        owed = f"{sink} is owed {pending} pending and {failed} failed entries."
        if sink not in defined:
            fix = f"Define that sink again, or run: kfm outbox forget {sink}"
            yield Finding("outbox", "fault", f"{owed} It is no longer defined.", fix)
        elif failed or own[0].breaker.failures or any(each.latest for each in own):
            fix = "Mend what `kfm outbox list` shows, then run: kfm outbox retry"
            yield Finding("outbox", "fault", f"{owed} Delivery has gone wrong.", fix)
        elif waiting := sum(each.waiting for each in own):
            yield Finding("outbox", "note", f"Promotions that wait for {sink}: {waiting}.", "kfm outbox list")
        else:
            yield Finding("outbox", "note", owed, "The sensor sends them, or run: kfm outbox drain")
