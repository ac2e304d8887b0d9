"""How large a source's file may be, and how long its download may take."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kfm_dagster.model.errors import SourceError, UsageError
from kfm_dagster.sources.base import Stage, Staged

# A web server can go on sending for ever. A file or an object has an end.
WEB_BYTES = 16 << 30
WEB_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Limits:
    max_bytes: float | None = None
    max_seconds: float = WEB_SECONDS

    def __post_init__(self) -> None:
        size = math.inf if self.max_bytes is None else self.max_bytes
        for name, value in (("max_bytes", size), ("max_seconds", self.max_seconds)):
            if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
                raise UsageError(f"A source's {name} must be a number above 0, not {value!r}.")

    def check(self, size: int, shown: str, *, web: bool) -> None:
        most = self.max_bytes or (WEB_BYTES if web else math.inf)
        if size > most:
            raise SourceError(
                f"The source {shown} is larger than {most:,.0f} bytes. If that is right, raise its max_bytes."
            )

    def counting(self, stage: Stage[Staged], shown: str, *, web: bool = False) -> Stage[Staged]:
        """The same stage, which fails as soon as it is given too much."""

        def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
            size = 0
            for chunk in chunks:
                self.check(size := size + len(chunk), shown, web=web)
                yield chunk

        return lambda chunks, name: stage(counted(chunks), name)


DEFAULT = Limits()
