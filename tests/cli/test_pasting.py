"""The commands that we print keep the user's `-f FILE`, and users' own text stays as it is."""

import html
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from kfm_dagster.cli.main import main
from kfm_dagster.model.commands import as_called, verbatim
from tests.cli.shell import PIPELINE, define, deliver, run

FILE = "my pipeline's.py"
PROGRAM = shlex.join(["kfm", "-f", FILE])
THEIRS = "do not run kfm materialize yet. See: kfm status"


def kfm(*arguments):
    """The exit code and the output, with JSON's strings each on a line."""
    done = CliRunner().invoke(main, ["-f", FILE, *arguments], catch_exceptions=False)
    if "--json" not in arguments or not done.stdout:
        return done.exit_code, done.output
    return done.exit_code, "\n".join(map(json.loads, re.findall(r'"(?:[^"\\]|\\.)*"', done.stdout)))


def test_every_command_keeps_the_file_also_in_what_another_process_recorded(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    define(PIPELINE.replace("n must be positive", THEIRS))
    for name, n in (("1_1", 2), ("2_1", -2), ("3_1", 200)):
        deliver(name, n)
    run("materialize", code=1)
    Path("definitions.py").rename(FILE)
    deliver("4_1", 4)
    assert f"Next: {PROGRAM} materialize raw --partition 4" in kfm("plan", "--json")[1]
    assert f"To go on: {PROGRAM} unfreeze raw --reason REASON" in kfm("freeze", "raw", "--reason", THEIRS)[1]
    assert kfm("rollback", "counts", "--partition", "1", "--reason", THEIRS)[0] == 0
    kfm("report")
    shown = [html.unescape(Path("kfm-report.html").read_text()), kfm("audit")[1]]
    for line in ("status", "plan", "why counts", "materialize", "gate", "history counts"):
        shown += [kfm(*line.split())[1], kfm(*line.split(), "--json")[1]]
    for text in shown:
        assert THEIRS in text
        rest = text.replace(THEIRS, "")
        assert re.findall(r"kfm (?!-f |command).*|[\u2068\u2069]", rest) == []
    code, error = kfm("get", "raw", "--partition", "1", "--rejected")
    assert (code, f"See: {PROGRAM} why raw --partition 1" in error) == (1, True)

    commands = re.findall(r"<code>(.*?)</code>", shown[0])
    assert len(commands) == 4
    for command in commands:
        done = CliRunner().invoke(main, shlex.split(command)[1:], input="y\n", catch_exceptions=False)
        assert done.exit_code == 0, done.output
    with lab.engine.session() as session:
        stored = session.connection.exec_driver_sql("SELECT record FROM kfm_journal").scalars().all()
    assert [each for each in stored if " -f " in each] == []


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("kfm why a, or (`kfm why b`)", "kfm -f x why a, or (`kfm -f x why b`)"),
        ("the kfm command, .kfm why, and kfm whys", None),
        (
            "a[see kfm why]: kfm why a --partition 'see kfm why'",
            "a[see kfm why]: kfm -f x why a --partition 'see kfm why'",
        ),
        (f"{verbatim('a ' + verbatim('kfm why') + ' kfm why')}: kfm why", "a kfm why kfm why: kfm -f x why"),
    ],
)
def test_only_our_commands_get_the_option(message, shown):
    assert as_called(message, ["-f", "x"], ["why"]) == (shown or message)
