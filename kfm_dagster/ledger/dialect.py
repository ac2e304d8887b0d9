"""What differs between the databases."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import sqlalchemy as sa

Release = Callable[[], None]


class Dialect(Protocol):
    """Connections run in autocommit, and do not wait for the disk: that is for `transaction` alone."""

    engine: sa.Engine

    def transaction(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Open a durable write transaction, which the caller ends with COMMIT or ROLLBACK."""

    def try_lock(self, connection: sa.Connection, name: str) -> Release | None:
        """Take a lock that the holder's death frees, or return None at once if it is taken."""

    def replaced(self) -> bool:
        """Whether the database that the connections point at is no longer the one at this URL."""
