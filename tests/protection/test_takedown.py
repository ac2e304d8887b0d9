"""Taking consent back, and purging along a chain."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin.takedown import Takedown
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.records import Slot
from tests.cli.shell import outcomes, run
from tests.maintenance import ASKED
from tests.proof.pipeline import Pipeline, killed_at
from tests.protection.chain import chain, deliver, public, write
from tests.protection.test_copies import BOTH, FOREIGN, A, B, two_versions

YES = "--reason test --yes"


def stored():
    return list(Path("home").glob("store/private/artifacts/*/*"))


@pytest.mark.parametrize("tidy", ["@kfm.asset", FOREIGN])
def test_a_takedown_keeps_new_versions_out_until_it_is_lifted(tidy):
    two_versions(tidy=tidy)
    assert run("takedown sites --reason test --dry-run --json")["copies"] == 4
    run("takedown sites --reason test", code=1, stdin="n\n")
    assert public() == {"sites": BOTH, "layer": BOTH}
    done = run(f"takedown sites {YES} --json")
    assert (public(), bool(done["out_of_reach"])) == ({}, tidy == FOREIGN)
    deliver(3, 37.5)
    assert outcomes("materialize")["layer"] == "published"
    run("rollback layer --to 1 --reason test")
    assert (public(), "sites was taken down by" in run("status")) == ({}, True)
    run("verify --deep")
    run("takedown sites --lift --reason test")
    deliver(4, 37.6)
    run("materialize")
    assert public() == {"sites": [[37.6]], "layer": [[37.6]]}


def test_earlier_versions_stay_down_through_reuse_and_rollback():
    two_versions()
    run(f"takedown sites --earlier {YES}")
    assert public() == {"sites": BOTH[1:], "layer": BOTH[1:]}
    deliver(3, B)
    run("materialize")
    assert public()["layer"] == [[A, B], [B]]
    run("rollback layer --to 1 --reason test")
    assert "layer" not in public()
    deliver(4, A)
    run("materialize")
    assert public() == {}
    assert "sites --earlier" in run("takedown sites --lift --reason test", code=1)


def test_erasing_earlier_versions_leaves_the_head_and_its_snapshot():
    two_versions()
    assert len(run(f"takedown sites --earlier --erase {YES} --json")["erased"]) == 4
    assert (len(stored()), set(outcomes("materialize").values())) == (4, {"duplicate"})
    run("replay sites")
    run("verify --deep")


def test_erasing_stops_the_runs_and_keeps_what_an_unrelated_dataset_has_too():
    more = """
    @kfm.asset
    def loader(tidy) -> None:
        pass

    @kfm.asset(volatile=False)
    def unrelated() -> None:
        pass
    """
    two_versions(more=more)
    done = run(f"takedown sites --erase {YES} --json")
    assert (list(done["kept"].values()), len(stored())) == ([[{"dataset": "unrelated", "partition": ""}]], 1)
    assert done["out_of_reach"] == ["what loader wrote elsewhere"]
    deliver(3, 37.5)
    assert run("plan sites --json")["slots"][0]["blocked_by"] == "takedown"
    assert (outcomes("materialize", code=1)["sites"], len(stored())) == ("blocked", 1)


def test_a_purge_refuses_until_it_is_told_what_to_do_with_what_was_built():
    chain()
    deliver(1, A)
    run("materialize")
    assert "layer and tidy. Nothing was done. Add --downstream" in run(f"purge sites {YES}", code=1)
    assert len(stored()) == 4
    run(f"purge sites --downstream {YES}")
    assert (stored(), public(), list(Path("home/scratch").rglob("*.csv"))) == ([], {}, [])
    deliver(2, B)
    run("materialize")
    assert "not erased with it: layer and tidy" in run(f"purge sites --only {YES}")
    assert (len(stored()), public()) == (2, {"layer": [[B]]})
    run("verify --deep")


@dataclass(frozen=True)
class Heritage(Pipeline):
    """Two versions of the sites in a place names file, a held one, and an error that quotes a name."""

    def definitions(self):
        terms = {
            "description": "Sites.",
            "governance": kfm.Governance(care_label="public", license="CC0-1.0", steward="Office"),
        }
        return {
            "sites": Definition(
                dataset="sites", source=kfm.Source(self.folder / "in/sites_{revision}"), **terms
            ),
            "tidy": Definition(dataset="tidy"),
            "layer": Definition(dataset="layer", gates=[as_gate(not_too_few)], **terms),
        }

    def step(self, name, breaks=False):
        def body(step, inputs, _):
            table = self.engine.load(inputs[0].artifact) if inputs else pd.read_csv(step.source, sep="|")
            if breaks:
                table.feature_name.astype(float)
            return Produced(value=table.assign(step=f"{name} {breaks}"))

        reads = [
            Upstream(argument="data", slot=Slot(each))
            for each in {"tidy": ["sites"], "layer": ["tidy"]}.get(name, [])
        ]
        work = Work(
            definition=self.definitions()[name], body=body, upstreams=lambda: reads, config={"breaks": breaks}
        )
        return lifecycle.run(self.engine, [work])[0].attempt.outcome

    def fill(self, sites):
        (self.folder / "in").mkdir()
        for revision, count in enumerate((60, 124, 10)):
            sites.head(count).to_csv(self.folder / f"in/sites_{revision}", sep="|", index=False)
            ended = [self.step(each) for each in self.definitions()]
        assert [*ended, self.step("tidy", breaks=True)] == ["published", "published", "held", "failed"]

    def erase(self):
        Takedown(self.engine, self.definitions(), Slot("sites"), erase=True).carry_out(ASKED)

    def files(self):
        store = self.engine.store
        yield from (each.read_bytes() for each in (self.folder / "home").rglob("*") if each.is_file())
        for half in (store.private, store.public):
            yield from (half.read(each.key) for each in half.list(""))

    def with_sites(self, sites):
        """How many files show one of the sites, in text or in a table."""
        marks = [str(each).encode() for each in (*sites.feature_name[:5], *sites.prim_lat_dec[:5])]
        texts = (
            pd.read_parquet(io.BytesIO(each)).to_csv().encode() if each.startswith(b"PAR1") else each
            for each in self.files()
        )
        return sum(any(mark in text for mark in marks) for text in texts)


def not_too_few(table):
    return kfm.Verdict(len(table) > 10, "there are few", "hold")


@pytest.fixture(scope="module")
def sites(shared):
    places = pd.read_csv(
        shared / "data/heritage/gnis_2025-02-17/DomesticNames_KS.txt", sep="|", encoding="utf-8-sig"
    )
    return places[places.feature_name.str.contains("historical")][
        ["feature_name", "prim_lat_dec", "prim_long_dec"]
    ]


POINTS = [
    "before_commit",
    "takedown.before_commit",
    "takedown.committed",
    "mirror.wal_written",
    "tightened",
    "public.before_copy",
    "outbox.before_send",
    "outbox.after_send",
]


@pytest.mark.parametrize("point", [None, *POINTS])
def test_erasing_leaves_no_byte_of_real_sites_wherever_it_is_killed(
    tmp_path, ledger_url, request, sites, point
):
    on_s3 = ledger_url.startswith("postgres")
    store = f"s3://{request.getfixturevalue('bucket')}" if on_s3 else ""
    project = Heritage(tmp_path, ledger_url, store, endpoint=os.environ["AWS_ENDPOINT_URL"] if on_s3 else "")
    project.fill(sites)
    # This leaves bytes that no record names.
    killed_at("artifact_stored", project.step, "tidy", None)
    assert project.with_sites(sites) >= 18
    if point:
        killed_at(point, project.erase)
    if point is None or point.endswith("before_commit"):
        project.erase()
    drain(project.engine)
    assert project.with_sites(sites) == 0
    assert (project.step("sites"), project.with_sites(sites)) == ("blocked", 0)
    assert verify(project.engine, deep=True, definitions=list(project.definitions().values())) == []


@pytest.mark.parametrize("tidy", ["@kfm.asset", FOREIGN])
def test_a_lift_frees_the_heads_and_what_is_built_from_them_only(tidy):
    chain(tidy=tidy)
    deliver(1, A)
    run("materialize")
    run(f"takedown sites {YES}")
    deliver(2, B)
    run("materialize sites")
    run("takedown sites --lift --reason test")
    run("materialize sites")
    assert (outcomes("materialize layer", code=1), public()) == ({"layer": "held"}, {"sites": [[B]]})
    run("materialize")
    assert public() == {"sites": [[B]], "layer": [[B]]}
    run("verify --deep")
    for name in ("layer", "sites"):
        run(f"rollback {name} --to 1 --reason test")
        assert outcomes(f"materialize {name}", code=1) == {name: "held"}
    assert public() == {}
    run(f"approve sites {YES}")
    assert public() == {"sites": [[A]]}
    run("verify --deep")


def test_bytes_that_were_taken_down_are_held_when_they_come_again_after_a_lift():
    two_versions()
    run(f"takedown sites {YES}")
    run("takedown sites --lift --reason test")
    run("materialize")
    deliver(3, A)
    assert outcomes("materialize", code=1)["sites"] == "held"
    assert public() == {"sites": BOTH[1:], "layer": BOTH[1:]}


def test_erased_rows_do_not_come_back_from_an_asset_that_is_stored_elsewhere():
    chain(tidy=FOREIGN)
    deliver(1, A)
    run("materialize")
    deliver(2, B)
    run("materialize sites")
    run(f"takedown sites --earlier --erase {YES}")
    assert "tidy, which may still hold rows that were erased" in run("materialize layer", code=1)
    assert (outcomes("materialize")["layer"], public()) == ("published", {"sites": [[B]]})
    assert "It is not public, because sites was taken down" in run("why layer")
    run("takedown sites --earlier --lift --reason test")
    run("materialize")
    assert public() == {"sites": [[B]], "layer": [[B]]}


def rename(old, new):
    path = Path("definitions.py")
    path.write_text(re.sub(rf"\b{old}\b", new, path.read_text()))


@pytest.mark.parametrize("old", ["sites", "tidy"])
def test_a_rename_ends_no_takedown(old):
    two_versions()
    run(f"takedown {old} {YES}")
    for before, after in ((old, "second"), ("second", "third")):
        rename(before, after)
        run("materialize")
        assert set(public()) == {"sites"} - {old}
    assert "second and third too, which took its place" in run("status third")
    assert f"the bytes of {old}," in run("takedown third --erase --dry-run --reason test")
    run(f"takedown {old} --lift --reason test")
    run("materialize")
    assert public()["layer"] == BOTH[1:]


@pytest.mark.parametrize("source", ["", "source=kfm.Source('{}.txt'),"])
def test_a_rename_ends_no_takedown_whatever_else_changes(source):
    for name in ("sites", "places"):
        Path(f"{name}.txt").write_text(name)
        write(f"""
        PUBLIC = kfm.Governance(care_label="public", license="MIT", steward="Office")

        @kfm.asset({source.format(name)} governance=PUBLIC, description="Sites.")
        def {name}():
            return "{name}"
        """)
        run("materialize")
        if name == "sites":
            run(f"takedown sites {YES}")
    assert not list(Path("home/store/public").glob("data/**/*.json"))


def test_erasing_earlier_versions_keeps_the_head_of_a_dataset_that_seems_renamed():
    two_versions()
    head = max(run("history sites --json"), key=lambda each: each["sequence"])["checksum"]
    rename("sites", "places")
    deliver(3, 37.5)
    run("materialize")
    assert head not in run("takedown sites --earlier --erase --dry-run --reason test --json")["erased"]


def test_a_renamed_dataset_does_not_store_an_erased_source_again():
    two_versions()
    run(f"takedown sites --erase {YES}")
    rename("sites", "places")
    deliver(3, 37.5)
    assert (outcomes("materialize", code=1)["places"], stored()) == ("blocked", [])


def test_a_rename_loosens_no_rule():
    chain("'restricted', sovereignty='A nation'", None)
    deliver(1, A)
    run("materialize")
    chain()
    rename("sites", "places")
    assert (outcomes("materialize", code=1)["places"], public()) == ("held", {})


def test_earlier_bytes_stay_down_under_a_new_name_and_new_code():
    two_versions()
    run(f"takedown sites --earlier {YES}")
    rename("sites", "places")
    rename(r"read_csv\(step.source", "read_csv(step.source).assign(new=1")
    deliver(3, A)
    assert (outcomes("materialize")["places"], public()) == ("published", {})


def test_renaming_an_asset_with_its_input_ends_no_takedown():
    two_versions()
    run(f"takedown tidy {YES}")
    rename("sites", "places")
    rename("tidy", "clean")
    run("materialize")
    assert set(public()) == {"places"}


@pytest.mark.parametrize("name", ["sites", "places"])
@pytest.mark.parametrize(("option", "left"), [("", {}), ("--earlier", {"places": [[B]], "layer": [[B]]})])
def test_a_takedown_reaches_the_versions_under_each_of_its_names(name, option, left):
    two_versions()
    rename("sites", "places")
    deliver(3, B)
    run("materialize")
    run(f"takedown {name} {option} {YES}")
    assert public() == left
    run("verify --deep")


def test_earlier_bytes_stay_down_in_another_partition():
    write("""
    @kfm.asset(
        source=kfm.Source("in/sites_{partition}_{revision}.csv"),
        partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
        governance=kfm.Governance(care_label="public", license="MIT", steward="Office"),
    )
    def sites(step: kfm.Step):
        "Sites."
        return pd.read_csv(step.source)
    """)
    for name, latitude in (("a_1", A), ("a_2", B)):
        deliver(name, latitude)
        run("materialize sites --partition a")
    run(f"takedown sites --partition a --earlier {YES}")
    deliver("b_1", A)
    assert (outcomes("materialize")["sites[b]"], public()) == ("published", {"sites": [[B]]})
