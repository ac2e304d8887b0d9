"""Python runs this at the start of each process that a test starts. `conftest.py` puts it on the path."""

import atexit
import gc
import os

# Otherwise half the time of a short process goes to collecting while it imports, and again as it exits.
gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)

if os.environ.get("TESTS_FORK_RUNS"):
    # Dagster's code server starts a new Python for each run, which takes longer than the run. With this, each
    # run still has its own process and loads the user's code, but finds the libraries imported.
    import multiprocessing

    _get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda how=None: _get_context("forkserver" if how == "spawn" else how)
    multiprocessing.set_forkserver_preload(
        [
            "dagster._grpc.server",
            "dagster._core.storage.event_log.sqlite.sqlite_event_log",
            "kfm_dagster.plugin.decorator",
            "kfm_dagster.plugin.jobs",
            "kfm_dagster.plugin.sensing.sensors",
            "kfm_dagster.ledger.postgres",
            "pandas",
            "pyarrow.parquet",
        ]
    )
