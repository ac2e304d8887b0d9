"""A body that starts a Python script runs again when the script, or what that names, has changed."""

from pathlib import Path

import pytest

ASSET = """
RESOURCES = {{"pipes": dg.PipesSubprocessClient()}}

@kfm.asset(volatile=False, {options})
def it(context, seed, pipes: dg.PipesSubprocessClient) -> dg.MaterializeResult:
    return pipes.run(
        command=[sys.executable, *{command}],
        extras={{"given": ["giv" + str("en") + ".txt"], "out": "o" + str("ut")}},
        env={{"EXTRA": "ex" + str("tra") + ".txt"}},
        context=context,
    ).get_materialize_result()
"""
SCRIPT = """
import os
from pathlib import Path
from dagster_pipes import open_dagster_pipes
from tools.numbers import NUMBER

with open_dagster_pipes() as pipes:
    files = [pipes.get_extra("given")[0], os.environ["EXTRA"], "named.txt", *Path("parts").iterdir()]
    total = NUMBER + int(os.environ.get("RATE", 0)) + sum(int(Path(each).read_text()) for each in files)
    Path(pipes.get_extra("out"), f"{pipes.partition_key if pipes.is_partition_step else 'all'}").write_text(
        f"{total} {pipes.run_id}"
    )
"""
FILES = {
    "job.py": SCRIPT,
    "tools/__init__.py": "",
    "tools/numbers.py": "from .deep import NUMBER",
    "tools/deep.py": "NUMBER = 1",
    "tools/unused.py": "",
    "out/.keep": "",
    **dict.fromkeys(["given.txt", "extra.txt", "named.txt", "parts/a"], "1"),
}


def total():
    return int(Path("out/all").read_text().split()[0])


@pytest.mark.parametrize("command", [["job.py"], ["-m", "job"]])
def test_all_that_a_script_imports_or_is_told_of_counts(project, monkeypatch, command):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    project.write(FILES)
    project.define(ASSET.format(command=command, options=""))
    assert (project.outcomes()["it"], total()) == ("published", 5)
    project.write({"tools/unused.py": "NUMBER = 2", "unrelated.txt": "2"})
    assert (project.plan()["action"], project.step()) == ("current", "duplicate")
    changes = {
        "tools/deep.py": "NUMBER = 2",
        "given.txt": "2",
        "extra.txt": "2",
        "named.txt": "2",
        "parts/b": "1",
    }
    for expected, (name, text) in enumerate(list(changes.items())[: 5 if len(command) == 1 else 1], 6):
        project.write({name: text})
        assert name.removesuffix("/b") in project.plan()["reasons"]
        assert (project.step(), total()) == ("published", expected)
    monkeypatch.setenv("RATE", "10")
    assert (project.step(), total()) == ("published", expected + 10)
    Path("out/all").unlink()
    assert (project.step(), total(), project.step()) == ("published", expected + 10, "duplicate")


def test_partitions_that_write_into_one_folder_do_not_start_each_other(project):
    project.write(FILES)
    options = "partitions_def=dg.StaticPartitionsDefinition(['a', 'b'])"
    project.define(ASSET.format(command=["job.py"], options=options))
    assert set(project.outcomes().values()) == {"published"}
    assert set(project.outcomes().values()) == {"duplicate"}
    Path("out/a").unlink()
    assert project.outcomes() == {"seed": "duplicate", "it[a]": "published", "it[b]": "duplicate"}
    assert set(project.outcomes().values()) == {"duplicate"}
