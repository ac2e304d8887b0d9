"""Each read is a duplicate without a change, and runs after one: in a step, a plan and the sensor."""

from pathlib import Path

import pytest

from tests.reads.forms import FORMS, ORDINARY, UNWATCHED

# A plan cannot know this before the input has been built, and the sensor does not see config.
AFTER_ITS_INPUT = {
    "a head that is loaded": "seed",
    "an input's file name": "named",
    "a method of an input": "model",
}


def number(value):
    return int(value.read_text()) if isinstance(value, Path) else value


@pytest.mark.filterwarnings("ignore:registration of accessor")
@pytest.mark.parametrize("name", FORMS)
def test_a_watched_read(project, monkeypatch, name):
    form = FORMS[name]
    project.define(form.code)
    project.write(form.files)
    for variable, value in form.variables.items():
        monkeypatch.setenv(variable, value)
    assert (project.outcomes()["it"], number(project.value())) == ("published", 1)
    assert (project.plan()["action"], project.tick(), project.step()) == ("current", [], "duplicate")

    project.write(form.changed)
    if form.edit:
        project.edit(*form.edit)
    for variable in form.variables:
        monkeypatch.setenv(variable, "2")
    if name in AFTER_ITS_INPUT:
        project.outcomes(f"materialize {AFTER_ITS_INPUT[name]}")
    plan = project.plan()
    assert plan["action"] == "run"
    assert form.named.removesuffix(".py") in plan["reasons"]
    assert "it" in project.tick()
    if name == "depends_on":
        assert project.step() == "unchanged"
    else:
        assert (project.step(), number(project.value())) == ("published", 2)
    assert project.plan()["action"] == "current"


@pytest.mark.parametrize("named", UNWATCHED)
def test_an_unwatched_read(project, named):
    project.define(UNWATCHED[named])
    assert named in project.kfm("materialize")
    plan = project.plan()
    assert (plan["action"], plan["blocked_by"], project.tick()) == ("always", None, [])
    assert named in plan["reasons"]
    assert "depends_on" in project.kfm("why it")
    assert (project.step(), project.value()) == ("unchanged", 1)

    project.edit("@kfm.asset()", "@kfm.asset(volatile=False)")
    assert project.step() == "duplicate"


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_body_does_not_run_again(project, name):
    project.define(ORDINARY[name])
    assert "Warning" not in project.kfm("materialize")
    assert (project.plan()["action"], project.step()) == ("current", "duplicate")
