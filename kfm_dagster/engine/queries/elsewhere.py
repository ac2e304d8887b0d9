"""What a dataset passes on to an asset that is stored elsewhere, which may have read any of its versions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.labels import Protection, combined, union
from kfm_dagster.model.rules import versions_by_bytes


@dataclass(frozen=True, slots=True)
class PassedOn:
    """`lifted` gives, for each lifted takedown, until when a version that stays down was a head.

    `erased` is the time of the last erasure that is in force. Times are seconds since the epoch.
    """

    always: Protection
    lifted: Mapping[str, float] = field(default_factory=dict)
    erased: float = -inf

    def to_one_built(self, at: float) -> Protection:
        stale = (each for each, until in self.lifted.items() if at <= until)
        return combined([self.always, Protection(takedowns=union([stale]))])


def passed_on(engine: Engine, dataset: str) -> PassedOn:
    with engine.session() as session:
        ever = history.protection_ever(session, dataset)
        if not ever.takedowns:
            return PassedOn(ever)
        in_force = slots.controls(session).decisions("takedown", *ever.takedowns)
        ids = union([[each.subject or "" for each in in_force]])
        return PassedOn(
            replace(ever, takedowns=ids),
            {each: until for until, each in sorted(_last_as_head(session, dataset)) if each not in ids},
            max((each.at.timestamp() for each in in_force if "erase" in each.grounds), default=-inf),
        )


def _last_as_head(session: Session, dataset: str) -> Iterator[tuple[float, str]]:
    """When each version was replaced, with each takedown that it is under."""
    for slot, state in slots.states(session, dataset).items():
        published = history.of_slot(session, slot)
        replaced = {each.sequence - 1: each.at.timestamp() for each in published}
        for version in versions_by_bytes(published).values():
            ids = combined([version.protection, state.marked(version.sequence)]).takedowns
            yield from ((replaced.get(version.sequence, inf), each) for each in ids)
