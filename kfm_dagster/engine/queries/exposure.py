"""What an operator must know about the store and its public copies, beyond each dataset's own state."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from kfm_dagster.engine import places
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import datasets, slots
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import Outage, describe
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Slot


@dataclass(frozen=True, slots=True)
class Notice:
    kind: Literal["undeclared", "place", "takedown", "pair", "store"]
    datasets: list[str]
    message: str
    next: str


def notices(engine: Engine, declared: Collection[str], only: str | None = None) -> list[Notice]:
    """With `only`, those about that dataset. No other dataset's slots are read then."""
    found = []
    # Views must work while the store is down.
    try:
        if wrong := engine.wrong_pair():
            found.append(Notice("pair", list(declared), wrong.problem, wrong.repair))
    except Exception as error:
        cause = error.problem if isinstance(error, Outage) else f"The store failed: {describe(error)}"
        message = f"{cause} Until it answers, every stored result is taken to be there."
        found.append(Notice("store", list(declared), message, "kfm doctor"))
    with engine.session() as session:
        records = slots.declared(session)
        for name in (
            each for each in ([only] if only else datasets.with_public_heads(session)) if each not in declared
        ):
            if any(each.head and each.exposes(each.head) for each in slots.states(session, name).values()):
                owners = records[name].owners if name in records else ()
                whose = (
                    f"It was last run by {owners[-1].entry.rpartition('#')[0]}."
                    if owners
                    else "Its project is unknown."
                )
                message = f"{name} is public, and these definitions do not declare it. {whose}"
                found.append(
                    Notice("undeclared", [name], message, f"{Slot(name).command('takedown')} --reason REASON")
                )
        for each in slots.controls(session).standing:
            if each.action == "takedown" and each.target:
                earlier = "earlier" in each.grounds
                what = f"The earlier versions of {each.target} were" if earlier else f"{each.target} was"
                done = "erased" if "erase" in each.grounds else "taken down"
                message = f"{what} {done} by {each.who}: {verbatim(each.reason)}"
                lift = f"{each.target.command('takedown')}{' --earlier' * earlier} --lift --reason REASON"
                renamed = [name for name, one in records.items() if each.target.dataset in one.formerly]
                message += (
                    f" (This holds for {listed(renamed)} too, which took its place.)" if renamed else ""
                )
                found.append(Notice("takedown", [each.target.dataset, *renamed], message, lift))
    left = places.left(engine).items()
    found += [Notice("place", had, places.describe(each, had), places.advice(each)) for each, had in left]
    return [each for each in found if only in (None, *each.datasets)]
