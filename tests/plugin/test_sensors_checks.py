"""The sensor does not undo the block of a check that Dagster runs."""

from pathlib import Path

import dagster as dg

import kfm_dagster as kfm
from tests.plugin.ticks import Watch


def test_readers_wait_while_a_plain_assets_blocking_check_fails(lab):
    @dg.asset(check_specs=[dg.AssetCheckSpec("small", asset="fines", blocking=True)])
    def fines():
        yield dg.Output(number := int(Path("in.txt").read_text()))
        yield dg.AssetCheckResult(passed=number < 5)

    bills = kfm.asset(name="bills")(lambda fines: fines)
    watch = Watch(lab, [fines, bills], [bills])
    for number, started in ((9, []), (1, ["bills"])):
        lab.write("in.txt", str(number))
        lab.run(fines, ok=number < 5)
        assert watch.step() == started
        assert started or "failed the blocking check small" in watch.said
