"""The IO manager by itself, and beside other IO managers."""

import dagster as dg
import pandas as pd
import pytest
from dagster_aws.s3 import S3Resource

import kfm_dagster as kfm
from tests import servers
from tests.lab import SILENT, Lab


def test_a_plain_asset_always_runs_and_is_announced_only_when_its_bytes_change(each_lab):
    outcomes = [each_lab.run(constant(n)).outcomes["a"] for n in (1, 1, 2)]
    assert outcomes == ["published", "unchanged", "published"]
    assert len(each_lab.events()) == 2


def constant(value, name="a", **options):
    return dg.asset(name=name, **options)(lambda: value)


@dg.op(out=dg.DynamicOut())
def spread():
    for n in (1, 2):
        yield dg.DynamicOutput((n, {n}), mapping_key=str(n))


@dg.op
def first(pair):
    return pair[0]


@dg.op
def add(numbers, a):
    return sum(numbers) + a


@dg.graph_asset
def summed(a):
    return add(spread().map(first).collect(), a)


@dg.multi_asset(outs={"x": dg.AssetOut(), "y": dg.AssetOut()})
def pair(summed):
    return summed, pd.DataFrame({"n": [summed]})


@dg.asset_check(asset="y")
def has_rows(y):
    return dg.AssetCheckResult(passed=len(y) == 1)


def test_it_can_be_a_projects_default(lab):
    run = lab.run(constant(10), summed, pair, has_rows)
    assert run.outcomes == dict.fromkeys(["a", "summed", "x", "y"], "published")
    assert (lab.io.load("x"), run.checks["has_rows"].passed) == (13, True)
    definitions = dg.Definitions([constant(10), summed, pair], resources={"io_manager": lab.io})
    assert definitions.load_asset_value("x") == 13


def test_it_serves_a_job_of_ops(lab):
    @dg.job(resource_defs={"io_manager": lab.io})
    def job():
        add(spread().map(first).collect(), dg.op(name="five")(lambda: 5)())

    assert job.execute_in_process(run_config=SILENT).output_for_node("add") == 8


def test_it_takes_the_contexts_that_tests_build(lab):
    lab.io.handle_output(dg.build_output_context(asset_key="a"), [1])
    assert lab.io.load_input(dg.build_input_context(asset_key="a")) == [1]


def multiprocess_job():
    plus = kfm.asset(name="plus")(lambda a: a + 1)
    resources = {"io_manager": kfm.IdempotentIOManager(home=dg.EnvVar("TEST_HOME"))}
    definitions = dg.Definitions([constant(1), plus], jobs=[dg.define_asset_job("all")], resources=resources)
    return definitions.resolve_job_def("all")


def test_keys_agree_between_the_multiprocess_and_in_process_executors(lab, monkeypatch):
    monkeypatch.setenv("TEST_HOME", str(lab.engine.home))
    monkeypatch.setenv("PYTHONPATH", str(servers.ROOT), prepend=":")
    with dg.instance_for_test() as instance:
        assert dg.execute_job(dg.reconstructable(multiprocess_job), instance, run_config=SILENT).success
    [_, again] = multiprocess_job().execute_in_process(run_config=SILENT).get_asset_materialization_events()
    assert again.materialization.metadata["kfm/outcome"].value == "duplicate"


def test_settings_come_from_the_environment(lab, monkeypatch):
    monkeypatch.setenv("KFM_HOME", "elsewhere")
    monkeypatch.setenv("KFM_STORE_URL", "bytes")
    dg.materialize([constant(1)], resources={"io_manager": kfm.IdempotentIOManager()}, run_config=SILENT)
    assert (lab.folder / "elsewhere/ledger.db").exists()
    assert (lab.folder / "bytes/private").is_dir()
    assert kfm.IdempotentIOManager(home=dg.EnvVar("KFM_HOME")).load("a") == 1


