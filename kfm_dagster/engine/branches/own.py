"""What a branch has done itself, apart from what it has inherited from production."""

from itertools import takewhile

from kfm_dagster.ledger import following, history, journal
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Settled
from kfm_dagster.model.records import Operation, Publication, Slot

# The `group` of the journal entries that a branch makes itself.
OWN = "branch"


def slots(session: Session) -> list[Slot]:
    """The datasets' slots in which it has journalled anything."""
    return [each for each in following.touched(session, following.cursors(session)) if each.dataset]


def endings(session: Session, slot: Slot) -> list[Settled]:
    entries = (each.entry for each in journal.entries(session, slot, kind="settled"))
    return [each.event for each in entries if each.group == OWN and isinstance(each.event, Settled)]


def lead(session: Session, slot: Slot) -> list[Publication]:
    """The versions that it has published since the slot last had production's head, latest first."""
    ours = {each.publication.sequence for each in endings(session, slot) if each.publication}
    return list(takewhile(lambda each: each.sequence in ours, reversed(history.of_slot(session, slot))))


def results_of(session: Session, slot: Slot) -> list[Operation]:
    """What the slot's body gave on the branch, whether that was published, held or rejected."""
    ran = (each for each in endings(session, slot) if each.began)
    made = (each.waiting.operation if each.waiting else each.operation for each in ran)
    return list({each.key: each for each in made if each}.values())


def results(session: Session) -> list[Operation]:
    return [each for slot in slots(session) for each in results_of(session, slot)]
