"""One connection to the ledger for all of a step's slots, and for their delivery."""

from contextlib import ExitStack

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger.session import Session


class Lease(ExitStack):
    """It connects at the first need, and again if the connection was lost or the database replaced."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._session: Session | None = None

    def session(self) -> Session:
        if self._session is None or not self._session.usable:
            self._session = None
            self.close()
            self._session = self.enter_context(self._engine.session())
        return self._session