def test_source_and_store_on_s3_through_dagsters_resource(tmp_path, s3, minio, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers.QUIET["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("TEST_ENDPOINT", minio)
    resource = S3Resource(endpoint_url=dg.EnvVar("TEST_ENDPOINT"))
    lab = Lab(tmp_path, store_url=f"s3://{bucket}/store", s3=resource)

    @kfm.asset(source=kfm.Source(f"s3://{bucket}/in/v{{revision}}"))
    def raw(step: kfm.Step):
        return step.source.read_text()

    s3.put_object(Bucket=bucket, Key="in/v1", Body=b"one")
    assert [lab.run(raw).outcomes["raw"] for _ in range(2)] == ["published", "duplicate"]
    assert lab.io.load("raw") == "one"
    assert lab.engine.s3_client().meta.config.retries["total_max_attempts"] == 1


@pytest.fixture
def other(lab):
    return {"other": dg.FilesystemIOManager(base_dir=str(lab.folder / "other"))}


@pytest.mark.parametrize("how", [{"ins": {"a": dg.AssetIn()}}, {"deps": ["a"]}])
def test_an_upstream_stored_elsewhere_counts_by_its_materialization(lab, other, how):
    up, down = (
        constant(1, io_manager_key="other", code_version="1"),
        kfm.asset(name="down", **how)(lambda **_: 0),
    )
    lab.run(up, down, resources=other)
    assert lab.run(up, down, selection=[down], resources=other).outcomes == {"down": "duplicate"}
    assert lab.run(up, down, resources=other).outcomes == {"down": "unchanged"}


def test_an_upstream_stored_elsewhere_counts_by_a_version_that_its_author_gave(lab, other):
    def up(version):
        return constant(dg.Output(version, data_version=dg.DataVersion(version)), io_manager_key="other")

    down = kfm.asset(name="down")(lambda a: a)
    outcomes = [lab.run(up(version), down, resources=other).outcomes["down"] for version in "112"]
    assert outcomes == ["published", "duplicate", "published"]


def test_an_observed_upstream_counts_by_its_version_and_one_with_none_makes_the_asset_volatile(lab):
    down = kfm.asset(name="down", deps=["outside"])(lambda: 0)
    assert [lab.run(down).attempts[0].body_ran for _ in range(2)] == [True, True]
    ran = []
    for version in "112":
        lab.instance.report_runless_asset_event(
            dg.AssetObservation("outside", tags={"dagster/data_version": version})
        )
        ran.append(lab.run(down).attempts[0].body_ran)
    assert ran == [True, False, True]


def test_a_dependency_counts_by_its_checksum_only_while_it_is_stored_here(lab):
    down = kfm.asset(name="down", deps=["a"])(lambda: 0)
    lab.run(constant(1), down)
    assert lab.run(constant(1), down).outcomes["down"] == "duplicate"
    writes_by_itself = constant(dg.MaterializeResult())
    assert [lab.run(writes_by_itself, down).outcomes["down"] for _ in range(2)] == ["unchanged"] * 2


def test_another_io_manager_still_sees_the_inputs_type(lab):
    class Typed(dg.IOManager):
        def handle_output(self, context, obj): ...

        def load_input(self, context):
            return context.dagster_type.typing_type()

    @kfm.asset
    def down(a: pd.DataFrame):
        return type(a).__name__

    lab.run(constant(1, io_manager_key="typed"), down, resources={"typed": Typed()})
    assert lab.io.load("down") == "DataFrame"


@pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])
def test_values_of_the_replaced_io_manager_are_read_until_they_are_published_here(tmp_path, decorator):
    old = dg.FilesystemIOManager(base_dir=str(tmp_path / "old"))
    lab, letters = Lab(tmp_path, fallback=old), dg.StaticPartitionsDefinition(["x", "y"])
    for key in "xy":
        lab.run(constant("old", partitions_def=letters), partition=key, resources={"io_manager": old})
    up, down = constant("new", partitions_def=letters), decorator(name="down")(lambda a: a)
    lab.run(up, down, selection=[down])
    assert lab.io.load("down") == {"x": "old", "y": "old"}
    lab.run(up, partition="y")
    lab.run(up, down, selection=[down])
    assert lab.io.load("down") == {"x": "old", "y": "new"}


def test_an_input_manager_gets_values_and_its_reader_follows_the_head(lab):
    class Tenfold(kfm.IdempotentIOManager):
        def load_input(self, context):
            return 10 * super().load_input(context)

    down = kfm.asset(name="down", ins={"a": dg.AssetIn(input_manager_key="tenfold")})(lambda a: a)
    resources = {"tenfold": Tenfold(home=lab.engine.home)}
    lab.run(constant(1), down, resources=resources)
    # Another instance, so that this one does not hear of the new head.
    Lab(lab.folder).run(constant(2))
    lab.run(constant(2), down, selection=[down], resources=resources)
    assert lab.io.load("down") == 20
