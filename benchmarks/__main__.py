"""`python -m benchmarks [NAMES...] [--quick]` prints the results as a Markdown table."""

import argparse
import os
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.measure import HEADER, Bench
from tests.servers import QUIET

# Each is a module with a function `rows`.
NAMES = (
    "operations",
    "watching",
    "steps",
    "ranges",
    "backfill",
    "tables",
    "locations",
    "lazy",
    "files",
    "ledgers",
    "idle",
    "ticks",
    "growth",
    "example",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, to see that it works")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no {', '.join(sorted(unknown))}. There is: {', '.join(NAMES)}")

    # No setting of the user's may send this work to their own ledger, store or collectors.
    for name in list(os.environ):
        if name.startswith(("KFM_", "OPENLINEAGE", "OTEL_", "DBOS", "AWS_", "PYTHONDONTWRITEBYTECODE")):
            del os.environ[name]
    os.environ.update(QUIET, PYTHONWARNINGS="ignore", KFM_QUIET_SECONDS="0")
    warnings.simplefilter("ignore")
    print(HEADER, flush=True)
    for name in arguments.names or NAMES:
        with tempfile.TemporaryDirectory(prefix="kfm-bench-") as folder:
            for row in import_module(f"benchmarks.{name}").rows(Bench(Path(folder), arguments.quick)):
                print(row, flush=True)
        # What one benchmark left for the disk to do must not slow the next.
        os.sync()


if __name__ == "__main__":
    main()
