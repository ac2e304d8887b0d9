"""`python -m benchmarks.one_step ours|stock FOLDER`: all that a new process does for one trivial step."""

import sys
from pathlib import Path

import dagster as dg

from benchmarks.runs import instance_in, materialize, shown


def trivial():
    return 1


if __name__ == "__main__":
    side, folder = sys.argv[1], Path(sys.argv[2])
    with instance_in(folder / side) as instance:
        if side == "stock":
            materialize([dg.asset(trivial)], instance)
        else:
            import kfm_dagster as kfm

            asset = kfm.asset(source=kfm.Source(folder / "source.txt"))(trivial)
            result = materialize([asset], instance, kfm.IdempotentIOManager(home=folder / "home"))
            print(*shown(result, "kfm/outcome"))
