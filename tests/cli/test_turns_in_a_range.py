"""What `kfm materialize` says of a range in which one partition has more batches than another."""

import pytest

from tests.cli.shell import define, deliver, outcomes


@pytest.mark.usefixtures("lab")
def test_a_partition_that_had_fewer_turns_is_not_called_a_duplicate():
    define("""
    shops = dg.StaticPartitionsDefinition(["n", "s"])

    @kfm.asset(source=kfm.Source("in/{partition}_{revision}.csv"), partitions_def=shops)
    def book(step: kfm.Step):
        return [*(step.previous or []), step.source.name]
    """)
    for name in ("n_1", "n_2", "s_1"):
        deliver(name, 1)
    assert outcomes("materialize") == {"book[n]": "published", "book[s]": "published"}
