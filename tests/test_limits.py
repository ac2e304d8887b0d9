"""What is past a limit is refused quickly, what is at it works, and the manual states the limits."""

import json
import os
import subprocess
import sys

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.cli import config_file
from kfm_dagster.engine.step import MAX_EVENT_BYTES
from kfm_dagster.gates import area, layers
from kfm_dagster.model import envelopes, keys
from kfm_dagster.model.errors import BadEnvelope, UsageError
from kfm_dagster.sources.files import MAX_FILES
from kfm_dagster.store.codecs import plain
from tests.capped import nested
from tests.cli.shell import define, outcomes, run
from tests.servers import ROOT

REFUSALS = {
    "more than 250,000 keys and values": [
        "aliases",
        "aliases in a plan",
        "merged aliases",
        "a dense config file",
    ],
    "more than 4 MiB of text": ["aliases of long text"],
    "larger than 4 MiB": ["a large config file"],
    "alias inside its own anchor": ["an alias of itself"],
    "too many digits": ["a long number in config"],
    "not valid YAML": ["a date that is none"],
    "deeper than 64 levels": [
        *("aliases that nest", "a deep config file", "a config file of brackets"),
        *("deep config", "deep config of a plain asset", "a deep event"),
    ],
    "more than 1,000,000 JSON values": ["a dense envelope", "dense envelopes"],
    "larger than 256 KiB": ["a large envelope", "an envelope of commas", "a dense message"],
    "deeper than 32 levels": ["a deep envelope", "a collection in itself"],
    "larger than 16 MiB": ["a large input"],
    "more than 256 MiB": ["a large area file", "a zip that swells"],
    "more than 2,000,000 vertices": [
        *(
            "a dense area file",
            "a large mapping",
            "a mapping of shared parts",
            "a large geometry",
            "long edges",
        ),
    ],
    "more than 10,000,000 JSON values": ["an area file of numbers"],
    "nests too deeply": ["a deep area file"],
    "deeper than 100 levels": ["deep metadata", "a deep value"],
    "larger than 200000 bytes": ["an event of shared parts", "a large event"],
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_what_is_past_a_limit_is_refused_within_caps_on_memory_and_cpu_time(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.capped"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    said = {name: text for name, text, _ in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 0, f"It ended after {list(said)[-1:]}. {done.stderr[-2000:]}"
    wanted = {name: text for text, names in REFUSALS.items() for name in names}
    assert said.keys() == wanted.keys()
    assert {name: said[name] for name, text in wanted.items() if text not in said[name]} == {}


def test_config_an_event_and_metadata_at_their_limits_are_published_and_replayed(lab):
    define("""
        from tests.capped import Free, nested

        @kfm.asset(volatile=False)
        def deep(step: kfm.Step, config: Free):
            step.emit("deep", config.given)
            metadata = {"deep": nested(100), "json": dg.MetadataValue.json([1])}
            return dg.MaterializeResult(value=nested(100), metadata=metadata)
    """)
    for depth in (64, 65):
        lab.write(f"{depth}.json", json.dumps({"ops": {"deep": {"config": {"given": nested(depth)}}}}))
    assert outcomes("materialize --config 64.json") == {"deep": "published"}
    run("replay deep")
    assert json.dumps(nested(64)).replace(" ", "") in (lab.folder / "home/events.jsonl").read_text().replace(
        " ", ""
    )
    assert "deeper than 64 levels" in run("materialize --config 65.json", code=2)
    with pytest.raises(UsageError, match="deeper than 64 levels"):
        kfm.Step().emit("deep", nested(65))


def test_a_resources_deep_config_is_refused_by_its_name(lab):
    class Settings(dg.ConfigurableResource):
        given: dict

    @kfm.asset(volatile=True)
    def a(settings: Settings):
        return 1

    result = dg.materialize(
        [a],
        resources={"io_manager": lab.io, "settings": Settings.configure_at_launch()},
        run_config={"resources": {"settings": {"config": {"given": nested(200)}}}},
        raise_on_error=False,
    )
    [failure] = result.get_step_failure_events()
    assert "resource settings nests deeper than 64 levels" in str(failure.step_failure_data.error)


def test_aliases_and_merges_of_an_ordinary_size_work(lab):
    path = lab.write("config.yaml", "a: &base {n: &one 1, day: 2024-01-02}\nb: {<<: *base, m: [*one, *base]}")
    found = config_file.read_yaml(path)
    assert found["b"] == {**found["a"], "m": [1, found["a"]]}


def test_marks_inside_an_envelopes_text_are_not_values(monkeypatch):
    def document(count):
        parameters = {"text": '\\",[{' * 100, "list": [0] * count}
        fields = {"dataset_id": "a", "version": "1", "source_uri": "a", "parameters": parameters}
        return json.dumps(fields).encode()

    monkeypatch.setattr(envelopes, "MAX_VALUES", 20)
    assert len(envelopes.read_envelopes(document(14))) == 1
    with pytest.raises(BadEnvelope, match="more than 20 JSON values"):
        envelopes.read_envelopes(document(15))


def test_the_manual_states_the_limits_of_the_code():
    page = (ROOT / "docs/limits.md").read_text()
    for row, figures in {
        "A `--config` file": [f"{config_file.MAX_BYTES >> 20} MiB", f"{config_file.MAX_VALUES:,}"],
        "A field of config": [f"{keys.MAX_DEPTH} levels"],
        "A returned value": [f"{plain.MAX_DEPTH} levels"],
        "An emitted event": [f"{MAX_EVENT_BYTES:,} bytes", f"{keys.MAX_DEPTH} levels"],
        "The input of": [
            f"{envelopes.MAX_FILE_BYTES >> 20} MiB",
            f"{envelopes.MAX_ENVELOPES:,}",
            f"{envelopes.MAX_VALUES:,}",
        ],
        "One envelope": [f"{envelopes.MAX_ENVELOPE_BYTES >> 10} KiB", f"{envelopes.MAX_NESTING} levels"],
        "An area,": [f"{layers.MAX_VERTICES:,}", f"{area.MAX_NESTING} levels"],
        "An area's file": [f"{layers.MAX_BYTES >> 20} MiB", f"{area.MAX_VALUES:,}"],
        "The files of one glob": [f"{MAX_FILES:,}"],
    }.items():
        [line] = [each for each in page.splitlines() if each.startswith(f"| {row}")]
        assert [each for each in figures if each not in line] == []
