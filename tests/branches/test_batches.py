"""An incremental asset on a branch gets each batch once, from the latest push, whatever production does."""

from dataclasses import replace
from pathlib import Path

import pytest

from kfm_dagster.engine import backlog
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.records import Slot
from tests.branches.test_moving_on import BOOK, FINES, at, load
from tests.branches.world import CHAIN, Side, World
from tests.cli.shell import define, deliver, run


class Books(Side):
    """A batch is its revision and the code of each step, as in `3:121`. `top` keeps them all."""

    def definition(self, name):
        return replace(super().definition(name), find_feeds=lambda: True)

    def step(self, name):
        def body(step, inputs, _):
            given = self.engine.load(inputs[0].artifact) if inputs else f"{step.source.stem}:"
            made = given + self.code[name]
            return Produced(value=[*(step.previous or []), made] if name == "top" else made)

        reads = [Upstream(argument=e, slot=Slot(e), required=True) for e in CHAIN[: CHAIN.index(name)][-1:]]
        work = Work(definition=self.definition(name), body=body, upstreams=lambda: reads)
        attempt = backlog.run(self.engine, [work])[0].attempt
        assert attempt.outcome.ok, attempt.reason
        return attempt


# `+` delivers a file. `pN` runs production's first N steps. Three digits are a push, which the branch runs.
@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("+ p3 + + 211 311", "1:111 2:311 3:311"),
        ("+ p3 + + 121 131 121", "1:111 2:121 3:121"),
        ("+ p3 + + 112 113", "1:111 2:113 3:113"),
        ("+ p3 + + 211 111", "1:111 2:111 3:111"),
        ("+ p1 + + 211 311 211", "1:111 2:211 3:211"),
        ("+ p3 + + 211 p1 211", "1:111 2:111 3:111 3:211"),
        ("+ p3 + 211 + + p2 211", "1:111 2:111 3:111 4:111 4:211"),
        ("+ p3 + + 111 211 p1 + 211", "1:111 2:111 3:111 4:211"),
    ],
)
def test_the_branch_has_what_production_would_if_the_last_push_were_deployed(tmp_path, story, expected):
    world = World(tmp_path)
    production, branch = (Books(each.engine, each.source) for each in (world.production, world.branch))
    for word in story.split():
        if word == "+":
            world.deliver()
        elif word[0] == "p":
            production.run(*CHAIN[: int(word[1])])
        else:
            branch.code = dict(zip(CHAIN, word, strict=True))
            branch.run()
    assert branch.run() == "duplicate duplicate duplicate"
    tried, production.code = branch.value("top"), branch.code
    production.run()
    assert tried == production.value("top") == expected.split()


SHOP = """
import os

class Fee(dg.Config):
    fee: int = 0

@kfm.multi_asset(source=kfm.Source("in/{revision}.csv"), outs={"sales": dg.AssetOut(), "rows": dg.AssetOut()})
def till(step: kfm.Step, config: Fee):
    table = pd.read_csv(step.source)
    return int(table.n.max()) * int(os.environ["RATE"]) + config.fee, len(table)

@kfm.asset
def book(step: kfm.Step, sales):
    return [*(step.previous or []), sales]
"""


@pytest.mark.usefixtures("lab")
def test_a_new_variable_or_config_starts_again_and_so_does_a_batch_that_production_merges(monkeypatch):
    def book(rate, options=""):
        monkeypatch.setenv("RATE", str(rate))
        run(f"--branch x materialize {options}")
        return load("book", "x")

    def merge():
        monkeypatch.setenv("RATE", "1")
        run("materialize")

    define(SHOP)
    deliver("1", 1)
    merge()
    for revision in (2, 3, 4):
        deliver(str(revision), revision)
    assert book(10) == [1, 20, 30, 40]
    assert book(100) == [1, 200, 300, 400]
    Path("fee.yaml").write_text("ops: {till: {config: {fee: 5}}}")
    assert book(100, "--config fee.yaml") == [1, 205, 305, 405]
    for revision in (3, 4):
        Path(f"in/{revision}.csv").unlink()
    merge()
    for revision in (3, 4):
        deliver(str(revision), revision)
    assert book(100, "--config fee.yaml") == [1, 2, 305, 405]


@pytest.mark.usefixtures("lab")
def test_an_incremental_asset_that_a_later_push_adds_starts_without_the_earlier_pushes():
    deliver("1", 2)
    at(1, FINES)
    run("materialize")
    for rate, code in ((10, FINES), (7, FINES), (7, FINES + BOOK)):
        at(rate, code)
        run("--branch x materialize")
    tried = load("book", "x")
    run("materialize")
    assert tried == load("book") == [2, 14]
