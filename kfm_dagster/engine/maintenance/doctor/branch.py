"""Whether a branch can be used. It writes nothing in production."""

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor import Finding
from kfm_dagster.model.errors import KfmError


def check_branch(branch: Engine) -> Finding:
    try:
        with branch.without_new_ledger() as engine, engine.session():
            return Finding(
                "branch", "ok", f"The branch {branch.branch} can read production, and write its own."
            )
    except KfmError as error:
        return Finding("branch", "fault", str(error), "To check production itself, leave out the branch.")
