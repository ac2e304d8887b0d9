"""In random histories, an incremental asset has each batch once and in order, but for those rolled back."""

import os
import random
from itertools import count

import pytest

from tests.cli.shell import define, outcomes, run
from tests.over_time.test_batches import CHAIN, deliver


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
def test_no_batch_is_lost_or_merged_twice(lab, seed):
    draw, fresh = random.Random(seed), map("n{}".format, count())
    define(CHAIN)
    deliver(lab, last := "a")
    # What the log has, what waits for it, and what waits for the step before it.
    merged, tidied, waiting, barred = ["A"], [], [], []
    for step in [
        *draw.choices(["batch", "tidy", "log", "gc", "rollback"], [6, 3, 2, 1, 2], k=18),
        "tidy",
        "log",
    ]:
        if step == "gc":
            run("gc --keep-versions 2 --older-than 0 --yes")
        elif step == "rollback" and len(merged) > 1:
            run("rollback log --reason bad")
            barred.append(list(merged))
            merged.pop()
            deliver(lab, [last := next(fresh)], "batch tidy")
            tidied, waiting = [*tidied, *waiting, last.upper()], []
        elif step == "batch":
            deliver(lab, [last := draw.choice([each for each in "abc" if each != last])], "batch")
            waiting.append(last.upper())
        elif step == "tidy":
            run("materialize tidy")
            tidied, waiting = [*tidied, *waiting], []
        elif step == "log":
            run("materialize log")
            for each in tidied:
                # After a rollback, a batch may be the head's own, or give what was taken back.
                if each != merged[-1] and [*merged, each] not in barred:
                    merged.append(each)
            tidied = []
        assert lab.io.load("log") == merged
    assert set(outcomes("materialize").values()) == {"duplicate"}
    run("verify")
