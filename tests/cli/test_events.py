import json
import sys

import pytest
from click.testing import CliRunner

from kfm_dagster.cli.main import main
from tests.lab import write_definitions

GOOD = {"dataset_id": "yearly", "version": "v1", "source_uri": "in/a.csv", "partition": "1965"}


@pytest.fixture
def events(lab, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_definitions(
        lab.folder,
        """
        import dagster as dg, kfm_dagster as kfm

        def taker(name, partitions=None):
            return kfm.asset(name=name, source=kfm.EventSource(["in"]), partitions_def=partitions)(lambda: 1)

        assets = [
            taker("yearly", dg.StaticPartitionsDefinition(["1965"])),
            taker("keyed", dg.DynamicPartitionsDefinition(name="keys")),
            taker("whole"),
            kfm.asset(name="deaf")(lambda: 1),
        ]
        defs = dg.Definitions(assets=assets, resources={"io_manager": kfm.IdempotentIOManager(home="home")})
        """,
    )

    def run(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(main, ["events", *arguments], input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def test_an_object_an_array_and_lines_are_one_envelope_whose_repeats_are_counted(lab, events):
    text = json.dumps(GOOD)
    assert "1 received." in events("submit", str(lab.write("one.json", "\ufeff" + text)))
    assert "2 duplicate." in events("submit", "-", stdin=f"{text}\r\n{text}\r\n")
    (receipt,) = events("submit", "-", "--json", stdin=f"[{text}]")
    (listed,) = events("list", "yearly", "--partition", "1965", "--json")["revisions"]
    assert (listed["id"], listed["duplicates"], receipt["status"]) == (receipt["id"], 3, "duplicate")
    assert "Nothing is on record" in events("list", "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_id": "yearlies"}, "there is no dataset 'yearlies'"),
        ({"dataset_id": "deaf"}, "deaf takes no envelopes"),
        ({"dataset_id": "whole"}, "whole has no partitions"),
        ({"dataset_id": "keyed", "partition": None}, "keyed is partitioned"),
        ({"partition": "1066"}, "has no partition '1066'"),
        ({"source_uri": "in/../secret"}, "it lies outside in"),
        ({"version": 2}, "version is refused"),
    ],
)
def test_one_bad_envelope_is_named_and_none_goes_on_record(events, change, message):
    output = events("submit", "-", stdin=json.dumps([GOOD, GOOD | change]), code=1)
    assert message in output
    assert "Envelope 2" in output or "Item 2" in output
    assert events("list", "--json") == {"revisions": [], "set_aside": []}


def test_a_withdrawal_records_who_asked_and_why(lab, events, monkeypatch):
    monkeypatch.setenv("KFM_ACTOR", "an operator")
    text = json.dumps(GOOD | {"dataset_id": "keyed", "partition": "../a b", "event_id": "e1"})
    events("submit", "-", stdin=text)
    events("withdraw", "e1", code=2)
    events("withdraw", "e2", "--reason", "a mistake", code=2)
    assert events("withdraw", "e1", "--reason", "a mistake", "--json")["status"] == "withdrawn"
    decision = lab.journal("keyed", "../a b")[-1]
    assert (decision.who, decision.reason) == ("an operator", "a mistake")
    assert "stays withdrawn" in events("submit", "-", stdin=text)
    assert "withdrawn" in events("list")
