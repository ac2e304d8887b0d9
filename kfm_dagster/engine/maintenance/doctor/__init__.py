"""The checks behind `kfm doctor`. None creates a ledger or a store, or sends an announcement."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    part: str
    status: Literal["ok", "note", "fault"]
    message: str
    fix: str | None = None


def nearest(path: Path) -> Path:
    """The path, or if it is yet to be made, the folder that it would be made under."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))
