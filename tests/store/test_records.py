import dataclasses
import io
import pickle
import sys
import zipfile
from collections import namedtuple
from datetime import datetime
from enum import Enum, Flag, IntEnum
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
from blake3 import blake3

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.model.records import Artifact
from kfm_dagster.store.codecs import tagged
from kfm_dagster.store.compare import same_value
from kfm_dagster.store.store import Store

T = TypeVar("T")
Pair = namedtuple("Pair", "a b")
Unit = Enum("Unit", {"FOOT": (0.3048, "ft"), "NONE": float("nan")})
Level = IntEnum("Level", "LOW HIGH")
Rights = Flag("Rights", "READ WRITE")
LARGE = np.arange(300_000, dtype="f8").reshape(600, 500)


class Row(NamedTuple):
    name: str
    unit: Unit = Unit.FOOT


@dataclasses.dataclass(frozen=True, slots=True)
class Box(Generic[T]):
    content: T


@dataclasses.dataclass
class Gauge:
    feet: float
    note: str = dataclasses.field(default="", init=False)

    def __post_init__(self):
        self.feet *= 2
        self.derived = self.feet + 1

    @cached_property
    def metres(self):
        return self.feet * 0.3048

    @dataclasses.dataclass
    class Inner:
        n: int


class Site(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="Name")
    seen: datetime | None = None
    page: pydantic.HttpUrl | None = None
    _token: int = 0

    @pydantic.field_validator("name")
    @classmethod
    def marked(cls, name):
        return name + "!"


class Numbers(pydantic.RootModel[list[int]]):
    pass


@dataclasses.dataclass
class Loaded(dict):
    n: int = 0


def through(store, value, annotation=None):
    with store.stage(value) as staged:
        return staged.load(annotation)


def checksum(store, value):
    with store.stage(value) as staged:
        return staged.artifact.checksum


def read(store, document, annotation=None):
    with store.stage(document.encode()) as staged:
        store.keep(staged)
    return store.load(dataclasses.replace(staged.artifact, codec="tagged"), annotation)


@pytest.mark.parametrize(
    "value",
    [
        [Pair(1, (2,)), Row("a"), Box(1), Gauge(1.5), Gauge.Inner(1)],
        [Unit.FOOT, Level.HIGH, Rights.READ | Rights.WRITE, Rights(0), HTTPStatus.OK],
        {Box(1): {Level.LOW}, Pair(1, 2): None},
        Site(Name="a", seen="2020-01-01T00:00:00+02:00", page="https://example.org/a", more=[Box(1)]),
        Numbers([1, 2]),
    ],
    ids=lambda _: "value",
)
def test_a_record_returns_equal_without_being_validated_again(local, value):
    back = through(local, value)
    assert (back, repr(back)) == (value, repr(value))


def test_a_record_keeps_its_other_attributes_but_not_its_caches(local):
    used, site = Gauge(1), Site(Name="a")
    site._token = 7
    assert used.metres
    assert checksum(local, used) == checksum(local, Gauge(1))
    assert vars(through(local, used)) == {"feet": 2, "note": "", "derived": 3}
    assert (through(local, site)._token, through(local, site).model_fields_set) == (7, {"name"})
    assert through(local, Unit.NONE) is Unit.NONE


def test_the_stored_form_of_a_record_is_fixed(local):
    name = f"{__name__.rpartition('.')[2]}:Pair"
    form = f'["record","namedtuple","{name}",["list","a","b"],["dict",["a",1],["b",2]]]'
    assert local.stage(Pair(1, 2)).data.decode().replace("tests.store.", "") == form


def test_a_record_that_would_not_come_back_is_refused_by_its_field(local):
    @dataclasses.dataclass
    class Local:
        n: int

    with pytest.raises(NotStorable, match=r"the field content of item 1 of the result.*type object"):
        local.stage({"secret": Box(object())})
    with pytest.raises(NotStorable, match="not defined at the top of a module"):
        local.stage(Local(1))
    with pytest.raises(NotStorable, match="Loaded"):
        local.stage(Loaded())
    with pytest.raises(NotStorable, match="LazyFrame"):
        local.stage(Box(pl.LazyFrame({"a": [1]})))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of the user's project, and gives it freshly imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        imports = "from dataclasses import dataclass\nfrom enum import Enum\nfrom typing import NamedTuple\n"
        (tmp_path / "shapes_of_mine.py").write_text(imports + source)
        sys.modules.pop("shapes_of_mine", None)
        sys.path_importer_cache.clear()
        return __import__("shapes_of_mine")

    yield write
    sys.modules.pop("shapes_of_mine", None)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("@dataclass\nclass A: x: int", "@dataclass\nclass A: x: int; y: int = 0", "gained or lost y"),
        ("@dataclass\nclass A: x: int", "@dataclass\nclass A: z: int", "gained or lost x and z"),
        ("@dataclass\nclass A: x: int", "class A: x: int", "no longer a dataclass"),
        ("@dataclass\nclass A: x: int", "@dataclass\nclass B: x: int", "no such class"),
        ("class A(Enum): X = 1; Y = 2", "class A(Enum): Y = 1; X = 2", "another value"),
    ],
)
def test_a_class_that_has_changed_is_not_filled_with_old_data(local, module, before, after, words):
    staged = local.stage(module(before).A(1))
    module(after)
    with pytest.raises(UsageError, match=f"{words}.*aterialize its asset again"):
        staged.load()


