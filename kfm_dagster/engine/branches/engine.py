"""The engine of a branch: an ordinary one, whose ledger follows production's and which announces nothing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from kfm_dagster.engine.branches import consequences, identity, own, places
from kfm_dagster.engine.branches.inherit import Inheritance, Rewound
from kfm_dagster.engine.branches.places import Place, UnusableBranch
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import following, read_only
from kfm_dagster.ledger.database import open_database, safe_url
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.journal import Decided, Event
from kfm_dagster.model.records import Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.receivers import Follower, Sink
from kfm_dagster.store.layered import BranchStore

# Whoever took one of these on a branch might believe that it held in production.
_FOR_PRODUCTION = ("rollback", "purge", "unpurge", "takedown", "lift", "freeze", "unfreeze", "override")


class _Open(threading.local):
    def __init__(self) -> None:
        self.ledgers: list[str] = []


_open = _Open()


@dataclass(frozen=True, kw_only=True)
class BranchEngine(Engine):
    """Never open a session on `production`, which would lock and migrate it. Use `production_session`."""

    production: Engine

    @classmethod
    def of(cls, production: Engine, name: str, place: Place | None = None) -> "BranchEngine":
        """It does no I/O. The branch begins at its first session."""
        place = place or Place.as_set(production, places.checked(name))
        shared = {each.name: getattr(production, each.name) for each in fields(Engine)}
        return replace(
            cls(**shared, production=production),
            branch=name,
            home=places.folder(production, name),
            ledger_url=place.ledger_url,
            store_url=place.store_url,
            public_url=None,
            sinks=(),
            objectives=(),
        )

    @cached_property
    def store(self) -> BranchStore:
        return BranchStore(
            self.store_url or str(self.home / "store"),
            self.production.store_url or str(self.production.home / "store"),
            scratch=self.home / "scratch",
            s3_client=self.s3_client,
            allow_pickle=self.allow_pickle,
            codecs=self.codecs,
        )

    @cached_property
    def receivers(self) -> tuple[Sink | Follower, ...]:
        return ()

    @property
    def place(self) -> Place:
        return Place(self.ledger_url, self.store_url)

    @property
    def outer_ledger(self) -> str:
        return self.production.ledger

    @property
    def outer_home(self) -> Path:
        return self.production.home

    @property
    def has_ledger(self) -> bool:
        return True

    def require_ledger(self) -> None:
        self._check_settings()

    @contextmanager
    def without_new_ledger(self) -> Iterator[Engine]:
        if self.home.exists() or self.place != Place():
            yield self
            return
        with TemporaryDirectory(prefix="kfm-") as folder:
            yield replace(self, home=Path(folder))

    @contextmanager
    def production_session(self) -> Iterator[Session]:
        """Production's ledger as it is at one moment, for reading."""
        self._check_settings()
        with read_only.snapshot(self.production.ledger) as session:
            yield session

    @contextmanager
    def session(self, *, guarded: bool = True) -> Iterator[Session]:
        """The branch catches up with production first. Inside another session, it sees what that one sees."""
        self._check_settings()
        outermost, database = self.ledger not in _open.ledgers, open_database(self.ledger)
        _open.ledgers.append(self.ledger)
        try:
            with database.session() as session:
                if outermost:
                    mark = f"{self.branch} {self._store_url}"
                    if mark not in database.matched_stores or following.record(session) is None:
                        identity.begin(self, self.production, session)
                        database.matched_stores.add(mark)
                    identity.UNTORN.call(partial(self._catch_up, session))
                yield session
        finally:
            _open.ledgers.remove(self.ledger)

    def check_pair(self, session: Session) -> None:
        """Every session has checked that."""

    def wrong_pair(self) -> None:
        return None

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
        if isinstance(event, Decided) and event.action in _FOR_PRODUCTION:
            self.require_production(f"A decision to {event.action}")
        return super().append(session, slot, before, event, pipeline, group=own.OWN)

    def dispatch(self, *_: object, **__: object) -> int:
        return 0

    @cached_property
    def _check_settings(self) -> Callable[[], None]:
        def check() -> None:
            identity.check_production(self.production, self.branch)
            identity.check_place(self, self.production)

        return cache(check)

    def _catch_up(self, session: Session) -> None:
        record, url = following.record(session), self.production.ledger
        assert record
        with self.production_session() as production:
            identity.check_same_production(record, production, url)
            if following.progress(production) == record.seen and not record.unswept:
                return
        # In this order, whoever comes later sees a later production.
        with session.transaction(exclusive=True), self.production_session() as production:
            record, seen = following.record(session), following.progress(production)
            assert record
            unswept, erased = record.unswept, False
            if seen != record.seen:
                inheritance = Inheritance(self, session, production)
                try:
                    news = inheritance.run()
                except Rewound:
                    raise UnusableBranch(
                        f"The branch {self.branch} has followed history that the ledger at {safe_url(url)} "
                        "lacks, as after that was put back from a backup. Restore production from its WAL, "
                        f"or begin the branch again after: kfm branch delete {self.branch}"
                    ) from None
                consequences.apply(self, session, inheritance, news)
                erased = consequences.erases(news)
            if erased or unswept:
                unswept = consequences.under_way(session, own.slots(session) if erased else unswept)
                if erased or not unswept:
                    consequences.sweep(self, session, temporaries=not unswept)
            following.update(session, replace(record, seen=seen, unswept=unswept))
            failpoints.reached("branch.before_commit")
