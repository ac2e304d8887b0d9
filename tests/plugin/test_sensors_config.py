"""Runs that nobody configures by hand carry on the config that was given for the head."""

import enum
import os

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import configs
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.config_records import GIVEN
from kfm_dagster.plugin.steps import config as step_config
from tests.cli.shell import define, outcomes, run
from tests.lab import SILENT
from tests.plugin.test_sensors import LETTERS, RANGES, drop, files_settle_at_once, reader  # noqa: F401
from tests.plugin.ticks import Watch


class Kind(enum.Enum):
    FOREST = "forest"
    BOOSTED = "boosted"


def model_of(depth_by_default=3, decorator=kfm.asset, **options):
    class Settings(dg.Config):
        trees: int = 10
        depth: int = depth_by_default
        kind: Kind = Kind.FOREST
        place: str = "here"
        password: str = ""

    @decorator(**options)
    def model(raw, config: Settings):
        if config.trees < 0:
            raise ValueError
        return {"raw": raw, **config.model_dump(mode="json")}

    return model


def built(lab, *fields, partition=None):
    value = lab.io.load("model", partition)
    return [value[each] for each in fields]


def forget_dagster(lab):
    lab.instance = dg.DagsterInstance.ephemeral()


@pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])
def test_a_new_file_gets_the_config_that_was_given_for_the_head(lab, decorator):
    drop(lab, "1")
    assets = [reader("in/{revision}.txt"), model_of(decorator=decorator)]
    lab.run(*assets, config={"model": {"trees": 500, "kind": "BOOSTED"}})
    for name in "23":
        forget_dagster(lab)
        drop(lab, name)
        Watch(lab, assets).settle()
        assert built(lab, "raw", "trees", "kind") == [name, 500, "boosted"]
    lab.run(*assets)
    drop(lab, "4")
    Watch(lab, assets).settle()
    assert built(lab, "raw", "trees") == ["4", 10]


def test_a_default_that_was_only_written_out_follows_the_code(lab):
    drop(lab, "1")
    raw = reader("in/{revision}.txt")
    lab.run(raw, model_of(), config={"model": {"trees": 500, "depth": 3, "kind": "FOREST"}})
    drop(lab, "2")
    [request] = (watch := Watch(lab, [raw, model_of(depth_by_default=5)])).tick()
    assert request.run_config == {"ops": {"model": {"config": {"trees": 500}}}}
    watch.launch(request)
    assert built(lab, "trees", "depth") == [500, 5]


def test_the_sensors_own_config_wins_field_by_field(lab):
    drop(lab, "1")
    lab.run(
        *(assets := [reader("in/{revision}.txt"), model_of()]), config={"model": {"trees": 500, "depth": 4}}
    )
    drop(lab, "2")
    Watch(lab, assets, run_config={"ops": {"model": {"config": {"depth": 9}}}}).settle()
    assert built(lab, "raw", "trees", "depth") == ["2", 500, 9]


def run_job(lab, assets, config):
    job = dg.define_asset_job("train", config=config)
    defs = dg.Definitions(assets=assets, jobs=[job], resources={"io_manager": lab.io})
    defs.resolve_job_def("train").execute_in_process(instance=lab.instance, run_config=SILENT)


def test_a_jobs_own_config_is_carried_on_and_a_variable_stays_a_name(lab, monkeypatch):
    monkeypatch.setenv("PLACE", "a-private-place")
    drop(lab, "1")
    assets = [reader("in/{revision}.txt"), model_of()]
    given = {"trees": 500, "place": {"env": "PLACE"}, "password": {"env": "PLACE"}}
    run_job(lab, assets, {"ops": {"model": {"config": given}}})
    drop(lab, "2")
    [request] = (watch := Watch(lab, assets)).tick()
    assert request.run_config == {"ops": {"model": {"config": given}}}
    watch.launch(request)
    assert built(lab, "raw", "trees", "password") == ["2", 500, "a-private-place"]


