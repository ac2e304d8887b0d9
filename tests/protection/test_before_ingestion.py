"""What a declaration alone decides is decided before any byte is read or stored."""

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import source_check
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import revisions
from kfm_dagster.model.envelopes import parse_envelope
from tests.cli.shell import PIPELINE, define, deliver, name, outcomes, run
from tests.plugin.ticks import Watch
from tests.sources.conftest import site  # noqa: F401


def governed(label="public", **changed):
    return kfm.Governance(**{"care_label": label, "license": "MIT", "steward": "Office", **changed})


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that a plan has read."""
    names, real = [], source_check._Hashed
    monkeypatch.setattr(source_check, "_Hashed", lambda *given: names.append(given[-1]) or real(*given))
    return names


@pytest.mark.parametrize(
    ("fault", "gate", "said"),
    [
        ({"steward": None}, "fair_care", "needs a steward"),
        ({"protected_areas": "lost.geojson"}, "locations", "lost.geojson"),
    ],
)
def test_no_kind_of_source_is_read_until_the_declaration_is_corrected(lab, site, fault, gate, said):  # noqa: F811
    calls, site.pages["/a"] = [], (200, {}, b"web")
    lab.write("in/a.txt", "file")
    sources = {
        "file": kfm.Source("in/a.txt"),
        "folder": kfm.Files("in/*.txt"),
        "web": kfm.Source(f"{site.url}/a"),
        "fetch": kfm.Fetch(lambda: calls.append("fetch") or b"fetched"),
    }

    def assets(governance):
        declare = {"governance": governance, "description": "Sites."}
        body = lambda: calls.append("body") or 1  # noqa: E731
        return [kfm.asset(name=name, source=each, **declare)(body) for name, each in sources.items()]

    watch = Watch(lab, unfit := assets(governed("sensitive", **fault)))
    assert watch.tick() == []
    assert said in watch.said
    ran = lab.run(*unfit, ok=False)
    assert ran.outcomes == dict.fromkeys(sources, "rejected")
    assert said in ran.error
    assert (ran.checks[gate].passed, list(ran.checks)) == (False, [gate])
    assert (calls, site.asked, list(lab.engine.store.artifacts())) == ([], [], [])
    with lab.engine.session() as session:
        assert revisions.of_dataset(session, None) == []
    assert lab.run(*assets(governed("sensitive"))).outcomes == dict.fromkeys(sources, "published")


def test_the_plan_says_so_without_reading_and_a_stricter_label_still_applies(lab, hashed):
    def declare(governance):
        more = f'description="Raw.", governance=kfm.Governance({governance}), partitions_def=years)'
        define(PIPELINE.replace("partitions_def=years)", more, 1))

    deliver("2020_1", 2)
    declare('care_label="public", license="MIT", steward="Office"')
    run("materialize")
    assert len(lab.public()) == 2
    stored = len(list(lab.engine.store.artifacts()))

    deliver("2020_1", 33)
    deliver("2021_1", 4)
    declare('care_label="sensitive", license="MIT"')
    hashed.clear()
    plans = {name(each): each for each in run("plan raw --check --json", code=1)["slots"]}
    assert {slot: (each["action"], each["blocked_by"]) for slot, each in plans.items()} == {
        "raw[2020]": ("run", "declaration"),
        "raw[2021]": ("run", "declaration"),
    }
    assert "needs a steward. Correct that, and run it again." in plans["raw[2021]"]["reasons"][-1]
    assert outcomes("materialize raw", code=1) == dict.fromkeys(plans, "rejected")
    assert "needs a steward" in run("why raw --partition 2020")
    assert outcomes("replay raw --partition 2020", code=1) == {"raw[2020]": "rejected"}
    assert (lab.public(), hashed, len(list(lab.engine.store.artifacts()))) == ([], [], stored)

    declare('care_label="sensitive", license="MIT", steward="Office"')
    assert outcomes("materialize raw") == dict.fromkeys(plans, "published")
    assert set(hashed) == {"2020_1.csv"}


def test_the_sensor_asks_once_to_take_a_public_copy_down_and_again_when_it_may_return(lab):
    lab.write("a.txt", "a")

    def watch(**changed):
        declare = kfm.asset(
            name="a", source=kfm.Source("a.txt"), description="A.", governance=governed(**changed)
        )
        return Watch(lab, [declare(lambda: 1)])

    assert (watch().settle(), len(lab.public())) == (["a"], 1)
    unfit = watch(license=None)
    assert (unfit.settle(), lab.public()) == (["a"], [])
    assert watch(license=None).tick() == []
    assert (watch().settle(), len(lab.public())) == (["a"], 1)


def test_an_envelope_that_is_not_read_still_labels_all_that_was_built_on_its_slot(lab):
    source = kfm.EventSource(allow=["in"])

    def send(version, label):
        lab.write(f"in/{version}", version)
        fields = {"dataset_id": "raw", "version": version, "source_uri": f"in/{version}", "care_label": label}
        intake.submit(
            lab.engine, [intake.admit(Definition(dataset="raw", source=source), parse_envelope(fields))]
        )

    def raw(**changed):
        return kfm.asset(name="raw", source=source, description="Raw.", governance=governed(**changed))(
            lambda: 1
        )

    send("v1", "public")
    lab.run(raw(), kfm.asset(name="shown", description="Shown.", governance=governed())(lambda raw: 2))
    assert len(lab.public()) == 2
    send("v2", "restricted")
    assert lab.run(raw(steward=None), ok=False).outcomes == {"raw": "rejected"}
    assert (lab.public(), lab.state("shown").head.protection.label) == ([], "restricted")


def test_one_output_with_a_fault_keeps_the_source_from_all_of_them(lab):
    lab.write("a.txt", "a")

    @kfm.multi_asset(
        outs={"count": dg.AssetOut(), "sites": dg.AssetOut(description="Where.")},
        source=kfm.Source("a.txt"),
        governance={"sites": governed("sensitive", sovereignty=True)},
    )
    def survey():
        return 1, ["here"]

    assert Watch(lab, [survey]).tick() == []
    ran = lab.run(survey, ok=False)
    assert ran.outcomes == {"count": "rejected", "sites": "rejected"}
    assert all("declaration of sites" in each.reason for each in ran.attempts)
    assert list(lab.engine.store.artifacts()) == []
