"""Records, xarray and lazy tables on their way through assets, gates, masks and replays."""

import dataclasses
import json
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import dagster as dg
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
import shapely
import xarray as xr

import kfm_dagster as kfm
from kfm_dagster.model.errors import UsageError
from kfm_dagster.store import codecs
from kfm_dagster.store.compare import compare
from kfm_dagster.store.tables import as_pandas
from tests.gates.candidates import judge
from tests.lab import Lab

AREA = shapely.box(-99, 38, -98, 39).__geo_interface__
PUBLIC = {"care_label": "public", "license": "CC0-1.0", "steward": "Data office"}
REPLAY = {"kfm/replay": "true"}
LAZY = {
    "polars": lambda columns: pl.LazyFrame(columns),
    "arrow": lambda columns: pa.table(columns).to_reader(),
    "duckdb": lambda columns: duckdb.connect().from_arrow(pa.table(columns)),
}


@dataclasses.dataclass(frozen=True)
class Site:
    lat: object
    lon: object


class Row(NamedTuple):
    name: str
    a: float
    b: float


class Model(pydantic.BaseModel, extra="allow"):
    _at: object = None


class Known(Enum):
    INSIDE, OUTSIDE = (38.51234, -98.51234), (37.51234, -96.51234)


def hidden(value):
    model = Model()
    model._at = value
    return model


@pytest.mark.parametrize("asset", [kfm.asset, dg.asset])
def test_each_reader_gets_the_table_that_it_annotates(lab, asset):
    days, seen = dg.StaticPartitionsDefinition(["a", "b"]), {}

    @kfm.asset(partitions_def=days)
    def table(step: kfm.Step) -> pl.LazyFrame:
        return pl.LazyFrame({"day": [step.partition]})

    def reader(name, annotation):
        def body(table):
            seen[name] = table
            return 1

        body.__annotations__ = {"table": annotation}
        fans_in = name == "fan_in"
        return asset(name=name, partitions_def=None if fans_in else days)(body)

    kinds = {"frame": pd.DataFrame, "eager": pl.DataFrame, "arrow": pa.Table, "file": Path}
    lab.run(table, partition="b")
    lab.run(
        table, *map(reader, kinds, kinds.values()), reader("optional", pd.DataFrame | None), partition="a"
    )
    assert all(isinstance(seen[name], kind) for name, kind in kinds.items())
    assert seen["optional"].day.tolist() == pd.read_parquet(seen["file"]).day.tolist() == ["a"]
    lab.run(table.to_source_asset(), reader("fan_in", dict[str, pd.DataFrame]))
    assert {key: each.day[0] for key, each in seen["fan_in"].items()} == {"a": "a", "b": "b"}
    assert "Series" in lab.run(table, reader("wrong", pd.Series), partition="a", ok=False).error


def test_an_ops_input_loads_by_its_annotation(lab):
    @dg.op
    def made():
        return pl.LazyFrame({"n": [1, 2]})

    @dg.op
    def summed(table: pd.DataFrame):
        return int(table.n.sum())

    lab.run(dg.graph_asset(name="total")(lambda: summed(made())))
    assert lab.io.load("total") == 3


def test_a_value_that_would_come_back_changed_names_the_asset_and_leaves_the_head(lab):
    values = iter([Site(1, 2), Site(1, object())])
    site = kfm.asset(name="site", code_version="1")(lambda: next(values))
    lab.run(site)
    error = lab.run(site, ok=False).error
    assert "site was not published. Cannot store the field lon of the result" in error
    assert lab.io.load("site") == Site(1, 2)


def test_a_head_from_before_arrays_were_binary_is_not_announced_again(lab, monkeypatch):
    weights = kfm.asset(name="weights")(lambda: np.arange(200_000))
    with monkeypatch.context() as patch:
        patch.setattr(codecs, "LARGE_ARRAY", 1 << 60)
        lab.run(weights)
    assert lab.state("weights").artifact.codec == "tagged"
    assert lab.run(weights, tags=REPLAY).outcomes == {"weights": "replayed"}
    lab.run(weights)
    assert len(lab.events()) == 1


@pytest.mark.parametrize("kind", LAZY)
def test_gates_masks_and_catalogues_see_all_of_a_lazy_table(lab, kind):
    columns = {"latitude": [38.51234, 37.1], "longitude": [-98.51234, -96.1], "secret": ["a", "b"]}

    def sites(name, **declared):
        governance = kfm.Governance(**PUBLIC, protected_areas=AREA, **declared)
        gates = [kfm.Drift(), kfm.Within((-102, 36, -94, 40))]
        return kfm.asset(name=name, description="Sites.", governance=governance, gates=gates)(
            lambda: LAZY[kind](columns)
        )

    assert "1 unmasked positions lie in a protected area" in lab.run(sites("bare"), ok=False).error
    assert lab.public() == []
    lab.run(sites("masked", mask=kfm.H3Mask(5)))
    assert isinstance(lab.io.load("masked"), type(LAZY[kind](columns)))
    assert list(as_pandas(lab.io.load("masked"))) == ["latitude", "longitude", "h3_cell"]
    assert 38.51234 not in as_pandas(lab.io.load("masked")).latitude.tolist()
    items = [each.key for each in lab.engine.store.public.list("") if each.key.endswith(".json")]
    boxes = [json.loads(lab.engine.store.public.read(each)).get("bbox") for each in items]
    assert any(box and round(box[1]) == 37 for box in boxes)
    assert lab.run(sites("masked", mask=kfm.H3Mask(5)), tags=REPLAY).outcomes == {"masked": "replayed"}
    columns = {name: values * 9 for name, values in columns.items()}
    assert "from 2 to 18" in str(lab.run(sites("masked", mask=kfm.H3Mask(5)), ok=False).checks["drift"])


