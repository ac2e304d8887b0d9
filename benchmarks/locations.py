"""A mask over a large table, and an idle tick with a large protected area."""

import json
import os
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import h3
import numpy as np
import pandas as pd

import kfm_dagster as kfm
from benchmarks.measure import Bench, Row, Side, expect, in_turn, timed
from kfm_dagster.gates import area_digests
from tests.lab import Lab
from tests.plugin.ticks import Watch

# Unique text is timed on this part of the rows, and scaled up.
_TEXT_SAMPLE = 5


def rows(bench: Bench) -> Iterator[Row]:
    yield from _masking(bench)
    with patch.dict(os.environ, XDG_CACHE_HOME=str(bench.folder / "cache")), chdir(bench.folder):
        many = bench.size(1_000_000)
        large, small = in_turn(15, *(_idle_tick(bench.folder / str(count), count) for count in (many, 100)))
    yield Row(f"An idle tick, with a protected area of {many:,} vertices", large, "100 vertices", small, 1.2)


def synthetic_sites(length: int) -> pd.DataFrame:
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "latitude": draw.uniform(37, 40, length).round(6),
            "longitude": draw.uniform(-102, -95, length).round(6),
            "kind": draw.choice(["mound", "village", "camp", "rock art"], length),
            "year": draw.integers(1800, 2020, length),
            "name": [f"Site {number}" for number in range(length)],
        }
    )


def _masking(bench: Bench) -> Iterator[Row]:
    table = synthetic_sites(bench.size(1_000_000))

    def masking(sites: pd.DataFrame, *keep: str) -> Side:
        return timed(lambda _: expect(len(kfm.H3Mask(7, keep=keep).apply(sites)[0]), len(sites)))

    def bare(_: int) -> list[str]:
        points = zip(table.latitude.tolist(), table.longitude.tolist(), strict=True)
        return [h3.latlng_to_cell(latitude, longitude, 7) for latitude, longitude in points]

    ours, theirs = in_turn(3, masking(table, "kind", "year"), timed(bare))
    peer = "bare `h3` calls"
    yield Row(f"`H3Mask` on {len(table):,} rows, keeping two columns", ours, peer, theirs, 5)
    # The first mask to see such numbers loads the register of map grids.
    kfm.H3Mask(7, keep=["name"]).apply(table[::100])
    sample = table[: len(table) // _TEXT_SAMPLE]
    scaled = masking(sample, "name", "year")(0) * _TEXT_SAMPLE
    yield Row("The same, if one has another text in each row", [scaled], peer, theirs, None)


def _idle_tick(folder: Path, vertices: int) -> Side:
    lab = Lab(folder)
    angles = np.linspace(0, 2 * np.pi, vertices - 1, endpoint=False)
    ring = np.column_stack([np.cos(angles) - 99, np.sin(angles) + 35]).tolist()
    area = lab.write("area.geojson", json.dumps({"type": "Polygon", "coordinates": [[*ring, ring[0]]]}))
    governance = kfm.Governance(care_label="public", license="CC0-1.0", steward="Us", protected_areas=area)

    @kfm.asset(source=kfm.Source(lab.write("in.txt", "synthetic")), governance=governance)
    def places(step: kfm.Step) -> pd.DataFrame:
        """Synthetic places."""
        return synthetic_sites(50)

    watch = Watch(lab, [places])
    expect((watch.settle(), bool(lab.public())), (["places"], True))

    def tick(_: int) -> None:
        # As in a new process, only the notes on disk are there.
        area_digests._remembered.clear()
        expect((watch.tick(), watch.said), ([], "Nothing is due."))

    return timed(tick)
