"""Whole commands that have nothing to do, beside Snakemake on the same files."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import settled
from benchmarks.measure import Bench, Row, Side, expect, in_turn, timed

_KFM = (sys.executable, "-m", "kfm_dagster.cli")
# `make bench` gives it an environment of its own, so that it changes none of our libraries' versions.
_SNAKEMAKE = Path(__file__).parents[1] / ".compat/snakemake/bin/snakemake"
_SNAKEFILE = """
rule all:
    input: expand("upper/{{key}}.txt", key=[f"{{number:05}}" for number in range({size})])

rule upper:
    input: "sources/{{key}}.txt"
    output: "upper/{{key}}.txt"
    shell: "tr a-z A-Z < {{input}} > {{output}}"
"""


def rows(bench: Bench) -> Iterator[Row]:
    if not _SNAKEMAKE.exists():
        raise FileNotFoundError(f"There is no {_SNAKEMAKE}. Run this with: make bench")
    helped, versioned = in_turn(
        10,
        _command(bench.folder, "materialize", *_KFM, "--help"),
        _command(bench.folder, "version", *_KFM, "--version"),
    )
    yield Row("`kfm --help`", helped, "`kfm --version`", versioned, 1.5)
    for full, rounds, limit, limit_of_plan in ((1000, 5, 1.5, None), (10_000, 3, 1, 1)):
        size = bench.size(full)
        folder = _with_snakefile(settled.make(bench.folder / str(size), size), size)
        ours, planned, theirs = in_turn(
            rounds,
            _command(folder, f"\n{size} duplicate. Bodies run: 0.", *_KFM, "materialize"),
            _command(folder, f"\n{size:,} current.", *_KFM, "plan"),
            _command(folder, "Nothing to be done", str(_SNAKEMAKE), "--cores", "1"),
            # The median passes over a first round with cold caches.
            warm_up=0,
        )
        yield Row(
            f"`kfm materialize` with nothing to do, {size:,} partitions", ours, "Snakemake", theirs, limit
        )
        yield Row(f"`kfm plan`, {size:,} partitions", planned, "Snakemake", theirs, limit_of_plan)


def _with_snakefile(folder: Path, size: int) -> Path:
    """Its outputs are written here. Snakemake then has no records to check, and is a little faster."""
    (folder / "Snakefile").write_text(_SNAKEFILE.format(size=size))
    (folder / "upper").mkdir()
    for source in (folder / "sources").iterdir():
        (folder / "upper" / source.name).write_text(source.read_text().upper())
    os.sync()
    return folder


def _command(folder: Path, says: str, *arguments: str) -> Side:
    def run(_: int) -> None:
        ended = subprocess.run(
            arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        expect(says if says in ended.stdout and not ended.returncode else ended.stdout, says)

    return timed(run)
