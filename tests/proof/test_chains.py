"""Random histories of a chain: after every action, the public side is what the model says."""

import io
import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import h3
import pandas as pd
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.admin.signing import Signing
from kfm_dagster.engine.admin.takedown import Takedown
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import declare_project
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance import gc
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.records import Slot
from tests.proof.chain_model import INSIDE, Chain, coarse_enough

ASKED, SITES = decisions.Asked("a test", "by chance"), Slot("sites")
POINTS = {1: (37.812345, -98.512345), 2: (39.212345, -98.512345), 3: (38.512345, -98.512345)}
AREA = {"type": "Polygon", "coordinates": [[[-99, 38], [-98, 38], [-98, 39], [-99, 39], [-99, 38]]]}
SHOWN = {
    round(h3.cell_to_latlng(h3.latlng_to_cell(*point, cell))[0] if cell else point[0], 4): (content, cell)
    for content, point in POINTS.items()
    for cell in (None, 5, 7)
}


def shown(table):
    return SHOWN[round(float(table.latitude.iloc[0]), 4)]


class Chains(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.engine = Engine(home=self.folder / "home", sinks=[kfm.ExportSink(self.folder / "export")])
        self.model, self.content, self.owner = Chain(), 1, self.engine.owner("io_manager")
        # The mask that has been in force, and so needs an approval to be loosened.
        self.stood = None

    def teardown(self):
        try:
            assert verify(self.engine, deep=True, definitions=list(self.definitions().values())) == []
        finally:
            shutil.rmtree(self.folder)

    def definitions(self):
        model, terms = self.model, {"license": "MIT", "steward": "Data office"}
        sites = Definition(
            dataset="sites",
            description="Sites.",
            volatile=False,
            governance=kfm.Governance(
                care_label=model.label,
                mask=model.mask and kfm.H3Mask(model.mask),
                protected_areas=AREA if model.area else None,
                **terms,
            ),
        )
        built = {"description": "Built.", "find_declared_upstream": lambda: sites.protection}
        layer = Definition(
            dataset=model.name, governance=kfm.Governance(care_label="public", **terms), **built
        )
        return {"sites": sites, "tidy": Definition(dataset="tidy", **built), model.name: layer}

    def head(self, name):
        return next((shown(self.engine.load(each.artifact)) for each in self.engine.heads(name)), None)

    def step(self, name):
        def body(step, inputs, _):
            if not inputs:
                return Produced(value=pd.DataFrame([POINTS[self.content]], columns=["latitude", "longitude"]))
            return Produced(value=self.engine.load(inputs[0].artifact).assign(**{f"by_{name}": "us"}))

        read = {"sites": None, "tidy": "sites"}.get(name, "tidy")
        if read and self.head(read) is None:
            return False
        definitions = self.definitions()
        reads = (
            [Upstream(argument="data", slot=Slot(read), protection=definitions["sites"].protection)]
            if read
            else []
        )
        config = {} if read else {"content": self.content}
        work = Work(
            definition=definitions[name], body=body, upstreams=lambda: reads, config=config, owner=self.owner
        )
        [result] = lifecycle.run(self.engine, [work])
        outcome = result.attempt.outcome
        assert outcome != "failed", result
        if name == "sites" and not coarse_enough(self.model.mask, self.stood):
            assert not outcome.ok
        if outcome.ok and result.head:
            self.model.ran(name, self.head(name))
        return outcome.ok

    @initialize()
    def start(self):
        self.run_all(1)

    @rule(content=st.sampled_from(list(POINTS)))
    def run_all(self, content):
        self.content = content
        all(self.step(each) for each in ("sites", "tidy", self.model.name))

    @rule(which=st.integers(0, 2))
    def run_one(self, which):
        self.step(("sites", "tidy", self.model.name)[which])

    def declare(self, **changed):
        model = self.model
        model.declare(**{"label": model.label, "mask": model.mask, "area": model.area, **changed})
        self.stood = model.mask if coarse_enough(model.mask, self.stood) else self.stood
        declare_project(self.engine, list(self.definitions().values()), self.owner)

    @rule(label=st.sampled_from(["public", "sensitive"]))
    def the_label_changes(self, label):
        self.declare(label=label)

    @rule(mask=st.sampled_from([None, 5, 7]))
    def the_mask_changes(self, mask):
        self.declare(mask=mask)

    @precondition(lambda self: not self.model.area)
    @rule()
    def an_area_is_protected(self):
        self.declare(area=True)

    @rule()
    def the_layer_is_renamed(self):
        self.model.name = "map" if self.model.name == "layer" else "layer"
        self.declare()

    @rule(of_sites=st.booleans())
    def approve(self, of_sites):
        name = "sites" if of_sites else self.model.name
        if self.step(name):
            return
        with suppress(Refused):
            approvals.approve(self.engine, self.definitions()[name], Slot(name), None, ASKED)
            if of_sites:
                self.stood = self.model.mask
            elif self.model.datasets["tidy"].guarded or self.head(name) != self.head("tidy"):
                self.model.datasets[name].approved.add(self.head(name))
            self.model.datasets[name].answered.add(self.head(name))
            self.model.ran(name, self.head(name))

    @precondition(lambda self: self.model.datasets[self.model.name].approved)
    @rule()
    def revoke(self):
        name = self.model.name
        approvals.revoke(self.engine, self.definitions()[name], [Slot(name)], ASKED)
        self.model.revoke()

    @precondition(lambda self: self.model.datasets[self.model.name].head)
    @rule()
    def roll_back(self):
        with suppress(Refused):
            rollback(self.engine, self.definitions().get, ASKED, slot=Slot(self.model.name))
            head = versions.state(self.engine, Slot(self.model.name)).head
            self.model.rolled_back(self.head(self.model.name), held=not (head and head.public))

    @rule(earlier=st.booleans())
    def take_down(self, earlier):
        Takedown(self.engine, self.definitions(), SITES, earlier).carry_out(ASKED)
        self.model.take_down(earlier)

    @precondition(lambda self: self.model.down)
    @rule()
    def lift(self):
        Takedown(self.engine, self.definitions(), SITES).lift(ASKED, Signing())
        self.model.lift()

    @rule()
    def collect_garbage(self):
        gc.collect(self.engine, older_than=timedelta(0), remove=True)

    @rule()
    def lose_the_ledger_and_restore_it(self):
        for path in self.engine.home.glob("ledger.db*"):
            if path.is_file():
                path.unlink()
        restore(self.engine, self.definitions().values())

    @invariant()
    def the_public_side_is_the_models(self):
        public, model = self.engine.store.public, self.model
        copies = {
            (each.key.split("/")[1], shown(pd.read_parquet(io.BytesIO(public.read(each.key)))))
            for each in public.list("data/")
        }
        assert copies == model.public(), versions.versions(self.engine, map(Slot, model.datasets))
        assert not (model.area and any(version == INSIDE for _, version in copies))
        heads = {(name, version) for name, version in copies if version == model.datasets[name].head}
        exports = (self.folder / "export").rglob("*.parquet")
        assert {(each.stem, shown(pd.read_parquet(each))) for each in exports} == heads
        assert {each.key.split("/")[1] for each in public.list("stac/")} - {"catalog.json"} == {
            name for name, _ in heads
        }


TestChains = Chains.TestCase
TestChains.settings = settings(max_examples=25, stateful_step_count=25, phases=[Phase.generate])
