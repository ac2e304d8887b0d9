"""Gives the product input that is past each limit, under a cap on memory and CPU time.

`python -m tests.capped`, in an empty folder, prints each refusal as a line of JSON. The caps count from
where the case starts, so imports and making the input are not in them. Past one, the process ends.
"""

import json
import math
import re
import resource
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dagster as dg
import geopandas as gpd
import numpy as np
import shapely
from click.testing import CliRunner

import kfm_dagster as kfm
from kfm_dagster.cli.main import main
from kfm_dagster.sources.notifications import parse_message
from tests.cli.shell import define
from tests.lab import Lab

SECONDS, BYTES = 3, 200 << 20
ENVELOPE = '{"dataset_id": "a", "version": "1", "source_uri": "a.csv", "parameters": {"a": [%s]}}'


def nested(depth, leaf=1):
    for _ in range(depth):
        leaf = {"a": leaf}
    return leaf


def doubled(times):
    """A few lists that would be 2 ** times values if they were written out."""
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


def written(name, text):
    Path(name).write_text(text)
    return name


def command(*words):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    return result.output if result.exit_code else "accepted"


def configs():
    def case(text, verb="materialize"):
        return partial(command, verb, "--config", written("config.yaml", text))

    def aliases(first, each):
        return f"a0: &a0 {first}\n" + "".join(
            f"a{n + 1}: &a{n + 1} {each % ', '.join([f'*a{n}'] * 9)}\n" for n in range(9)
        )

    yield "aliases", case(aliases("[x]", "[%s]"))
    yield "aliases in a plan", case(aliases("[x]", "[%s]"), "plan")
    yield "merged aliases", case(aliases("{x: 1}", "{<<: [%s]}"))
    yield "aliases of long text", case(aliases("x" * 100_000, "[%s]"))
    yield (
        "aliases that nest",
        case("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(400))),
    )
    yield "an alias of itself", case("ops: &a {b: *a}")
    yield "a deep config file", case(json.dumps({"ops": {"a": {"config": nested(400)}}}))
    yield "a config file of brackets", case("[" * 900 + "]" * 900)
    yield "a dense config file", case("ops: [" + "1," * 2_000_000 + "]")
    yield "a large config file", case("#" * (5 << 20))
    yield "a long number in config", case("ops: " + "1:" * 2_000_000 + "1")
    yield "a date that is none", case("ops: 2024-13-01")


def envelopes():
    def case(text):
        return partial(command, "events", "submit", written("events.json", text))

    yield "a dense envelope", case(ENVELOPE % ",".join(["[" + ",".join(["[]"] * 1000) + "]"] * 5500))
    yield "a large envelope", case(ENVELOPE % ",".join(["[]"] * 450_000))
    yield "dense envelopes", case((ENVELOPE % ",".join(["1"] * 100_000) + "\n") * 80)
    yield "an envelope of commas", case(ENVELOPE % json.dumps('",' * 5_000_000))
    yield "a deep envelope", case(ENVELOPE % ("[" * 100_000 + "]" * 100_000))
    yield "a large input", case(" " * (17 << 20))
    yield "a dense message", partial(parse_message, ENVELOPE % ",".join(["[]"] * 340_000))


def areas():
    def case(area):
        return kfm.Within(area).fingerprint

    def polygon(ring):
        return {"type": "Polygon", "coordinates": [ring]}

    with Path("large.geojson").open("wb") as file:
        file.truncate(300 << 20)
    yield "a large area file", case("large.geojson")
    yield (
        "a dense area file",
        case(written("a.json", json.dumps(polygon("?")).replace('"?"', "[" + "[1,2]," * 5_000_000))),
    )
    yield "an area file of numbers", case(written("a.json", "[" + "1," * 11_000_000))
    yield "a deep area file", case(written("a.json", "[" * 100_000))
    yield "a large mapping", case(polygon([[1.0, 2.0]] * 2_000_001))
    yield (
        "a mapping of shared parts",
        case({"type": "GeometryCollection", "geometries": [polygon([[1, 2]] * 10**5)] * 10**5}),
    )
    yield "a large geometry", case(shapely.polygons(np.zeros((2_000_001, 2))))
    collection = {"type": "GeometryCollection", "geometries": []}
    collection["geometries"].append(collection)
    yield "a collection in itself", case(collection)
    zigzag = shapely.Polygon([(n % 2 * 5e6, n) for n in range(100_000)])
    gpd.GeoSeries([zigzag], crs=3857).to_file("zigzag.shp")
    yield "long edges", case("zigzag.shp")
    with (
        zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.shp", "w") as file,
    ):
        file.writelines([bytes(1 << 20)] * 257)
    yield "a zip that swells", case("a.zip")


class Free(dg.Config):
    given: dict = {}  # noqa: RUF012


def steps(lab):
    def case(body, config=None, decorator=kfm.asset):
        @decorator
        def a(config: Free):
            return body()

        return lambda: lab.run(a, ok=False, config={"a": {"given": config or {}}}).error

    yield "deep config", case(int, nested(400))
    yield "deep config of a plain asset", case(int, nested(400), dg.asset)
    yield "deep metadata", case(lambda: dg.MaterializeResult(value=1, metadata={"m": nested(900)}))
    yield "a deep value", case(lambda: nested(5000))
    yield "a deep event", partial(kfm.Step().emit, "e", nested(300))
    yield "an event of shared parts", partial(kfm.Step().emit, "e", {"a": doubled(60)})
    yield "a large event", partial(kfm.Step().emit, "e", {"a": "x" * 200_000})


def under_caps(case: Callable[[], object]) -> str:
    used = int(re.findall(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
    caps = {resource.RLIMIT_DATA: used + BYTES, resource.RLIMIT_CPU: math.ceil(time.process_time()) + SECONDS}
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        resource.setrlimit(kind, (cap, before[kind][1]))
    try:
        return str(case())
    except kfm.KfmError as error:
        return str(error)
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)


def cases() -> Iterator[tuple[str, Callable[[], object]]]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    define("@kfm.asset(source=kfm.EventSource(allow=['.']))\ndef a(step: kfm.Step): return 1")
    lab = Lab(Path("lab").absolute())
    # These load what the cases need.
    command("plan")
    lab.run(kfm.asset(name="first")(lambda: 1))
    for group in (configs(), envelopes(), areas(), steps(lab)):
        yield from group


if __name__ == "__main__":
    for name, case in cases():
        started = time.process_time()
        print(json.dumps([name, under_caps(case), round(time.process_time() - started, 2)]), flush=True)
