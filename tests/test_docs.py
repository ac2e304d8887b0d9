"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import gzip
import re

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.cli.main import main
from tests.cli.shell import outcomes
from tests.servers import ROOT
from tests.test_public_surface import all_commands

PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def test_the_readmes_example_publishes_once(lab):
    lab.write("definitions.py", examples("README.md")[0])
    lab.write("incoming/storms_d1950_c1.csv.gz", gzip.compress(b"EVENT_ID,STATE\n1,KANSAS\n2,IOWA\n"))
    for expected in ("published", "duplicate"):
        assert outcomes("materialize") == {"storms[1950]": expected, "kansas[1950]": expected}


# Their examples have tests of their own.
RUN_ELSEWHERE = ("tutorial.md", "airflow.md")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in RUN_ELSEWHERE])
def test_a_pages_examples_run(lab, page):
    names = {
        "dg": dg,
        "pd": pd,
        "kfm": kfm,
        "__name__": "example",
        "assets": [kfm.asset(name="a")(lambda: 1)],
    }
    for example in examples(page):
        if example.startswith("raise"):
            with pytest.raises(kfm.KfmError):
                exec(example, names)
        else:
            exec(example, names)
    for each in names.values():
        if isinstance(each, dg.Definitions):
            dg.Definitions.validate_loadable(each)


def test_the_hook_in_the_manual_keeps_its_table(lab):
    exec(examples("keys.md")[0], names := {"kfm": kfm, "pd": pd})
    lab.run(kfm.asset(name="kansas")(lambda: pd.DataFrame({"a": [1, 2]})), names["totals"])
    with lab.engine.session() as session:
        assert session.connection.exec_driver_sql("SELECT events FROM totals").all() == [(2,)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_public_name_and_flag_is_in_the_manual():
    reference, commands = PAGES["reference.md"].read_text(), PAGES["commands.md"].read_text()
    assert [name for name in kfm.__all__ if not re.search(rf"[`.]{name}`", reference)] == []
    for name, command in all_commands(main):
        [row] = re.findall(rf"(?m)^\| `{name}[ `].*", commands)
        flags = {flag for option in command.params for flag in option.opts if flag.startswith("--")}
        assert [flag for flag in flags - {"--json", "--partition"} if flag not in row] == [], name
