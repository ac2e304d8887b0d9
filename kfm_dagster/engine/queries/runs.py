"""Finding the run that a person means."""

from collections.abc import Iterable

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import searches
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.names import is_text, listed

_SHORTEST = 4


def run_named(engine: Engine, given: str, others: Iterable[str]) -> str:
    """The whole id of the one run whose id starts so. `others` are the runs that the orchestrator knows."""
    start, known = given.strip(), set(others)
    if start and is_text(start):
        with engine.session() as session:
            known |= searches.run_ids(session, start)
    if start in known:
        return start
    if len(start) < _SHORTEST:
        raise UsageError(f"Give at least {_SHORTEST} characters of the run's id. Nothing was done.")
    found = sorted(each for each in known if each.lower().startswith(start.lower()))
    if not found:
        raise UsageError(
            f"There is no run {start!r} on record. Nothing was done. A dataset's history has the run of "
            "each version."
        )
    if len(found) > 1:
        raise UsageError(f"{start!r} is the start of several runs: {listed(found, 5)}. Give more of the id.")
    return found[0]
