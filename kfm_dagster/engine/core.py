"""A ledger, a store and the receivers of their changes, as one thing to work on."""

import json
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import sqlalchemy as sa

from kfm_dagster.engine import pairing
from kfm_dagster.ledger import history, journal, pair, slots
from kfm_dagster.ledger.database import database_exists, is_embedded, open_database, safe_url
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.codec import Codec
from kfm_dagster.model.delivery import Delivery
from kfm_dagster.model.errors import LedgerError, LockLost, NotPublished, UsageError, WrongPair
from kfm_dagster.model.journal import Declared, Entry, Event, Run, Sealed, Settled, declarations
from kfm_dagster.model.reads import ABSENT
from kfm_dagster.model.records import Artifact, Publication, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.rules import Owner, Rules
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.announcements import announcements
from kfm_dagster.outbox.catalogues import Catalogues
from kfm_dagster.outbox.dispatcher import dispatch
from kfm_dagster.outbox.lineage import Lineage
from kfm_dagster.outbox.mirror import MIRROR, WAL_PREFIX, Mirror
from kfm_dagster.outbox.old_versions import OldVersions
from kfm_dagster.outbox.public import PublicCopies
from kfm_dagster.outbox.receivers import Follower, Sink
from kfm_dagster.outbox.sinks.json_lines import JsonLinesSink
from kfm_dagster.outbox.sinks.promoting import PromotingSink
from kfm_dagster.store.aws import default_client
from kfm_dagster.store.local import make_home
from kfm_dagster.store.store import Store
from kfm_dagster.telemetry import tracing
from kfm_dagster.telemetry.objectives import Objectives
from kfm_dagster.telemetry.rewrites import rewrites_in
from kfm_dagster.versioning.reads.files import Files
from kfm_dagster.versioning.reads.reach import Reach
from kfm_dagster.versioning.reads.surroundings import Surroundings

T = TypeVar("T")

