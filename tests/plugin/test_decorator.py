"""What Dagster users already write keeps working under @kfm.asset."""

from __future__ import annotations

import asyncio
from fractions import Fraction
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm


class Rate(dg.ConfigurableResource):
    value: int


class Offset(dg.Config):
    by: int = 0


@kfm.asset(volatile=False)
def one() -> int:
    return 1


def test_context_config_resources_inputs_and_step_arrive_together(lab):
    @kfm.asset(
        volatile=False,
        key_prefix=["a", "b"],
        ins={"x": dg.AssetIn("one")},
        group_name="water",
        kinds={"python"},
    )
    def full(context: dg.AssetExecutionContext, step: kfm.Step, config: Offset, rate: Rate, x: int) -> list:
        return [context.asset_key.path, step.partition, config.by, rate.value, x]

    run = lab.run(one, full, resources={"rate": Rate(value=3)}, config={"a__b__full": {"by": 2}})
    assert lab.io.load("a/b/full") == [["a", "b", "full"], None, 2, 3, 1]
    assert run.attempts[-1].pipeline == "water"


def test_a_body_with_a_resource_must_say_whether_it_is_volatile():
    with pytest.raises(kfm.KfmError, match=r"takes the resource rate.*volatile=True"):

        @kfm.asset
        def priced(rate: Rate): ...


def test_a_prefix_added_later_names_the_dataset_and_an_explicit_id_does_not_follow_it(lab):
    named = kfm.asset(name="named", dataset_id="kfm.named")(lambda: 2)
    both = dg.asset(name="both")(lambda one, named: one + named)
    prefix = {dg.AssetKey(name): dg.AssetKey(["p", name]) for name in ("one", "named", "both")}
    lab.run(*(each.with_attributes(asset_key_replacements=prefix) for each in (one, named, both)))
    assert [lab.io.load(name) for name in ("p/one", "kfm.named", "p/both")] == [1, 2, 3]


async def awaited():
    await asyncio.sleep(0)
    return dg.Output(5, metadata={"note": "hi"})


async def awaited_generator():
    yield dg.Output(5, metadata={"note": "hi"})


def generator():
    yield dg.AssetObservation("other")
    yield dg.MaterializeResult(value=5, metadata={"note": "hi"})


def result() -> dg.MaterializeResult[int]:
    return dg.MaterializeResult(value=5, metadata={"note": dg.MetadataValue.md("hi")})


def added(context):
    context.add_output_metadata({"note": "hi"})
    return 5


@pytest.mark.parametrize("body", [awaited, awaited_generator, generator, result, added])
def test_each_way_of_giving_a_value_and_metadata_also_shows_on_a_duplicate(lab, body):
    asset = kfm.asset(name="a", volatile=False)(body)
    for outcome in ("published", "duplicate"):
        shown = lab.run(asset).metadata("a")
        assert (shown["kfm/outcome"], shown["note"], lab.io.load("a")) == (outcome, "hi", 5)


def test_a_result_without_a_value_is_published_as_none(lab):
    @kfm.asset
    def effect() -> dg.MaterializeResult:
        return dg.MaterializeResult(metadata={"rows": 3})

    assert lab.run(effect).metadata("effect")["rows"] == 3
    assert lab.io.load("effect") is None


def test_an_optional_result_may_be_left_out(lab):
    @kfm.asset(output_required=False)
    def maybe():
        yield from ()

    run = lab.run(maybe, kfm.asset(name="after")(lambda maybe: 1))
    assert run.result.get_asset_materialization_events() == []


def test_inputs_are_not_loaded_for_a_duplicate(lab):
    plus = kfm.asset(name="plus")(lambda one: one + 1)
    lab.run(one, plus)
    lab.engine.store.erase(lab.state("one").artifact.checksum)
    assert lab.run(one, plus, selection=[plus]).outcomes == {"plus": "duplicate"}


def test_types_are_checked_before_anything_is_published(lab):
    @kfm.asset
    def wants_text(one: str): ...

    @kfm.asset
    def lies() -> pd.DataFrame:
        return "38.1234"

    error = lab.run(one, wants_text, lies, ok=False).error
    assert "Input one of wants_text is a int" in error
    assert "The result of lies is a str" in error
    assert lab.state("lies").head is None


def test_a_value_that_would_not_come_back_is_refused_by_name(lab):
    error = lab.run(kfm.asset(name="a")(lambda: Fraction(1, 3)), ok=False).error
    assert "Fraction" in error
    assert "allow_pickle" in error


@pytest.mark.parametrize(
    "name", ["netcdf/prcp-202201-grd-scaled.nc", "geotiff/2021_30m_cdls_-106095_1807575_15000.tif"]
)
def test_files_pass_through_byte_for_byte(lab, shared, name):
    @kfm.asset(source=kfm.Source(shared / "data" / name))
    def grid(step: kfm.Step) -> Path:
        return step.source

    lab.run(grid, kfm.asset(name="copy")(lambda grid: grid))
    loaded = lab.io.load("copy")
    assert (loaded.name, loaded.read_bytes()) == (Path(name).name, (shared / "data" / name).read_bytes())


def test_the_bare_body_can_be_called_in_a_unit_test(tmp_path):
    @kfm.asset(source=kfm.Source("x"))
    def text(step: kfm.Step, one: int) -> str:
        step.emit("read", {})
        return step.source.name * one

    step = kfm.Step(source=tmp_path / "ab")
    assert (text(step, 2), step.emitted[0].name) == ("abab", "read")


def test_another_io_manager_is_refused_with_the_way_out():
    with pytest.raises(kfm.KfmError, match="IdempotentIOManager"):
        dg.Definitions([one]).resolve_implicit_global_asset_job_def().execute_in_process()


def test_the_manager_may_be_under_any_key_or_on_the_asset(lab):
    lab.run(kfm.asset(name="a", io_manager_key="mine")(lambda: 1), resources={"mine": lab.io})
    dg.materialize([kfm.asset(name="b", io_manager_def=lab.io)(lambda: 2)])
    assert (lab.io.load("a"), lab.io.load("b")) == (1, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"source": "a.csv"},
        {"governance": "public"},
        {"dataset_id": "a|b"},
        {"dataset_id": " a"},
        {"gates": len},
        {"gates": [kfm.Drift(name="replay")]},
    ],
)
def test_a_wrong_declaration_is_refused_at_once(options):
    with pytest.raises(kfm.KfmError):
        kfm.asset(name="a", **options)(lambda: 1)
