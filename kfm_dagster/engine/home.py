"""Where the default home is: in the project's folder, wherever a command or a run is started."""

import inspect
import logging
import traceback
from itertools import dropwhile, takewhile
from pathlib import Path
from types import FrameType

from kfm_dagster.model.errors import UsageError
from kfm_dagster.versioning.project import MARKERS, installed

NAME = ".kfm"
_FRAMEWORKS = ("kfm_dagster", "dagster", "airflow", "pydantic")


def calling_project() -> Path:
    """The project of the file that is making an IO manager, as it is imported or when Dagster calls it.

    For any other caller, such as a notebook or a test function, it is that of the working directory.
    """
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    frames = list(dropwhile(_is_framework, stack))
    own = list(
        takewhile(lambda each: not _is_framework(each) and not installed(each.f_code.co_filename), frames)
    )
    file = own[0].f_globals.get("__file__") if own else None
    defining = any(each.f_code.co_name == "<module>" for each in own) or any(
        map(_is_framework, frames[len(own) :][:1])
    )
    return project_at(Path(file).resolve().parent if file and defining else Path.cwd())


def calling_entry() -> str | None:
    """The file that Dagster or `kfm` is loading, or the script that runs, whose code makes an IO manager."""
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    frames = takewhile(lambda each: not _is_framework(each), dropwhile(_is_framework, stack))
    files = [name for each in frames if Path(name := each.f_code.co_filename).is_file()]
    # A project may be installed as a package.
    own = [each for each in files if not installed(each)] or files[:1]
    return str(Path(own[-1]).resolve()) if own else None


def _is_framework(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORKS


def project_at(start: Path) -> Path:
    """The nearest folder that has a home in use. Failing that, the one with the definitions, or the root."""
    above = [start, *start.parents]
    outside = [each for each in above if not (each / "__init__.py").exists()]
    root = next((each for each in above if any((each / name).exists() for name in MARKERS)), None)
    defines = next((each for each in outside if (each / "definitions.py").exists()), None)
    within = above[: above.index(root or defines or outside[0]) + 1]
    used = (each for each in within if _in_use(each / NAME))
    return next(used, defines if defines and defines in within else within[-1])


def default_home(project: Path) -> Path:
    """A home in the working directory may be the project's own, from when that was the default."""
    home, here = project / NAME, Path.cwd() / NAME
    if _in_use(here) and here.resolve() != home.resolve():
        if not _in_use(home):
            raise UsageError(
                f"The project's home would be {home}, but there is one at {here}. If that is this project's, "
                f"move it there or set KFM_HOME={here}. If not, start in {project}. Nothing was done."
            )
        logging.getLogger("kfm_dagster").warning(
            "The project's home is %s. The one at %s is not used.", home, here
        )
    return home


def _in_use(home: Path) -> bool:
    """Any command makes an empty ledger, so that says nothing."""
    return any((home / name).exists() for name in ("store", "events.jsonl", "openlineage.jsonl"))
