"""A blocking check also judges outside a run, and the planner knows when it must be asked again."""

import dagster as dg
import pytest

from tests.lab import SILENT

CHECKED = """
class Limits(dg.ConfigurableResource):
    most: int

RESOURCES = {"limits": Limits(most=50)}

class Slack(dg.Config):
    by: int = 0

def modest(n):
    return kfm.Verdict(n < 30, "it is large", "hold")

@kfm.asset(gates=[modest])
def it(seed):
    return seed

@kfm.asset(source=kfm.Source("banned.txt", quiet_seconds=0))
def zbanned(step: kfm.Step):
    return int(step.source.read_text())

@dg.asset_check(asset=it, blocking=True, additional_ins={"zbanned": dg.AssetIn("zbanned")})
def allowed(it, zbanned, limits: Limits, config: Slack):
    return dg.AssetCheckResult(passed=it >= 0 and it <= limits.most + config.by and it != zbanned)
"""


@pytest.fixture
def checked(project):
    project.write({"banned.txt": "13"})
    project.define(CHECKED)
    project.edit('kfm.Source("seed.txt")', 'kfm.Source("seed.txt", quiet_seconds=0)')
    assert set(project.outcomes().values()) == {"published"}
    return project


def test_a_rejection_blocks_promotion_and_the_run_config_reaches_the_check(checked):
    checked.kfm("gate")
    checked.write({"seed.txt": "13"})
    assert (checked.outcomes(code=1)["it"], checked.value()) == ("rejected", 10)
    assert (checked.plan()["blocked_by"], checked.tick()) == ("rejection", [])
    assert "allowed" in checked.kfm("gate", code=1)
    checked.edit("most=50", "most=5")
    checked.write({"seed.txt": "8", "run.yaml": "ops: {it_allowed: {config: {by: 10}}}"})
    assert checked.outcomes("materialize --config run.yaml")["it"] == "published"
    assert checked.plan()["action"] == "current"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("definitions.py", "it >= 0", "it >= 11"),
        ("definitions.py", "most=50", "most=9"),
        ("definitions.py", "by: int = 0", "by: int = -45"),
        ("banned.txt", "13", "10"),
    ],
    ids=["code", "resource", "config", "input"],
)
def test_a_change_to_a_check_judges_the_head_again_without_its_body(checked, name, old, new):
    assert checked.plan()["action"] == "current"
    checked.edit(old, new, name)
    checked.outcomes("materialize zbanned")
    assert (checked.plan()["action"], checked.tick()) == ("check", ["it"])
    [ending] = checked.kfm("materialize it --json", code=1)
    assert (ending["outcome"], ending["body_ran"]) == ("rejected", False)
    checked.kfm("gate", code=1)


def test_neither_an_approval_nor_a_rollback_gets_past_it(checked):
    checked.write({"seed.txt": "20"})
    checked.outcomes()
    checked.write({"seed.txt": "40"})
    assert checked.outcomes(code=1)["it"] == "held"
    checked.edit("it >= 0", "it == 20")
    assert "allowed" in checked.kfm("approve it --reason Fine --yes", code=1)
    assert "allowed" in checked.kfm("rollback it --reason Bad", code=1)
    assert checked.value() == 20
    checked.edit("it == 20", "it >= 0")
    assert checked.outcomes(code=1)["it"] == "held"
    checked.kfm("approve it --reason Fine --yes")
    assert checked.value() == 40


def test_a_function_that_checks_two_assets_works_with_commands_and_sensors(project):
    project.define(
        """
        @kfm.asset
        def it(seed):
            return seed

        @kfm.asset
        def twin(seed):
            return seed

        @dg.multi_asset_check(
            specs=[dg.AssetCheckSpec("equal", asset=each, blocking=True) for each in ("it", "twin")],
            ins={"it": dg.AssetIn("it"), "twin": dg.AssetIn("twin")},
        )
        def equal(it, twin):
            for each in ("it", "twin"):
                yield dg.AssetCheckResult(passed=it == twin, asset_key=each, check_name="equal")
        """
    )
    project.edit('kfm.Source("seed.txt")', 'kfm.Source("seed.txt", quiet_seconds=0)')
    for number in (10, 20):
        project.write({"seed.txt": str(number)})
        project.outcomes()
        assert (project.value("it"), project.value("twin")) == (number, number)
    # The sensor's run has one of the two assets, and Dagster cannot run half of the function there.
    project.edit("def twin(seed):\n    return seed", "def twin(seed):\n    return seed + 1")
    definitions = project.definitions()
    repository = definitions.get_repository_def()
    resources = {"io_manager": definitions.resources["io_manager"]}
    with dg.build_sensor_context(project.instance, repository_def=repository, resources=resources) as context:
        [request] = repository.get_sensor_def("kfm_sources").evaluate_tick(context).run_requests
    job = definitions.resolve_implicit_global_asset_job_def().get_subset(
        asset_selection=set(request.asset_selection), asset_check_selection=set(request.asset_check_keys)
    )
    assert not job.execute_in_process(SILENT, raise_on_error=False).success
    assert (project.plan("twin")["blocked_by"], project.value("twin")) == ("rejection", 20)


def test_a_command_asks_the_gates_of_every_output_and_keeps_dagsters_metadata(project):
    project.define(
        """
        @kfm.multi_asset(outs={"a": dg.AssetOut(), "it": dg.AssetOut()}, gates={"it": [lambda n: n > 0]})
        def pair(seed):
            metadata = {"count": dg.MetadataValue.int(1), "schema": dg.TableSchema([dg.TableColumn("n")])}
            return dg.Output(seed, "a", metadata=metadata), dg.Output(seed, "it")
        """
    )
    project.edit('kfm.Source("seed.txt")', 'kfm.Source("seed.txt", quiet_seconds=0)')
    project.outcomes()
    assert project.outcomes() == dict.fromkeys(["seed", "a", "it"], "duplicate")
    project.edit("n > 0", "n > 99")
    assert project.outcomes(code=1)["it"] == "rejected"
