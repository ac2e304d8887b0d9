"""Make an engine from a manager's settings and the `KFM_` variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.home import default_home
from kfm_dagster.model.errors import UsageError

# The settings that a variable gives, if the manager does not. Each variable is KFM_ and the name in capitals.
FROM_VARIABLES = ("home", "ledger_url", "store_url", "public_url", "workers_share", "branch")


def engine_from(
    project: Path, given: Mapping[str, str], environment: Mapping[str, str], **rest: Any
) -> Engine:
    """`given` has those of `FROM_VARIABLES` that the manager states. `rest` goes to the engine as it is."""
    found = {name: given.get(name) or environment.get(f"KFM_{name.upper()}", "") for name in FROM_VARIABLES}
    if (shared := found["workers_share"]) not in ("", "host", "disk"):
        raise UsageError(f'workers_share or KFM_WORKERS_SHARE must be "host" or "disk", not {shared!r}.')
    # With the default home, all other relative paths start at the project too.
    folder = None if found["home"] or project == Path.cwd() else project
    production = Engine(
        home=Path(found["home"]).expanduser().absolute() if found["home"] else default_home(project),
        folder=folder,
        ledger_url=_within(folder, found["ledger_url"], "sqlite:///"),
        store_url=_within(folder, found["store_url"]),
        public_url=_within(folder, found["public_url"]) or None,
        workers_share=shared,
        branch_ledger_url=_within(folder, environment.get("KFM_BRANCH_LEDGER_URL", ""), "sqlite:///"),
        branch_store_url=_within(folder, environment.get("KFM_BRANCH_STORE_URL", "")),
        **rest,
    )
    if not found["branch"]:
        return production
    from kfm_dagster.engine.branches.engine import BranchEngine

    return BranchEngine.of(production, found["branch"])


def _within(folder: Path | None, url: str, scheme: str = "") -> str:
    path = url.removeprefix(scheme)
    return f"{scheme}{folder / Path(path).expanduser()}" if folder and path and "://" not in path else url