RECORDS = {
    "dataclass": Site,
    "arrays": lambda y, x: Site(np.array([y]), (x,)),
    "structured array": lambda y, x: np.array([("a", y, x)], [("name", "U1"), ("lat", "f8"), ("lon", "f8")]),
    "named tuple": lambda y, x: [Row("a", y, x)],
    "key": lambda y, x: {Row("a", y, x): 1},
    "extra fields": lambda y, x: Model(latitude=y, longitude=x),
    "private attribute": lambda y, x: hidden(Site(y, x)),
    "enum": lambda y, x: {"at": Known((y, x))},
}


@pytest.mark.parametrize("form", RECORDS)
def test_a_position_in_a_record_is_found(form):
    gate = kfm.Governance(protected_areas=AREA).gates("sites", "Sites.")[1]
    assert "unmasked positions lie" in judge(gate, RECORDS[form](*Known.INSIDE.value), public=True).message
    assert judge(gate, RECORDS[form](*Known.OUTSIDE.value), public=True).passed


@pytest.mark.parametrize(
    "value", [xr.DataArray([1], {"x": [1]}), Site(pd.DataFrame({"a": [38.5], "b": [-98.5]}), None)], ids=type
)
def test_what_cannot_be_inspected_is_neither_masked_nor_made_public(lab, value):
    for declared, words in (
        ({"protected_areas": AREA}, "cannot be inspected"),
        ({"mask": kfm.H3Mask()}, "cannot inspect"),
    ):
        governance = kfm.Governance(**PUBLIC, **declared)
        grid = kfm.asset(name="grid", description="A grid.", governance=governance)(lambda: value)
        assert words in lab.run(grid, ok=False).error
    assert lab.public() == []


def test_a_schema_sees_into_a_record():
    gate = kfm.JsonSchema({"items": {"properties": {"lat": {"maximum": 90}}}})
    assert judge(gate, [Site(38, 0), Model(lat=1)]).passed
    assert not judge(gate, [Site(380, 0)]).passed
    assert not judge(gate, [Model(lat=380)]).passed


@pytest.mark.parametrize("given", [object(), [object()], [Site]], ids=["no list", "no codec", "a class"])
def test_what_is_no_codec_is_refused(tmp_path, given):
    with pytest.raises(UsageError, match="codec"):
        Lab(tmp_path, codecs=given).engine.store  # noqa: B018


def search(depths=(1, 2)):
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    numbers = np.random.default_rng(0).random((40, 2))
    grid = [{"max_depth": list(depths)}, {"min_samples_leaf": [9]}]
    return GridSearchCV(DecisionTreeClassifier(random_state=0), grid, cv=2).fit(numbers, numbers.sum(1) > 1)


def test_a_replay_of_a_model_names_the_fields_that_differ_and_can_leave_them_out(tmp_path):
    lab = Lab(tmp_path, allow_pickle=True)

    def model(**options):
        return kfm.asset(name="model", **options)(lambda: search())

    lab.run(model())
    error = lab.run(model(), tags=REPLAY, ok=False).error
    assert all(each in error for each in ("refit_time_", "cv_results_.mean_fit_time", "ignore_fields="))
    assert "refit_time_" in lab.run(model(ignore_fields=["cv_results_.*_time"]), tags=REPLAY, ok=False).error
    ignored = ["cv_results_.*_time", "refit_time_"]
    assert lab.run(model(ignore_fields=ignored), tags=REPLAY).outcomes == {"model": "replayed"}
    assert "best_estimator_.tree_" in " ".join(compare(search([5]), search([1]), ignored).differences)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda n, m: Site({"secret": n}, m), "lat.*"),
        (lambda n, m: pd.DataFrame({"made": [n], "n": [m]}), "made"),
        (lambda n, m: pl.LazyFrame({"made": [n], "n": [m]}), "made"),
        (lambda n, m: Site(pa.table({"made": [n], "n": [m]}), 0), "lat.made"),
        (lambda n, m: xr.Dataset({"n": m}, attrs={"history": n}), "attrs.history"),
    ],
)
def test_only_the_fields_that_are_named_are_left_out(make, field):
    said = " ".join(compare(make(1, 1), make(2, 1)).differences)
    assert all(each in said for each in field.split("."))
    assert "secret" not in said
    assert compare(make(1, 1), make(2, 1), [field]).differences == ()
    assert compare(make(1, 1), make(2, 2), [field]).differences


def test_lazy_outputs_of_one_body_are_read_from_its_scratch_folder_and_copied_whole(lab):
    copied = []

    class Warehouse(dg.IOManager):
        def handle_output(self, context, obj):
            copied.append(obj)

        def load_input(self, context): ...

    @kfm.multi_asset(outs={"a": dg.AssetOut(), "b": dg.AssetOut()}, copy_to={"a": "warehouse"})
    def both(step: kfm.Step):
        (path := step.scratch / "n.csv").write_text("n\n1\n2\n")
        return pl.scan_csv(path), duckdb.connect().read_csv(str(path)).sum("n")

    assert lab.run(both, resources={"warehouse": Warehouse()}).outcomes == {
        "a": "published",
        "b": "published",
    }
    assert (copied[0]["n"].to_list(), lab.io.load("b").fetchall()) == ([1, 2], [(3,)])
