"""A lazy value, a stored class and a codec each read or run something after the body has returned."""

import pytest
import xarray as xr

from kfm_dagster.store.tables import as_pandas

IMPORTS = "import duckdb, polars as pl, pyarrow as pa, pyarrow.csv, xarray as xr\n"
LAZY = {
    "a scan": 'pl.scan_csv(name("csv"))',
    "a query": """duckdb.sql(f"from '{name('csv')}'")""",
    "a generator": 'reader(batch(each) for each in ["csv"])',
    "a library's iterator": "reader(map(pa.record_batch, map(pd.read_csv, [name('csv')])))",
    "a native thread": 'pl.LazyFrame({"n": ["csv"]}).select(pl.col("n").map_elements(number, pl.Int64))',
    "an open NetCDF file": 'xr.open_dataset(name("nc"))',
}
HELPERS = """
def reader(batches): return pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches)
def name(suffix): return "".join(["nu", "mbers", ".", suffix])
def batch(suffix): return pyarrow.csv.read_csv(name(suffix)).to_batches()[0]
def number(suffix): return int(Path(name(suffix)).read_text().split()[1])
"""


def deliver(project, n):
    project.write({"numbers.csv": f"n\n{n}\n"})
    (project.folder / "numbers.nc").unlink(missing_ok=True)
    xr.Dataset({"n": ("x", [n])}).to_netcdf(project.folder / "numbers.nc")


def first(project):
    value = project.value()
    return int(value.n[0] if isinstance(value, xr.Dataset) else as_pandas(value).n[0])


@pytest.mark.parametrize("case", LAZY)
def test_a_file_that_a_lazy_value_reads_is_a_read(project, case):
    project.define(f"{IMPORTS}{HELPERS}@kfm.asset\ndef it(seed): return {LAZY[case]}\n")
    deliver(project, 1)
    assert (project.outcomes()["it"], project.plan()["action"]) == ("published", "current")
    deliver(project, 22)
    assert "numbers." in project.plan()["reasons"]
    assert (project.outcomes()["it"], first(project)) == ("published", 22)


def test_a_file_that_changes_while_the_value_is_collected_starts_the_body_again(project):
    project.define(f"""{IMPORTS}{HELPERS}
REVISE = "grep -q 1 n*.csv && sed -i s/1/3/ n*.csv"
def batches():
    yield pa.record_batch({{"n": [number("csv")]}})
    # Unseen by the watch, as another program's write would be.
    os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", REVISE], os.environ), 0)

@kfm.asset
def it(seed): return reader(batches())
""")
    deliver(project, 1)
    project.outcomes()
    assert first(project) == 3


def test_another_annotation_runs_the_reader_again(project):
    project.define(f"""{IMPORTS}
@kfm.asset
def table(seed): return pl.LazyFrame({{"n": [seed]}})

@kfm.asset
def it(table: pd.DataFrame): return type(table).__module__.partition(".")[0]
""")
    project.outcomes()
    assert project.value() == "pandas"
    project.edit("table: pd.DataFrame", "table: pl.DataFrame")
    assert (project.outcomes()["it"], project.value()) == ("published", "polars")


SHAPES = """
from dataclasses import dataclass

@dataclass
class Depth:
    feet: int
    def doubled(self): return self.feet * 2
"""


def test_a_change_to_a_stored_class_runs_its_readers_and_never_fills_it_wrongly(project):
    project.write({"shapes.py": SHAPES})
    project.define("""
        @kfm.asset
        def depth(seed):
            import shapes
            return {"a": [[[shapes.Depth(seed)]]]}

        @kfm.asset
        def it(depth): return depth["a"][0][0][0].doubled()
    """)
    project.outcomes()
    project.edit("* 2", "* 30", "shapes.py")
    assert (project.step(), project.value()) == ("published", 300)
    project.edit("feet: int", "feet: int\n    unit: str = 'ft'", "shapes.py")
    assert project.step() == "failed"
    assert "depth cannot be read" in str(project.result.get_step_failure_events()[0].step_failure_data.error)
    assert project.outcomes() == {"seed": "duplicate", "depth": "published", "it": "unchanged"}


CODEC = """
class Length:
    def __init__(self, metres): self.metres = metres
    def __eq__(self, other): return self.metres == other.metres

class Lengths:
    name, suffix = "length", ".txt"
    def __init__(self, scale): self.scale = scale
    def accepts(self, value): return isinstance(value, Length)
    def write(self, value, path): path.write_text(str(value.metres * self.scale))
    def read(self, path): return Length(int(path.read_text()) // self.scale)

IO = kfm.IdempotentIOManager(home="home", codecs=[Lengths(100)])

@kfm.asset
def length(seed): return Length(seed)

@kfm.asset
def it(length: Length): return length.metres
"""


def test_bytes_are_read_only_by_the_codec_that_wrote_them(project):
    project.define(CODEC)
    project.outcomes()
    assert (project.value(), project.plan("length")["action"]) == (10, "current")
    project.kfm("checkout length --output out")
    assert (project.folder / "out/length/data.txt").read_text() == "1000"

    project.edit("Lengths(100)", "Lengths(1000)")
    assert "The codec length changed" in project.plan("length")["reasons"]
    assert (project.step(), project.value()) == ("failed", 10)
    assert project.outcomes() == {"seed": "duplicate", "length": "published", "it": "unchanged"}
    assert project.outcomes("replay length") == {"length": "replayed"}

    project.edit(", codecs=[Lengths(1000)]", "")
    assert project.outcomes(code=1)["length"] == "failed"


def test_a_codec_with_a_version_keeps_its_files_and_an_edit_still_runs_their_readers(project):
    project.define(CODEC.replace('name, suffix = "length",', 'version, name, suffix = 1, "length",'))
    project.outcomes()
    project.edit("// self.scale)", "// self.scale + 1)")
    assert (project.step(), project.value()) == ("published", 11)
    assert project.step("length") == "failed"
    error = str(project.result.get_step_failure_events()[0].step_failure_data.error)
    assert "length was not published. The codec length read back something other" in error
