"""Reading DAG files with Airflow's own loader, so that commands see what its scheduler sees."""

import logging
from pathlib import Path

from airflow.dag_processing.dagbag import BundleDagBag
from airflow.sdk import DAG
from structlog.testing import capture_logs

from kfm_dagster.model.errors import UsageError


def load_dags(path: Path) -> list[DAG]:
    """Those of a file or a folder. One bad file fails all, or its datasets would pass for dropped ones."""
    path, before = path.resolve(), logging.root.manager.disable
    # Importing Airflow has set up a worker's log, which would bury what a command says.
    logging.root.setLevel(logging.WARNING)
    logging.disable()
    try:
        with capture_logs():
            bag = BundleDagBag(path, bundle_path=path if path.is_dir() else path.parent, load_op_links=False)
    finally:
        logging.disable(before)
    for file, error in sorted(bag.import_errors.items()):
        raise UsageError(f"Loading {file} failed.\n{error.strip()}")
    return [bag.dags[name] for name in sorted(bag.dags)]
