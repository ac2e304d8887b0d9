"""The headers that a web source is asked with. Their values are read when they are used, and never shown."""

import re
from collections.abc import Mapping

from kfm_dagster.model.errors import SourceError, UsageError
from kfm_dagster.outbox.sinks.secret import Secret, reveal

# These would make the server send something other than the whole file as it is now.
_OURS = re.compile(r"accept-encoding|range|if-.*", re.IGNORECASE)


class Headers:
    # A body that names its source must not get these in its code version.
    __kfm_opaque__ = True

    def __init__(self, given: Mapping[str, Secret]) -> None:
        if not isinstance(given, Mapping):
            raise UsageError('A source\'s headers are a mapping, such as {"X-Api-Key": dg.EnvVar("KEY")}.')
        for name, value in given.items():
            if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise UsageError("A header's name is one word, such as X-Api-Key, with no colon or value.")
            if _OURS.fullmatch(name):
                raise UsageError(f"A source cannot have the header {name}, since it needs the whole file.")
            if not isinstance(value, str) and not hasattr(value, "get_value"):
                raise UsageError(
                    f"The header {name} must be text or a dg.EnvVar, not {type(value).__name__}."
                )
        self._given = dict(given)

    def revealed(self, source: str) -> dict[str, str]:
        try:
            found = {name: reveal(each, f"its header {name}").strip() for name, each in self._given.items()}
        except UsageError as error:
            raise SourceError(f"The source {source} cannot be read: {error}") from None
        for name, value in found.items():
            if not (value.isascii() and value.isprintable()):
                raise SourceError(
                    f"The source {source} cannot be read: its header {name} holds a line break, or "
                    "a character that is not ASCII. Correct its value."
                )
        return found
