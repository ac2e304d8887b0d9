"""A branch fills no table of `copy_to` or `on_publish`, so whoever reads one there gets production's rows."""

from kfm_dagster.engine.branches import blocks
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import following, history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Recipe


def why_blocked(branch: str, session: Session, definition: Definition, *recipes: Recipe | None) -> str | None:
    """Its result would have the key of the branch's data and the rows of production's, and could be staged.

    `recipes` show what the body has been seen to read, and what it waits for.
    """
    known = [each for each in recipes if each]
    awaited = {one.slot.dataset for each in known for one in each.inputs if one.unfinished}
    reads_outside = blocks.reads_outside(definition, known)
    if not (reads_outside or awaited):
        return None
    fillers = (each for each in definition.find_fillers() if reads_outside or each in awaited)
    if not (behind := [each for each in fillers if _differs(session, each)]):
        return None
    return (
        f"It may read the table that copy_to or on_publish fills from {listed(behind, 3)}. The branch "
        f"{branch} has other data and fills no table, so it would get production's rows. To try it here, "
        "take the data as an input, and read no database or server."
    )


def _differs(session: Session, dataset: str) -> bool:
    """Whether any of its slots has other bytes on the branch than in production."""
    states = slots.states(session, dataset)
    cursors = following.cursors_of(session, states)
    for slot, state in states.items():
        key = cursors[slot].key if slot in cursors else None
        if state.artifact and state.latest and state.latest.key != key:
            theirs = history.operation(session, key)
            if not state.artifact.same_content(theirs.artifact if theirs else None):
                return True
    return False
