import json
from pathlib import Path
from types import SimpleNamespace

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
import pytest
from great_expectations.checkpoint import SlackNotificationAction, UpdateDataDocsAction
from packaging.version import Version

import kfm_dagster as kfm
from kfm_dagster.gates.base import GateError
from kfm_dagster.model.errors import UsageError
from tests.gates.candidates import judge
from tests.plugin.ticks import Watch
from tests.telemetry.collector import collecting

WELLS = pd.DataFrame({"depth": [1, 7777], "name": ["Hidden Spring", "Hidden Spring"]})


@pytest.fixture
def team(tmp_path):
    """A file context, whose checkpoint has two suites, data docs and a webhook on loopback."""
    context = gx.get_context(mode="file", project_root_dir=tmp_path)
    asset = context.data_sources.add_pandas("frames").add_dataframe_asset("wells")
    batch = asset.add_batch_definition_whole_dataframe("all")
    rules = {
        "wells.depths": gxe.ExpectColumnValuesToBeBetween(column="depth", max_value={"$PARAMETER": "top"}),
        "names": gxe.ExpectColumnValuesToBeUnique(column="name", severity="warning"),
    }
    suites = [
        gx.ExpectationSuite(name, [each], suite_parameters={"top": 9000}) for name, each in rules.items()
    ]
    definitions = [
        context.validation_definitions.add(
            gx.ValidationDefinition(name=name, data=batch, suite=context.suites.add(suite))
        )
        for name, suite in zip(("deep", "named"), suites, strict=True)
    ]
    with collecting() as hook:
        actions = [
            UpdateDataDocsAction(name="docs"),
            SlackNotificationAction(name="tell", slack_webhook=hook.url),
        ]
        context.checkpoints.add(
            gx.Checkpoint(
                name="nightly", validation_definitions=definitions, actions=actions, result_format="COMPLETE"
            )
        )
        yield SimpleNamespace(context=context, folder=tmp_path / "gx", hook=hook, batch=batch)


def files(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def edit(team, change):
    path = team.folder / "expectations/wells/depths.json"
    suite = json.loads(path.read_text())
    change(suite)
    path.write_text(json.dumps(suite))


def test_every_suite_judges_and_no_action_runs_and_no_value_leaves(team, capfd, caplog):
    before, checkpoint = files(team.folder), team.context.checkpoints.get("nightly")
    warning = "warning: 2 of 2 rows fail name unique (suite names)"
    for given in (checkpoint, team.folder / "checkpoints/nightly.json"):
        assert judge(kfm.Expectations(given), WELLS) == kfm.Verdict(False, warning, "warn", 2)
        strict = kfm.Expectations(given, parameters={"top": 4321})
        rejection = "1 of 2 rows fail depth at most $top (suite wells.depths)"
        assert judge(strict, WELLS) == kfm.Verdict(False, f"{rejection}; {warning}", "reject", 1)
        assert judge(strict, WELLS[:1]).passed
        assert strict.fingerprint() != kfm.Expectations(given).fingerprint()
    for given in (checkpoint.validation_definitions[0], team.folder / "validation_definitions/deep.json"):
        assert judge(kfm.Expectations(given), WELLS).passed
        assert judge(kfm.Expectations(given, parameters={"top": 1}), WELLS).failed_rows == 1
    assert (files(team.folder), team.hook.raw) == (before, b"")
    assert not any(each in "".join([*capfd.readouterr(), caplog.text]) for each in ("Hidden", "7777"))


@pytest.mark.parametrize("as_path", [False, True])
def test_a_sensor_sees_an_edit_of_the_stored_suite_and_no_body_runs(lab, team, as_path):
    given = team.folder / "checkpoints/nightly.json" if as_path else team.context.checkpoints.get("nightly")
    if as_path or Version(gx.__version__) >= Version("1.24"):
        # Another context has become the current one.
        gx.get_context(mode="ephemeral")
    public = kfm.Governance(care_label="public", license="MIT", steward="Office")

    @kfm.asset(volatile=False, gates=[kfm.Expectations(given)], governance=public)
    def wells():
        """Synthetic wells."""
        return WELLS

    watch = Watch(lab, [wells])
    assert (watch.settle(), len(lab.public())) == (["wells"], 1)
    edit(team, lambda suite: suite.update(notes="Only a note."))
    assert watch.tick() == []
    for top, copies in ((10, 0), (8000, 1)):
        edit(team, lambda suite, top=top: suite["suite_parameters"].update(top=top))
        assert (watch.settle(), len(lab.public())) == (["wells"], copies)
    assert sum(each.kind == "began" for each in lab.journal("wells")) == 1


def test_rules_that_are_not_saved_apply_too_and_a_stored_checkpoint_may_lose_a_suite(team):
    checkpoint = team.context.checkpoints.get("nightly")
    gate, stored = kfm.Expectations(checkpoint), team.context.checkpoints.get("nightly")
    stored.validation_definitions.pop()
    stored.save()
    assert judge(gate, WELLS).passed
    suite = gx.ExpectationSuite("new", [gxe.ExpectColumnToExist(column="owner")])
    unsaved = gx.ValidationDefinition(name="new", data=team.batch, suite=suite)
    checkpoint.validation_definitions.append(unsaved)
    for each in (
        gate,
        kfm.Expectations(unsaved),
        kfm.Expectations(gx.Checkpoint(name="c", validation_definitions=[unsaved])),
    ):
        assert "no column owner" in judge(each, WELLS).message


def test_a_suite_that_is_damaged_emptied_or_gone_passes_nothing(team):
    by_object = kfm.Expectations(team.context.checkpoints.get("nightly"))
    by_path = kfm.Expectations(team.folder / "checkpoints/nightly.json")
    wrong = {"type": "expect_column_values_to_be_uniq", "kwargs": {"column": "depth"}}
    for damage in (
        lambda: edit(team, lambda suite: suite.pop("suite_parameters")),
        lambda: edit(
            team,
            lambda suite: suite.update(
                suite_parameters={"top": 9000}, expectations=[*suite["expectations"], wrong]
            ),
        ),
        lambda: edit(team, lambda suite: suite.update(expectations=[])),
        Path(team.folder / "expectations/wells/depths.json").unlink,
    ):
        damage()
        for gate in (by_object, by_path):
            with pytest.raises((UsageError, GateError), match=r"depth|nightly"):
                judge(gate, WELLS)
    with pytest.raises(UsageError, match="would pass anything"):
        kfm.Expectations(gx.Checkpoint(name="empty", validation_definitions=[]))


def test_a_suite_that_allows_an_empty_table_does_not_speak_for_the_others(team):
    path = team.folder / "checkpoints/nightly.json"
    team.context.suites.get("names").add_expectation(gxe.ExpectTableRowCountToBeBetween(min_value=0))
    no_rows = "the table has no rows to check"
    assert judge(kfm.Expectations(path), WELLS[:0]) == kfm.Verdict(False, no_rows, "reject")
    edit(team, lambda suite: suite["expectations"][0].update(severity="warning"))
    assert judge(kfm.Expectations(path), WELLS[:0]) == kfm.Verdict(False, f"warning: {no_rows}", "warn")


def test_a_misspelt_parameter_does_not_leave_the_suites_own_value_in_force(team):
    path = team.folder / "validation_definitions/deep.json"
    with pytest.raises(UsageError, match="uses the parameter tpo, and the suite's own value of top"):
        kfm.Expectations(path, parameters={"tpo": 10}).fingerprint()
    assert judge(kfm.Expectations(path, parameters={"top": 10, "for_another": 1}), WELLS).failed_rows == 1
