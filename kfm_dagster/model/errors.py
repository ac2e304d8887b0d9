"""Errors. Their messages never hold a credential or a value from a non-public dataset."""

from typing import NoReturn


class KfmError(Exception):
    """The root of every error that this package raises."""


class TransientError(KfmError):
    """Raise this from a body or a sink for an error that will go away, so that it is retried."""

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UsageError(KfmError):
    """A declaration, setting or argument is wrong."""


class MissingExtra(KfmError):
    """A feature needs a library that is not installed."""


class NotPublished(KfmError):
    """The slot has no such version."""


class NotCanonical(KfmError):
    """A value that belongs in a key has no canonical form."""


class NotStorable(KfmError):
    """A value would not come back from the store equal."""


class ArtifactDamaged(KfmError):
    """An artifact is missing, or its bytes do not match its checksum."""


class SourceError(KfmError):
    """A source file cannot be chosen or read."""


class NoSource(SourceError):
    """No file or envelope has arrived for the slot yet."""


class SourceGone(SourceError):
    """The chosen source file does not exist."""


class BadEnvelope(KfmError):
    """An event envelope or notification is refused."""


class MaskRefused(KfmError):
    """A mask cannot show that its result is safe."""


class LedgerError(KfmError):
    """The ledger cannot be used as it is."""


class WrongPair(LedgerError):
    """The ledger is not this store's, or is behind it. It may be read and restored, and nothing else."""

    def __init__(self, problem: str, repair: str = "") -> None:
        super().__init__(f"{problem} Nothing was changed. To go on: {repair}" if repair else problem)
        self.problem, self.repair = problem, repair


class Behind(WrongPair):
    """The store has heard of entries that the ledger lacks."""


class StoreBehind(WrongPair):
    """The store lacks a decision that the ledger has told it of. A repair tells it again."""


class LockBusy(TransientError):
    """A lock was not free within the time allowed."""


class SinkNotReady(TransientError):
    """A sink can take nothing until something there is mended. Its entries wait, and spend no attempts."""


class LockLost(TransientError):
    """Another holder has taken the slot since this one locked it."""


class Outage(KfmError):
    """The ledger or a half of the store has failed. That says nothing of the data, or of the user's code.

    `original` is the driver's error, which may quote a credential and is kept out of tracebacks. A service
    that is `down` takes no request at all. `in_doubt` is true if a commit got no answer, and `committed`
    if the step had its head by then.
    """

    def __init__(
        self,
        problem: str,
        repair: str = "",
        *,
        original: BaseException | None = None,
        down: bool = False,
        in_doubt: bool = False,
    ) -> None:
        super().__init__(problem)
        self.problem, self.repair, self.original = problem, repair, original
        self.down, self.in_doubt = down, in_doubt
        self.committed = False

    def __str__(self) -> str:
        if self.in_doubt:
            return self.saying("The last change may or may not have been committed: see kfm status.")
        return self.saying("Nothing was published after that.")

    def saying(self, consequence: str) -> str:
        return f"{self.problem} {consequence} {self.repair}"


class StoreOutage(Outage):
    """A request to the private or the public half of the store has failed."""


class LedgerOutage(Outage, LedgerError):
    """The ledger's database has failed."""


class LedgerUnreachable(LedgerOutage, TransientError):
    """No connection to the ledger's server could be made."""


class LedgerLost(LedgerOutage, LockLost):
    """The connection to the ledger has ended, and its locks with it."""


class Frozen(KfmError):
    """A freeze or a spent error budget forbids new publications."""


class Blocked(KfmError):
    """A body may not run, because of its input, a takedown or a doubt about an effect."""


class ReadsMoved(KfmError):
    """Something that the body reads kept changing while it ran."""


class Diverged(KfmError):
    """A result that had to match the recorded one does not."""


class InputsMoved(TransientError):
    """Something that the body depends on changed while it ran."""


class NoResult(KfmError):
    """A body whose result is optional gave none."""


class Refused(KfmError):
    """A decision or a publication is not allowed in the slot's present state."""


def raise_alone(error: Exception) -> NoReturn:
    """Raise without the error that is being handled. Dagster logs even those that `from None` hides."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def describe(error: BaseException) -> str:
    """What may be recorded of an error. Other people's messages can quote data or credentials."""
    return str(error) if is_quotable(error) else f"{type(error).__name__} was raised."


def is_quotable(error: BaseException) -> bool:
    ours = isinstance(error, KfmError) and type(error).__module__.startswith("kfm_dagster.")
    return ours and type(error) is not TransientError