# How long a step spends on delivery. What is left waits for the sensor or `kfm outbox drain`.
QUICKLY = 2.0
_TRUSTED_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Engine:
    """Making one does no I/O. With `sinks` None, announcements go to `<home>/events.jsonl`.

    Relative paths of sources and sinks start at `folder`, if that is not the working directory.
    """

    home: Path
    folder: Path | None = None
    ledger_url: str = ""
    store_url: str = ""
    public_url: str | None = None
    s3_client: Callable[[], Any] = field(default_factory=lambda: cache(lambda: default_client("s3")))
    allow_pickle: bool = False
    codecs: Sequence[Codec] = ()
    sinks: Sequence[Sink | Follower] | None = None
    retry: Retry | None = None
    objectives: Sequence[Objectives] = ()
    lock_timeout: float = 3600.0
    publisher: str | None = None
    contact: str | None = None
    ignore_reads: Sequence[str] = ()
    # Whether values of public data may go to the orchestrator's log, which cannot be erased.
    preview: bool = False
    project_id: str = ""
    # What the user says that all workers have in common: "host", "disk" or nothing.
    workers_share: str = ""
    # A test's engine heeds neither the kill switch nor OpenLineage's settings.
    isolated: bool = False
    # The name of the branch that it works on. Only a `BranchEngine` has one.
    branch: str = ""
    # Where branches are kept, if not in the home.
    branch_ledger_url: str = ""
    branch_store_url: str = ""

    @cached_property
    def ledger(self) -> str:
        return self.ledger_url or f"sqlite:///{self.home / 'ledger.db'}"

    @property
    def outer_ledger(self) -> str:
        """Production's, on a branch too."""
        return self.ledger

    @property
    def outer_home(self) -> Path:
        """The project's home, which a branch's lies in."""
        return self.home

    @cached_property
    def embedded(self) -> bool:
        return is_embedded(self.ledger)

    @cached_property
    def store(self) -> Store:
        return Store(
            self.store_url or str(self.home / "store"),
            self.public_url,
            scratch=self.home / "scratch",
            s3_client=self.s3_client,
            allow_pickle=self.allow_pickle,
            codecs=self.codecs,
        )

    @cached_property
    def receivers(self) -> tuple[Sink | Follower, ...]:
        """In the order in which they are served."""
        sinks = [JsonLinesSink(self.home / "events.jsonl")] if self.sinks is None else self.sinks
        sinks = [self._checked(self.anchored(each)) for each in sinks]
        found = (
            PublicCopies(),
            Mirror(),
            Catalogues(self.publisher, self.contact),
            OldVersions(),
            Lineage(self.home, self.isolated),
            *sinks,
        )
        for each in found:
            if not isinstance(each, Sink | Follower):
                raise UsageError(
                    f"A {type(each).__name__} is not a sink: it needs a `name` and `send(entry)`."
                )
            if [other.name for other in found].count(each.name) > 1:
                raise UsageError(f"Two sinks are named {each.name}. Give one of them another name.")
        return found

    def _checked(self, sink: Sink | Follower) -> Sink | Follower:
        if not isinstance(sink, PromotingSink):
            return sink
        # The checks are built on this module.
        from kfm_dagster.engine.promotion_checks import Checks

        return sink.under(Checks(self).why_not)

    def surroundings(self, reaches: Sequence[Reach], ignore: Sequence[str], *, writes: bool) -> Surroundings:
        """Only one that `writes` leaves anything behind."""

        def head(name: str) -> str:
            slot = Slot(*json.loads(name))
            with self.session() as session:
                found = history.latest(session, [slot]).get(slot)
            return found.artifact.checksum if found and found.artifact else ABSENT

        project = reaches[0].project
        return Surroundings(
            reaches=reaches,
            files=Files(
                project.root, project.package_folder, self.home, writes=writes, outer_home=self.outer_home
            ),
            keyed=partial(self.store.keyed_digest, create=writes),
            ledger=self.ledger,
            head=head,
            codec=self.store.codecs.code,
            ignore=(*self.ignore_reads, *ignore),
        )

    def owner(self, key: str, location: str | None = None) -> Owner:
        """The project that has this engine under `key`, in the orchestrator's `location`."""
        return Owner(f"{self.project_id}#{key}", location or "")

    def anchored(self, declared: T) -> T:
        """A source or a sink, with its relative paths starting at `folder`."""
        within = getattr(declared, "within", None)
        return within(self.folder) if self.folder and within else declared

    @property
    def has_ledger(self) -> bool:
        return database_exists(self.ledger)

    def require_ledger(self) -> None:
        """A decision in a new ledger would have no effect on the real one, so none makes a ledger."""
        if not database_exists(self.ledger):
            raise LedgerError(
                f"There is no ledger at {safe_url(self.ledger)}, so nothing was done. Check the working "
                "directory, KFM_HOME and KFM_LEDGER_URL. If the project is new, make its ledger with: "
                "kfm status"
            )

    def require_production(self, what: str) -> None:
        """`what` cannot be done on a branch."""
        if self.branch:
            raise UsageError(
                f"{what} is for production, and this is the branch {self.branch}. Nothing was done. Leave "
                "out --branch and KFM_BRANCH. Branches follow production, and one is removed with: kfm "
                f"branch delete {self.branch}"
            )

    @contextmanager
    def without_new_ledger(self) -> Iterator["Engine"]:
        """This engine, or if it has no ledger yet, one with an empty ledger that is thrown away."""
        if database_exists(self.ledger):
            yield self
            return
        self._refuse_lost_ledger(lambda: not database_exists(self.ledger))
        with TemporaryDirectory(prefix="kfm-") as folder:
            yield replace(self, ledger_url=f"sqlite:///{folder}/ledger.db")

    @contextmanager
    def session(self, *, guarded: bool = True) -> Iterator[Session]:
        """Unless it is not `guarded`, its transactions are refused where the ledger is not the store's."""
        if not (self.ledger_url or os.path.lexists(self.home)):
            make_home(self.home)
        database = open_database(self.ledger)
        with database.session() as session:
            store = self._store_url
            if store not in database.matched_stores:
                self._refuse_lost_ledger(lambda: journal.is_empty(session))
                database.matched_stores.add(store)
            if guarded:
                session.guard = partial(self._guard, session)
            try:
                yield session
            finally:
                tracing.report_rewrites(session.committed)

    def check_pair(self, session: Session) -> None:
        """Raises WrongPair unless the ledger is the store's own, and up to date."""
        guard, session.guard = session.guard, lambda _: None
        try:
            pairing.check(session, self.store, bind=True)
        finally:
            session.guard = guard
        session.connection.info[self._pair_name] = time.monotonic()

    def require_pair(self) -> None:
        with self.session() as session:
            self.check_pair(session)

    def wrong_pair(self) -> WrongPair | None:
        """What `check_pair` would say. This writes nothing."""
        with self.session(guarded=False) as session:
            try:
                pairing.check(session, self.store, bind=False)
            except WrongPair as error:
                return error
        return None

    def _guard(self, session: Session, decision: bool) -> None:
        """A ledger that is put back ends its connections, so each one is checked, and again now and then."""
        checked = session.connection.info
        if decision or time.monotonic() - checked.get(self._pair_name, -math.inf) > _TRUSTED_SECONDS:
            try:
                self.check_pair(session)
            except (LedgerError, LockLost, UsageError, sa.exc.SQLAlchemyError):
                raise
            except Exception:
                # A freeze must work while the store is down, and nothing can be done to the store then.
                if pair.read(session) is None:
                    raise
                checked[self._pair_name] = time.monotonic()

    @cached_property
    def _store_url(self) -> str:
        return self.store.private.url("")

    @cached_property
    def _pair_name(self) -> str:
        return f"kfm {self._store_url} {self.public_url}"

    def _refuse_lost_ledger(self, is_empty: Callable[[], bool]) -> None:
        # The ledger is asked again last, since another process may just have written its first entry.
        if is_empty() and any(self.store.private.list(WAL_PREFIX)) and is_empty():
            raise LedgerError(
                f"The ledger at {safe_url(self.ledger)} is empty, but the store beside it has history. "
                "Point KFM_LEDGER_URL at the right ledger, or rebuild this one with: kfm restore"
            )

    def append(
        self,
        session: Session,
        slot: Slot,
        before: SlotState,
        event: Event,
        pipeline: str | None = None,
        *,
        group: str | None = None,
        announce: bool = True,
    ) -> SlotState:
        """Journal an event and queue what it owes. Call it in the transaction that read `before`.

        Without `announce`, only the store's mirror hears of it.
        """
        self._make_home()
        if isinstance(event, Settled):
            event = replace(
                event, began=before.running is not None and before.running.attempt == event.attempt
            )
        entry = Entry(
            slot=slot,
            position=before.position + 1,
            previous=before.hash,
            at=clock.now(),
            pipeline=pipeline or before.pipeline or "default",
            group=group,
            event=event,
        )
        sealed = Sealed.of(entry)
        messages = announcements(sealed, self.store)
        deliveries = [Delivery(each.name) for each in self._followers if each.wants(entry)]
        deliveries += [Delivery(name, message) for name in self._sink_names for message in messages]
        session.committed += rewrites_in(entry) if announce else []
        return journal.write(session, before, sealed, deliveries if announce else [Delivery(MIRROR)])

    def record(
        self,
        session: Session,
        dataset: str,
        declared: Declared,
        run: Run,
        *,
        before: Rules | None = None,
        pipeline: str | None = None,
    ) -> None:
        """Journal what holds for a dataset from now on. Call it in an exclusive transaction."""
        slot, event = declarations(dataset), replace(declared, run=run, before=before)
        self.append(session, slot, slots.for_update(session, slot), event, pipeline)

    @cached_property
    def _make_home(self) -> Callable[[], None]:
        return cache(partial(make_home, self.home))

    @cached_property
    def _followers(self) -> list[Follower]:
        return [each for each in self.receivers if isinstance(each, Follower)]

    @cached_property
    def _sink_names(self) -> list[str]:
        return [each.name for each in self.receivers if not isinstance(each, Follower)]

    def deliver(
        self,
        slots: Collection[Slot] | None = None,
        seconds: float | None = QUICKLY,
        on: Session | None = None,
    ) -> None:
        """Deliver what is due, for these slots or for all. A receiver's failure is recorded, not raised."""
        with nullcontext(on) if on else self.session() as session:
            self.dispatch(session, slots, seconds)

    def dispatch(
        self, session: Session, slots: Collection[Slot] | None, seconds: float | None = QUICKLY
    ) -> int:
        session.guard(False)
        return dispatch(session, self.store, self.receivers, slots=slots, seconds=seconds, retry=self.retry)

    def artifact(self, slot: Slot, sequence: int | None = None, as_of: datetime | None = None) -> Artifact:
        """The slot's head, or an earlier one."""
        if as_of is not None and as_of.tzinfo is None:
            raise UsageError("as_of needs a time zone, as in datetime(2024, 1, 1, tzinfo=UTC).")
        with self.session() as session:
            found = history.version(session, slot, sequence, as_of)
        if found is None or found.artifact is None:
            which = f"version {sequence}" if sequence is not None else "published version"
            when = f" as of {as_of.isoformat()}" if as_of else ""
            raise NotPublished(f"{slot} has no {which}{when}. See: {Slot(slot.dataset).command('status')}")
        return found.artifact

    def heads(self, dataset: str) -> list[Publication]:
        with self.session() as session:
            latest = history.latest_of_dataset(session, dataset)
        return [latest[slot] for slot in sorted(latest) if latest[slot].artifact]

    def load(self, artifact: Artifact, annotation: Any = Any) -> Any:
        return tracing.retrying(self.retry or Retry(), lambda: self.store.load(artifact, annotation))
