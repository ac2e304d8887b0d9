"""Find, list and delete the branches of a production, and bring its erasures to them."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kfm_dagster.engine import pairing
from kfm_dagster.engine.branches import identity, own, places
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.engine.branches.places import Place, UnusableBranch, damaged
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import following
from kfm_dagster.ledger.database import open_database, safe_url
from kfm_dagster.model.errors import KfmError, describe
from kfm_dagster.model.names import listed
from kfm_dagster.store.local import LocalBlobs
from kfm_dagster.store.s3 import S3Blobs


@dataclass(frozen=True, slots=True, kw_only=True)
class Listed:
    """`datasets` have `results` whose bodies ran on the branch. `problem` says why it cannot be used."""

    name: str
    place: str
    datasets: tuple[str, ...] = ()
    results: int = 0
    bytes: int = 0
    problem: str | None = None


def production_of(engine: Engine) -> Engine:
    return engine.production if isinstance(engine, BranchEngine) else engine


def existing(engine: Engine, name: str) -> BranchEngine:
    """A branch that has been used, caught up with production. `engine` is production's, or any branch's."""
    branch = _located(production_of(engine), name)
    found, record = identity.in_store(branch), identity.in_ledger(branch)
    if record is None and found and found.name == name:
        raise damaged(name, f"its ledger is not at {safe_url(branch.ledger)}")
    if record is None or record.name != name:
        raise _unknown(branch)
    with branch.session():
        return branch


def names(engine: Engine) -> list[str]:
    """Those that were used from this home, and those in the places that the settings name."""
    production = production_of(engine)
    found = set(places.names(production))
    if production.branch_ledger_url and places.PLACEHOLDER not in production.branch_ledger_url:
        with suppress(KfmError):
            record = identity.in_ledger(BranchEngine.of(production, "any"))
            found |= {record.name} if record else set()
    return sorted(found | set(places.in_shared_store(production)))


def every(engine: Engine) -> list[Listed]:
    return [_listed(production_of(engine), name) for name in names(engine)]


def catch_up_all(production: Engine) -> list[str]:
    """Apply production's decisions to its branches now. Gives a phrase for each that could not be reached."""
    missed = []
    try:
        found = names(production)
    except Exception as error:
        found, missed = (
            places.names(production),
            [f"the branches that are kept elsewhere ({describe(error)})"],
        )
    for name in found:
        try:
            with existing(production, name).session() as session:
                record = following.record(session)
            if record and record.unswept:
                busy = listed(record.unswept)
                missed.append(f"what {busy} may yet store on the branch {name}, until that is next used")
        # Whatever is wrong with one branch, the others must be reached.
        except Exception as error:
            missed.append(f"the branch {name} ({describe(error)})")
    return missed


def delete(engine: Engine, name: str) -> None:
    """It removes only what is known to be this branch's, and it is safe to repeat."""
    production = production_of(engine)
    branch = _located(production, name)
    ledger = store = None
    with suppress(UnusableBranch):
        ledger = identity.in_ledger(branch) if branch.ledger_url else None
    with suppress(UnusableBranch):
        store = identity.in_store(branch) if branch.store_url else None
    has_ledger, has_store = (each is not None and each.name == name for each in (ledger, store))
    if not (has_ledger or has_store or branch.home.is_dir()):
        raise _unknown(branch)
    # Its note in the home was made only once the place had been found to be its own.
    with suppress(UnusableBranch):
        if places.noted(production, name) == branch.place.shown:
            has_store |= store is None and bool(branch.store_url) and not pairing.of_store(branch.store)
    if has_store:
        _empty(branch)
    if has_ledger:
        _drop(branch)
    if branch.home.is_dir():
        shutil.rmtree(branch.home)


def _located(production: Engine, name: str) -> BranchEngine:
    """The settings have the password, if they name the place where the branch began."""
    place, noted = Place.as_set(production, places.checked(name)), None
    with suppress(UnusableBranch):
        noted = places.noted(production, name)
    return BranchEngine.of(production, name, place if noted in (None, place.shown) else noted)


def _listed(production: Engine, name: str) -> Listed:
    place = str(_located(production, name).place)
    try:
        with (branch := existing(production, name)).session() as session:
            made = own.results(session)
        return Listed(
            name=name,
            place=place,
            datasets=tuple(sorted({each.recipe.slot.dataset for each in made})),
            results=len(made),
            bytes=sum(blob.size for _, blob in branch.store.artifacts()),
        )
    except KfmError as error:
        return Listed(name=name, place=place, problem=str(error))


def _unknown(branch: BranchEngine) -> UnusableBranch:
    others = [each for each in names(branch) if each != branch.branch]
    return UnusableBranch(
        f"There is no branch {branch.branch} in {branch.place}. There is: {listed(others) or 'none at all'}. "
        "If it is kept elsewhere, set KFM_BRANCH_LEDGER_URL and KFM_BRANCH_STORE_URL."
    )


def _empty(branch: BranchEngine) -> None:
    """The file that names the branch goes last."""
    private = branch.store.private
    for temporary in list(private.temporaries()):
        private.discard(temporary)
    keys = [each.key for each in private.list("") if each.key != places.RECORD_KEY]
    for key in (*keys, places.RECORD_KEY):
        private.delete(key)
        if isinstance(private, S3Blobs):
            private.erase_old_versions(key)
    if isinstance(private, LocalBlobs) and private.root.exists():
        shutil.rmtree(private.root)


def _drop(branch: BranchEngine) -> None:
    if not branch.embedded:
        with open_database(branch.ledger).session() as session:
            following.drop(session)
        return
    path = branch.ledger.removeprefix("sqlite:///")
    for suffix in ("", "-wal", "-shm"):
        Path(path + suffix).unlink(missing_ok=True)
    shutil.rmtree(f"{path}.locks", ignore_errors=True)
