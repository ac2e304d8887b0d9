"""Checking the ledger and the store against each other. It is safe beside running writers."""

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.faults import Fault
from kfm_dagster.engine.maintenance.faults.artifacts import Artifacts, erase_purged
from kfm_dagster.engine.maintenance.faults.ledger import readings
from kfm_dagster.engine.maintenance.faults.lineage import Links
from kfm_dagster.engine.maintenance.faults.mirrors import Mirrors
from kfm_dagster.engine.maintenance.faults.public import Copies
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.model.journal import CONTROLS

__all__ = ["Fault", "repair", "verify"]


def verify(engine: Engine, *, dataset: str | None = None, deep: bool = False) -> list[Fault]:
    """All that is wrong. With `deep`, every version's bytes are read, and every copy's."""
    store, faults = engine.store, []
    with engine.session() as session:
        wal = Wal(store)
        lineage, artifacts = Links(session), Artifacts(session, store, deep=deep)
        mirrors, copies = Mirrors(session, store, wal, deep=deep), Copies(session, store, deep=deep)
        for reading in readings(session, wal, dataset):
            faults += reading.faults
            # A slot whose own records are wrong is no measure for anything else.
            if reading.faults:
                continue
            mirrors.see(reading)
            if reading.slot != CONTROLS:
                faults += [*lineage.check(reading), *artifacts.check(reading), *copies.check(reading.slot)]
        faults += mirrors.faults()
        if dataset is None:
            faults += copies.stray_faults()
    return faults


def repair(engine: Engine, *, dataset: str | None = None, deep: bool = False) -> None:
    """Write the mirrors and public copies again from the slots that are sound, and finish purges."""
    store, sound = engine.store, True
    with engine.session() as session:
        wal = Wal(store)
        mirrors, copies = Mirrors(session, store, wal, deep=deep), Copies(session, store, deep=deep)
        for reading in readings(session, wal, dataset):
            if reading.faults:
                sound = False
                continue
            mirrors.see(reading)
            if reading.slot == CONTROLS:
                erase_purged(session, store)
            else:
                copies.repair(reading.slot)
        mirrors.repair()
        # To a ledger that has lost slots, their copies would look like strays.
        if sound and dataset is None:
            copies.remove_strays()
