"""Dead letters: queue messages that could not be used, kept for someone to look at."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from kfm_dagster.ledger.schema import dead_letters
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.keys import sha256

MOST_KEPT = 16_384

_ADD = sa.text(
    "INSERT INTO kfm_set_aside (id, at, reason, body) VALUES (:id, :at, :reason, :body) "
    "ON CONFLICT (id) DO UPDATE SET at = excluded.at, reason = excluded.reason"
)
# In text that could not be parsed, there is no telling where a credential ends. So all that follows goes.
_BEFORE_A_CREDENTIAL = re.compile(
    r"passw(or)?d|pwd|secret|token|signature|credential|authorization|bearer|cookie|x-amz-|x-goog-"
    r"|(api|app|access|auth|private|account|subscription|license|consumer|user|client|service)[ _-]?key"
    r"|(\?|&|u0026)(sig|key|auth|app_?id|jwt|pass)=|:\\{0,8}/\\{0,8}/(?=[^/\s\"]{0,2048}@)",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class DeadLetter:
    id: str
    at: datetime
    reason: str
    body: str


def add(session: Session, body: str, reason: str) -> None:
    """A message that comes again is kept once."""
    found = _BEFORE_A_CREDENTIAL.search(body, 0, 2 * MOST_KEPT)
    kept = body[: min(found.end() if found else MOST_KEPT, MOST_KEPT)]
    row = {"reason": _storable(reason), "body": _storable(kept) + ("" if kept == body else " [cut]")}
    session.execute(_ADD, {"id": sha256(body)[-24:], "at": clock.now().timestamp(), **row})


def messages(session: Session) -> list[DeadLetter]:
    rows = session.execute(sa.select(dead_letters).order_by(dead_letters.c.at, dead_letters.c.id))
    return [DeadLetter(row.id, datetime.fromtimestamp(row.at, UTC), row.reason, row.body) for row in rows]


def _storable(text: str) -> str:
    return text.replace("\0", "?").encode(errors="replace").decode()
