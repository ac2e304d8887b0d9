"""Whether each head can be traced, operation by operation, back to its sources."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from kfm_dagster.engine.maintenance.faults import Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading, build_anew
from kfm_dagster.ledger import maintenance, stored
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Artifact, Input, Operation, Slot

_HEADS_AT_ONCE = 1000
# What an input says of the operation that made it.
_Link = tuple[str, Slot, Artifact]


class Links:
    """It is shown each sound slot, and follows many heads' inputs together, one remove at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._heads: dict[Slot, Operation] = {}
        # Each link that has been followed, with a broken input at or behind it if there is one.
        self._followed: dict[_Link, Input | None] = {}
        self._faults: list[Fault] = []

    def see(self, reading: Reading) -> None:
        if (head := reading.state.head) and head.key:
            self._heads[reading.slot] = reading.operations[head.key]
        if len(self._heads) >= _HEADS_AT_ONCE:
            self._check_heads()

    def faults(self) -> list[Fault]:
        self._check_heads()
        return self._faults

    def _check_heads(self) -> None:
        heads, self._heads = self._heads, {}
        self._follow({link: read for each in heads.values() for link, read in _links(each)})
        for slot, head in heads.items() if any(self._followed.values()) else ():
            if broken := next(filter(None, (self._followed[link] for link, _ in _links(head))), None):
                problem = (
                    f"It comes from {broken.version} of {broken.slot}, of which the ledger has no operation."
                )
                repair = f"Bring what it reads up to date. Then: {build_anew(slot)}"
                self._faults.append(Fault("lineage", slot, problem, repair))

    def _follow(self, waiting: dict[_Link, Input]) -> None:
        readers: dict[_Link, list[_Link]] = defaultdict(list)
        while new := {link: read for link, read in waiting.items() if link not in self._followed}:
            made, waiting = dict(self._operations({key for key, _, _ in new})), {}
            for link, read in new.items():
                operation, self._followed[link] = made.get(link[0]), read
                if (
                    operation
                    and operation.recipe.slot == read.slot
                    and operation.artifact.same_content(link[2])
                ):
                    self._followed[link] = None
                    for behind, its_input in _links(operation):
                        waiting[behind] = its_input
                        readers[behind].append(link)
        broken = [link for link in readers if self._followed[link]]
        for link in broken:
            for reader in readers.get(link, ()):
                if not self._followed[reader]:
                    self._followed[reader] = self._followed[link]
                    broken.append(reader)

    def _operations(self, keys: set[str]) -> Iterator[tuple[str, Operation]]:
        for key, row in maintenance.operation_rows(self._session, keys).items():
            with suppress(ValueError):
                yield key, stored.read(self._session, Operation, row.record)


def _links(operation: Operation) -> Iterator[tuple[_Link, Input]]:
    for read in operation.recipe.all_inputs:
        if read.key and read.artifact:
            yield (read.key, read.slot, read.artifact), read
