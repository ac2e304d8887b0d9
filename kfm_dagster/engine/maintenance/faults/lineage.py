"""Whether each head can be traced, operation by operation, back to its sources."""

from kfm_dagster.engine.maintenance.faults import Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading, build_anew
from kfm_dagster.ledger import history
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Input, Operation


class Links:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sound: set[tuple[str | None, str | None]] = set()

    def check(self, reading: Reading) -> list[Fault]:
        head = reading.state.head
        broken = self._first_broken(reading.operations[head.key]) if head and head.key else None
        if broken is None:
            return []
        problem = f"It comes from {broken.version} of {broken.slot}, of which the ledger has no operation."
        repair = f"Bring what it reads up to date. Then: {build_anew(reading.slot)}"
        return [Fault("lineage", reading.slot, problem, repair)]

    def _first_broken(self, head: Operation) -> Input | None:
        waiting, seen = list(head.recipe.all_inputs), set()
        while waiting:
            read = waiting.pop()
            link = (read.key, read.version)
            if read.artifact is None or read.key is None or link in seen or link in self._sound:
                continue
            seen.add(link)
            try:
                made = history.operation(self._session, read.key)
            except ValueError:
                return read
            if made is None or made.recipe.slot != read.slot or not made.artifact.same_content(read.artifact):
                return read
            waiting += made.recipe.all_inputs
        self._sound |= seen
        return None
