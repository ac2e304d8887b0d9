"""gc keeps each batch that has yet to reach an incremental asset."""

from tests.cli.shell import define, run
from tests.over_time.test_batches import CHAIN, deliver

GC = "gc --keep-versions 1 --older-than 0 --yes"


def test_batches_that_wait_before_an_asset_on_the_way_stay_until_it_has_had_them(lab):
    define(CHAIN)
    deliver(lab, "a")
    deliver(lab, "bcde", "batch")
    run(GC)
    run("materialize")
    assert lab.io.load("log") == list("ABCDE")
    run(GC)
    assert "was removed by kfm gc" in run("get batch --sequence 2 --output second", code=1)


def test_the_batches_of_a_partition_that_is_new_to_a_fan_in_stay(lab):
    code = """
    @kfm.asset(source=kfm.Source("{partition}.txt"), partitions_def=dg.StaticPartitionsDefinition(["x"]))
    def batch(step: kfm.Step):
        return step.source.read_text()

    @kfm.asset
    def log(step: kfm.Step, batch: dict):
        return [*(step.previous or []), batch.get("y")]
    """
    define(code)
    lab.write("x.txt", "x")
    run("materialize")
    define(code.replace('["x"]', '["x", "y"]'))
    for each in "abc":
        lab.write("y.txt", each)
        run("materialize batch")
    run(GC)
    run("materialize")
    assert lab.io.load("log") == [None, "a", "b", "c"]
