"""What a user's own codec is."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Codec(Protocol):
    """Stores values of your own kind, each as one file.

    A file is read only by the code that wrote it. To keep files readable through edits, give the codec a
    `version` attribute, and change that whenever the format changes.
    """

    @property
    def name(self) -> str:
        """The name that the ledger keeps: letters, digits and underscores."""

    @property
    def suffix(self) -> str:
        """How the file's name ends, such as ".tif"."""

    def accepts(self, value: Any) -> bool: ...

    def write(self, value: Any, path: Path) -> None:
        """Write the value to this new file. Equal values should give equal bytes."""

    def read(self, path: Path) -> Any: ...
