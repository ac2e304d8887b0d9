"""`python -m benchmarks [NAMES...] [--quick]` prints the results as a Markdown table."""

import argparse
import os
import sys
import tempfile
import time
import traceback
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.measure import HEADER, Bench
from tests.servers import QUIET

# Each is a module with a function `rows`.
NAMES = (
    "operations",
    "tables",
    "backfill",
    "idle",
    "ticks",
    "growth",
    "locations",
    "steps",
    "watching",
    "ranges",
    "example",
    "files",
    "lazy",
    "ledgers",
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
    if failed := [name for name in arguments.names or NAMES if not _measured(name, quick=arguments.quick)]:
        raise SystemExit(f"These groups failed: {', '.join(failed)}")


def _measured(name: str, *, quick: bool) -> bool:
    """Only rows go to the standard output. A group that fails stops no other."""
    started = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="kfm-bench-") as folder:
            for row in import_module(f"benchmarks.{name}").rows(Bench(Path(folder), quick)):
                print(row, flush=True)
    except Exception:
        traceback.print_exc()
        print(f"| The rest of the group `{name}` | | | | | | **failed** |", flush=True)
        return False
    finally:
        # What one benchmark left for the disk to do must not slow the next.
        os.sync()
        print(f"{name} took {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    return True


if __name__ == "__main__":
    main()