def test_fields_that_changed_places_keep_their_values(local, module):
    staged = local.stage(module("class A(NamedTuple): lat: int; lon: int").A(38, -98))
    module("class A(NamedTuple): lon: int; lat: int")
    assert (staged.load().lat, staged.load().lon) == (38, -98)


def test_an_own_class_is_imported_and_a_moved_one_is_found_by_the_annotation(local, module, tmp_path):
    staged = local.stage([module("@dataclass\nclass Box: content: int").Box(1)])
    del sys.modules["shapes_of_mine"]
    assert type(staged.load()[0]).__module__ == "shapes_of_mine"
    module("")
    assert staged.load(list[Box]) == [Box(1)]


def test_a_class_has_one_name_whether_its_file_is_imported_or_run(local, module, monkeypatch):
    imported = module("@dataclass\nclass A: x: int")
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    script.__file__ = imported.__file__
    exec(Path(imported.__file__).read_text(), vars(script))
    assert checksum(local, script.A(1)) == checksum(local, imported.A(1))
    assert through(local, imported.A(1), script.A) == script.A(1)


@pytest.mark.parametrize("name", ["this:A", "tabnanny:NannyNag", "pip:A", "os:system", "subprocess:Popen"])
def test_reading_imports_no_library_and_calls_nothing(local, name):
    before = set(sys.modules)
    with pytest.raises(UsageError, match="cannot be loaded"):
        read(local, f'["record","dataclass","{name}",["list"],["dict",["args","true"]]]')
    assert not {"this", "tabnanny", "pip"} & (set(sys.modules) - before)


@pytest.mark.parametrize(
    "array", [LARGE, LARGE.T, LARGE.astype(">i4"), LARGE.astype("M8[s]"), LARGE.astype("U7")[::2], LARGE * 1j]
)
def test_a_large_array_is_an_ordinary_npy_file(local, array):
    with local.stage(array) as staged:
        back, outside = staged.load(), np.load(io.BytesIO(b"".join(staged.chunks())))
    assert (staged.artifact.codec, local.suffix(staged.artifact)) == ("numpy", ".npy")
    assert staged.artifact.size == array.nbytes + 128
    assert (back.dtype, back.flags.writeable) == (array.dtype, True)
    assert np.array_equal(back, array)
    assert np.array_equal(outside, array)


def test_the_checksum_of_an_array_ignores_its_layout_and_the_bits_of_nan(local):
    plain, odd = LARGE.copy(), np.asfortranarray(LARGE)
    plain[0, 1], odd[0, 1] = np.nan, -np.nan
    assert checksum(local, plain) == checksum(local, odd) != checksum(local, LARGE)
    assert np.signbit(odd[0, 1])


def test_tables_and_large_arrays_in_a_record_are_files_in_an_archive(local):
    value = Box({"weights": LARGE, "tables": (pd.DataFrame({"a": [1]}), pl.DataFrame({"b": ["x"]}))})
    with local.stage(value) as staged:
        names = zipfile.ZipFile(io.BytesIO(b"".join(staged.chunks()))).namelist()
        back = staged.load()
    assert names == ["value.json", "0.npy", "1.parquet", "2.parquet"]
    assert np.array_equal(back.content["weights"], LARGE)
    assert all(map(same_value, back.content["tables"], value.content["tables"]))
    assert checksum(local, back) == staged.artifact.checksum


@pytest.mark.parametrize("value", [LARGE, {"a": LARGE}, Box(1), [pd.DataFrame({"a": [1]})]], ids=type)
def test_a_value_keeps_the_checksum_that_an_earlier_release_gave_it(tmp_path, value):
    store = Store(str(tmp_path), None, scratch=tmp_path, s3_client=None, allow_pickle=True)
    try:
        data, codec = tagged.dumps(value).encode(), "tagged"
    except NotStorable:
        data, codec = pickle.dumps(value, 5), "pickle"
    then = Artifact(f"blake3:{blake3(data).hexdigest()}", len(data), codec)
    assert store.stage(value, [then.checksum]).artifact == then
    assert store.stage(value, ["blake3:other"]).artifact == store.stage(value).artifact != then