@pytest.mark.parametrize(
    ("field", "secret"),
    [("password", "hunter2"), ("place", "postgresql://me:hunter2@db/x"), ("place", "hunter2-in-a-variable")],
)
def test_a_secret_that_was_given_as_text_is_never_repeated_or_replaced_by_a_default(
    lab, monkeypatch, field, secret
):
    monkeypatch.setenv("ACCESS", "hunter2-in-a-variable")
    drop(lab, "1")
    assets = [reader("in/{revision}.txt"), model_of()]
    run_job(lab, assets, {"ops": {"model": {"config": {"trees": 500, field: secret}}}})
    drop(lab, "2")
    watch = Watch(lab, assets)
    assert watch.settle() == ["raw"]
    assert watch.failed
    assert f"model was given {field} as text" in watch.said
    assert "hunter2" not in watch.said
    Watch(lab, assets, run_config={"ops": {"model": {"config": {field: {"env": "ACCESS"}}}}}).settle()
    assert built(lab, "raw", "trees") == ["2", 500]


def test_each_partition_keeps_its_own_and_a_new_one_takes_its_neighbours(lab):
    drop(lab, "a_1", "b_1", "c_1")
    assets = [reader(**RANGES), model_of(**RANGES)]
    lab.run(*assets, partition="a")
    lab.run(*assets, span=("b", "c"), config={"model": {"trees": 500}})
    drop(lab, "a_2", "b_2", "c_2", "d_1")
    assert Watch(lab, assets).settle() == ["model+raw[a]", "model+raw[b..d]"]
    assert [built(lab, "trees", partition=each) for each in "abcd"] == [[10], [500], [500], [500]]


@pytest.mark.parametrize("given", [{"a": {"place": "a"}}, {"a": {"trees": 1}, "b": {"trees": 2}}])
def test_config_that_belongs_to_one_partition_is_not_handed_to_a_new_one(lab, given):
    drop(lab, *(f"{each}_1" for each in given))
    assets = [reader(partitions_def=LETTERS), model_of(partitions_def=LETTERS)]
    for partition, config in given.items():
        lab.run(*assets, partition=partition, config={"model": config})
    drop(lab, "a_2", "c_1")
    watch = Watch(lab, assets)
    assert watch.settle() == ["model+raw[a]", "raw[c]"]
    assert watch.failed
    assert "model[c] is new" in watch.said


def test_a_failed_first_run_is_repeated_with_its_config(lab, monkeypatch):
    class Trees(dg.Config):
        trees: int = 10

    @kfm.asset(source=kfm.Source("in/1.txt"))
    def model(config: Trees):
        return config.trees / int(os.environ["PARTS"])

    drop(lab, "1")
    monkeypatch.setenv("PARTS", "0")
    lab.run(model, config={"model": {"trees": 500}}, ok=False)
    monkeypatch.setenv("PARTS", "1")
    assert (Watch(lab, [model]).settle(), lab.io.load("model")) == (["model"], 500)


def test_a_failed_experiment_is_neither_carried_on_nor_covered_up(lab):
    drop(lab, "1")
    lab.run(*(assets := [reader("in/{revision}.txt"), model_of()]), config={"model": {"trees": 500}})
    lab.run(*assets, config={"model": {"trees": -1}}, ok=False)
    watch = Watch(lab, assets)
    assert watch.settle() == []
    assert "failed with another config" in watch.said
    drop(lab, "2")
    watch.settle()
    assert built(lab, "raw", "trees") == ["2", 500]


