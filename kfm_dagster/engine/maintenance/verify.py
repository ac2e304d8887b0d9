"""Checking the ledger and the store against each other. It is safe beside running writers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from kfm_dagster.engine import places
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.faults import Fault
from kfm_dagster.engine.maintenance.faults.artifacts import Artifacts, erase_purged
from kfm_dagster.engine.maintenance.faults.catalogues import Listed
from kfm_dagster.engine.maintenance.faults.exports import invalid_records
from kfm_dagster.engine.maintenance.faults.ledger import readings
from kfm_dagster.engine.maintenance.faults.lineage import Links
from kfm_dagster.engine.maintenance.faults.mirrors import Mirrors
from kfm_dagster.engine.maintenance.faults.protection import Signatures, exposed, undeclared
from kfm_dagster.engine.maintenance.faults.public import Copies
from kfm_dagster.engine.maintenance.resend import show_heads_again
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import pair, slots
from kfm_dagster.model.errors import Behind, StoreBehind
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.pairing import Mirrored
from kfm_dagster.model.rules import Owner

__all__ = ["Fault", "repair", "verify"]


def verify(
    engine: Engine,
    *,
    dataset: str | None = None,
    deep: bool = False,
    definitions: Sequence[Definition] = (),
    owners: Collection[Owner] = (),
) -> list[Fault]:
    """All that is wrong. With `deep`, every version's bytes are read, and every copy's.

    `definitions` are all those of the projects that are their `owners`.
    """
    engine.require_production("Verifying")
    store, faults = engine.store, []
    if (wrong := engine.wrong_pair()) and not isinstance(wrong, Behind | StoreBehind):
        # To this ledger, all that is in the store would look wrong.
        return [Fault("pair", None, wrong.problem, wrong.repair)]
    with engine.session(guarded=False) as session:
        wal = Wal(store)
        lineage, artifacts = Links(session), Artifacts(session, store, deep=deep)
        mirrors, copies = Mirrors(session, store, wal), Copies(session, store, deep=deep)
        signatures, catalogues, sound = Signatures(session), Listed(session, store), True
        for reading in readings(session, wal, dataset):
            faults += reading.faults
            catalogues.see(reading)
            # A slot whose own records are wrong is no measure for anything else.
            if reading.faults:
                sound = False
                continue
            mirrors.see(reading)
            faults += [*signatures.check(reading), *invalid_records(reading)]
            if reading.slot.dataset:
                lineage.see(reading)
                faults += [*artifacts.check(reading), *copies.check(reading)]
        faults += [*lineage.faults(), *mirrors.faults(), *catalogues.faults(whole=dataset is None)]
        if dataset is None:
            faults += copies.stray_faults()
        if sound:
            found = [
                *exposed(engine, session, definitions),
                *(fault for each in owners for fault in undeclared(session, definitions, each)),
            ]
            faults += [each for each in found if each.slot and dataset in (None, each.slot.dataset)]
            faults += _former_places(engine, dataset)
    if wrong and sound:
        faults.append(
            Fault("chain" if isinstance(wrong, Behind) else "mirror", None, wrong.problem, wrong.repair)
        )
    return faults


def _former_places(engine: Engine, dataset: str | None) -> Iterator[Fault]:
    for place, datasets in places.left(engine).items():
        if dataset in (None, *datasets):
            yield Fault("public", None, places.describe(place, datasets), places.advice(place))


def repair(engine: Engine, *, dataset: str | None = None, deep: bool = False, foreign: bool = True) -> None:
    """Write mirrors, public copies, catalogues and exports again from sound slots, and finish purges.

    With `foreign`, files of others go from `public/data/` too.
    """
    engine.require_production("A repair")
    store, sound = engine.store, True
    with engine.session(guarded=False) as session:
        with suppress(StoreBehind):
            engine.check_pair(session)
        wal = Wal(store)
        mirrors, copies = Mirrors(session, store, wal), Copies(session, store, deep=deep)
        for reading in readings(session, wal, dataset):
            if reading.faults:
                sound = False
                continue
            mirrors.see(reading)
            if reading.slot == CONTROLS:
                erase_purged(session, store)
            elif reading.slot.dataset:
                copies.repair(reading.slot, foreign=foreign)
        mirrors.repair()
        # To a ledger that has lost slots, their copies would look like strays.
        if sound and dataset is None:
            copies.remove_strays(foreign=foreign)
        if sound:
            states = slots.states(session, dataset)
            # Where a head's bytes are lost, its export may be the last copy.
            lost = {
                slot.dataset
                for slot, each in states.items()
                if each.artifact and not store.intact(each.artifact)
            }
            show_heads_again(engine, session, {slot.dataset for slot in states} - lost)
        if sound and dataset is None:
            pair.note_mirrored(session, Mirrored())
