"""Random histories of a branch beside a production that runs, rolls back, erases and collects garbage."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

from kfm_dagster.engine.maintenance import gc
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.ledger import history
from kfm_dagster.model.errors import ArtifactDamaged, NotPublished, Refused
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Slot
from tests.branches.world import CHAIN, World, governed


class History:
    """The branch changes `clean` and `top`. Every value begins with the revision that it came from."""

    def __init__(self, folder, seed):
        self.world, self.chance = World(folder), random.Random(seed)
        self.production, self.branch = self.world.production, self.world.branch
        self.erased, self.restricted, self.down = set(), False, False
        self.publish()

    def publish(self):
        self.world.deliver()
        self.production.run(*CHAIN[: self.chance.choice([1, 3, 3])])

    def deploy(self):
        self.production.code[self.chance.choice(CHAIN[1:])] = self.chance.choice("123")
        self.production.run()

    def roll_back(self):
        taken = self.production.value("raw")
        with suppress(Refused, NotPublished):
            self.production.roll_back("raw", downstream=self.chance.random() < 0.5)
            for name in CHAIN:
                value = self.readable(self.branch, name) or ""
                assert not value.startswith(taken) or value == self.production.value(name)

    def purge(self):
        if artifact := self.chance.choice(self.versions(self.production, "raw")).artifact:
            with suppress(ArtifactDamaged):
                revision = self.production.engine.load(artifact).split()[0]
                assert self.production.purge("raw", artifact.checksum).out_of_reach == ()
                self.erased.add(revision)
                # Before the branch has been used again.
                assert not any(each.startswith(revision) for each in self.branch.stored())

    def collect(self):
        gc.collect(self.production.engine, older_than=timedelta(0), keep_versions=1, remove=True)

    def protect(self):
        if self.chance.random() < 0.5:
            self.production.take_down("raw")
            self.down = True
        else:
            self.production.declared["raw"] = {"governance": governed("restricted")}
            self.production.run("raw")
            self.restricted = True

    def try_a_change(self):
        branch, files = self.branch, self.world.files()
        branch.code[self.chance.choice(CHAIN[1:])] = self.chance.choice("123")
        attempts = [branch.step(name) for name in CHAIN[1:]]
        assert self.world.files() == files
        if (raw := self.production.value("raw")) is None:
            assert attempts[0].outcome == "blocked"
            return
        assert all(each.outcome.ok for each in attempts), [each.reason for each in attempts]
        if all(each.outcome != "revoked" for each in attempts):
            assert branch.value("top") == f"{raw} clean{branch.code['clean']} top{branch.code['top']}"
        else:
            # Only what production has rolled back is barred.
            name = next(each.slot.dataset for each in attempts if each.outcome == "revoked")
            assert set(self.production.state(name).revoked) - set(
                self.production.state(name).revoked_with_input
            )
        assert (branch.run(*CHAIN[1:]), branch.bodies)[1] == {}

    def check(self):
        branch = self.branch
        assert branch.value("raw") == self.production.value("raw")
        for name in CHAIN:
            state = branch.state(name)
            for version in (each for each in self.versions(branch, name) if each.artifact):
                with suppress(ArtifactDamaged):
                    assert branch.engine.load(version.artifact).split()[0] not in self.erased
            if head := state.head:
                assert not self.restricted or head.protection.label is Label.RESTRICTED
                assert not self.down or head.protection.takedowns

    def readable(self, side, name):
        with suppress(ArtifactDamaged):
            return side.value(name)

    def versions(self, side, name):
        with side.engine.session() as session:
            return history.of_slot(session, Slot(name))


MOVES = {
    "publish": 4,
    "deploy": 2,
    "roll_back": 2,
    "purge": 2,
    "collect": 1,
    "protect": 0.5,
    "try_a_change": 7,
}


@pytest.mark.parametrize("seed", range(5))
def test_the_branch_equals_a_clean_computation_and_keeps_nothing_that_was_taken_back(tmp_path, seed):
    made = History(tmp_path, seed)
    for move in made.chance.choices(list(MOVES), list(MOVES.values()), k=30):
        getattr(made, move)()
        # A branch must also take in several of production's moves at once.
        if made.chance.random() < 0.4:
            made.check()
    made.check()
    assert verify(made.production.engine, deep=True) == []