def test_a_resources_config_is_carried_on_and_reaches_no_other_asset(lab):
    class Trainer(dg.ConfigurableResource):
        trees: int = 10

    def trained(name):
        @kfm.asset(name=name, source=kfm.Source("in/{revision}.txt"), volatile=False, read_only=True)
        def model(step: kfm.Step, trainer: Trainer):
            return [step.source.read_text(), trainer.trees]

        return model

    drop(lab, "1")
    watch = Watch(lab, [trained("big"), trained("small")], resources={"trainer": Trainer()})
    watch.settle()
    watch.repository.get_implicit_global_asset_job_def().execute_in_process(
        asset_selection=[dg.AssetKey("big")],
        run_config={"resources": {"trainer": {"config": {"trees": 500}}}, **SILENT},
    )
    drop(lab, "2")
    watch.settle()
    assert [lab.io.load(each) for each in ("big", "small")] == [["2", 500], ["2", 10]]


@pytest.mark.parametrize("run_is_known", [True, False])
def test_a_head_whose_record_does_not_say_what_was_given_keeps_its_config_too(lab, monkeypatch, run_is_known):
    drop(lab, "1")
    with monkeypatch.context() as released:
        released.setattr(step_config, "GIVEN", "trees")
        released.setattr(step_config, "given_to", lambda _: 500)
        lab.run(*(assets := [reader("in/{revision}.txt"), model_of()]), config={"model": {"trees": 500}})
    assert GIVEN not in configs.of(lab.engine, versions.operation(lab.engine, lab.state("model").head))
    if not run_is_known:
        forget_dagster(lab)
    drop(lab, "2")
    Watch(lab, assets).settle()
    assert built(lab, "raw", "trees") == ["2", 500]


def test_materialize_and_plan_carry_it_on_unless_their_config_names_the_op(lab):
    define("""
        class Trees(dg.Config):
            trees: int = 10

        keys = dg.DynamicPartitionsDefinition(name="keys")

        @kfm.asset(source=kfm.Source("in/{partition}_{revision}.txt"), partitions_def=keys)
        def model(step: kfm.Step, config: Trees):
            return [step.source.read_text(), config.trees]
    """)
    lab.write("big.yaml", "ops: {model: {config: {trees: 500}}}")
    lab.write("defaults.yaml", "ops: {model: {}}")
    drop(lab, "a_1", "b_1")
    run("materialize")
    run("materialize --partition b --config big.yaml")
    run("plan --check")
    assert set(outcomes("materialize").values()) == {"duplicate"}
    drop(lab, "a_2", "b_2", "c_1")
    run("materialize")
    assert [lab.io.load("model", each) for each in "abc"] == [["a_2", 10], ["b_2", 500], ["c_1", 500]]
    assert set(outcomes("replay model").values()) == {"replayed"}
    run("materialize --config defaults.yaml")
    assert [lab.io.load("model", each)[1] for each in "abc"] == [10, 10, 10]


@pytest.mark.parametrize(("label", "trees"), [("public", 500), ("restricted", None)])
def test_protected_datas_config_that_dagster_never_saw_is_not_put_into_its_ui(lab, label, trees):
    governance = kfm.Governance(care_label=label, license="CC0-1.0", steward="Office")
    assets = [reader("in/{revision}.txt"), model_of(governance=governance, description="A model.")]
    drop(lab, "1")
    lab.run(*assets, config={"model": {"trees": 500}})
    drop(lab, "2")
    with dg.instance_for_test() as lab.instance:
        [request] = Watch(lab, assets).tick()
    assert request.run_config == ({"ops": {"model": {"config": {"trees": trees}}}} if trees else {})
    assert len(request.asset_selection) == (2 if trees else 1)


@pytest.mark.parametrize(("given", "raw"), [({}, "2"), ({"trees": 500}, "1")])
def test_a_lost_record_stops_only_what_had_config_of_its_own(lab, given, raw):
    drop(lab, "1")
    lab.run(*(assets := [reader("in/{revision}.txt"), model_of()]), config={"model": given})
    forget_dagster(lab)
    for record in lab.engine.home.rglob("config/*.json"):
        record.unlink()
    drop(lab, "2")
    watch = Watch(lab, assets)
    watch.settle()
    assert (built(lab, "raw"), "missing from the store" in watch.said) == ([raw], bool(given))
