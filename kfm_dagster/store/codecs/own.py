"""A user's codec, held to the same promises as ours."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kfm_dagster.model.codec import Codec
from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.reads import Kind
from kfm_dagster.store.codecs import Out, Unreadable, file
from kfm_dagster.store.copies import held_by
from kfm_dagster.versioning import code_version
from kfm_dagster.versioning.reads.watch import note

# The ledger has `own:NAME:VERSION` as the codec.
PREFIX = "own:"


@dataclass(frozen=True)
class OwnCodec:
    codec: Codec

    @cached_property
    def code(self) -> str:
        """A digest of its code and settings, which all that it writes or reads depends on."""
        parts: list[Any] = [self.codec.accepts, self.codec.write, self.codec.read]
        return sha256(" ".join(map(code_version, parts)))

    @property
    def stored_name(self) -> str:
        version = getattr(self.codec, "version", None)
        return f"{PREFIX}{self.codec.name}:{self.code[-12:] if version is None else version}"

    @property
    def file_name(self) -> str:
        return f"data{self.codec.suffix}"

    def write(self, value: Any, out: Out) -> None:
        note(Kind.CODEC, self.codec.name)
        with out.room() as folder:
            self.codec.write(value, path := folder / self.file_name)
            if list(folder.iterdir()) != [path] or not path.is_file():
                raise NotStorable(
                    f"The codec {self.codec.name} must write one file, at the path that it is given. "
                    "For several files, return the Path of a folder."
                )
            file.write(path, out)
            if not _comes_back(value, self.codec.read(path)):
                raise NotStorable(
                    f"The codec {self.codec.name} read back something other than the "
                    f"{type(value).__name__} that it wrote. Make its `read` undo its `write`."
                )

    def load(self, path: Path) -> Any:
        note(Kind.CODEC, self.codec.name)
        return held_by(self.codec.read(path), path)


class OwnCodecs:
    def __init__(self, codecs: Iterable[Codec] = ()) -> None:
        if not isinstance(codecs, list | tuple):
            raise UsageError("codecs= takes a list. Write codecs=[...].")
        self._named: dict[str, OwnCodec] = {}
        for each in codecs:
            if isinstance(each, type) or not isinstance(each, Codec):
                raise UsageError(
                    f"{getattr(each, '__name__', type(each).__name__)} is not a codec. Give an object with "
                    "`name`, `suffix`, `accepts(value)`, `write(value, path)` and `read(path)`."
                )
            if not re.fullmatch(r"\w{1,64}", str(each.name), re.ASCII) or each.name in self._named:
                raise UsageError(
                    f"{each.name!r} cannot name a codec. "
                    "Use letters, digits and underscores, and give each codec a name of its own."
                )
            if not re.fullmatch(r"\.[A-Za-z0-9]{1,12}(\.(gz|bz2|xz|zst))?", str(each.suffix)):
                raise UsageError(f'The suffix of the codec {each.name} must be like ".tif" or ".csv.gz".')
            self._named[each.name] = OwnCodec(each)

    def accepting(self, value: Any) -> OwnCodec | None:
        """None stands for an effect, and a Path for its file, whatever a codec would accept."""
        if value is None or isinstance(value, Path):
            return None
        return next((each for each in self._named.values() if each.codec.accepts(value)), None)

    def code(self, name: str) -> str | None:
        return self._named[name].code if name in self._named else None

    def reading(self, stored_name: str) -> OwnCodec:
        name, _, version = stored_name.removeprefix(PREFIX).partition(":")
        if (found := self._named.get(name)) is None:
            raise Unreadable(f"the codec {name} wrote it. Add that to IdempotentIOManager(codecs=[...]).")
        if found.stored_name != stored_name:
            raise Unreadable(
                f"the codec {name} has changed since it wrote this. Materialize its asset again, or if the "
                f'format is still the same, give the codec the attribute version = "{version}".'
            )
        return found


def _comes_back(value: Any, back: Any) -> bool:
    """An object that cannot say what it equals is taken on trust, if its type is right."""
    from kfm_dagster.store.compare import is_storable, same_value

    if type(back) is not type(value):
        return False
    if is_storable(value):
        return same_value(value, back)
    with suppress(TypeError, ValueError):
        has_equality = any("__eq__" in vars(each) for each in type(value).__mro__[:-1])
        return not has_equality or bool(value == back) or same_value(value, back)
    return True
