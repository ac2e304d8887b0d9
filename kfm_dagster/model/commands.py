"""Commands inside messages.

A message is written, and often stored, before anyone knows how its reader calls `kfm`. So the reader's own
options go in when it is shown. Users' text inside a message is set apart, and stays as it is.
"""

import re
import shlex
from collections.abc import Collection, Sequence

# Unicode's marks for embedded text. They are invisible, and they nest.
_OPEN, _CLOSE = "\u2068", "\u2069"
_PARTS = re.compile(
    rf"(?P<open>{_OPEN})|(?P<close>{_CLOSE})"
    # A partition key, in a slot's name or as an argument.
    rf"|(?<=\w)\[[^\[\]\n{_OPEN}{_CLOSE}]*\]|--partition '[^'{_OPEN}{_CLOSE}]*'"
    rf"|(?<![^\s`(])kfm (?=(?P<verb>[a-z]+)\b)"
)


def verbatim(text: str) -> str:
    """A user's text, ready to go into a message: nothing in it will be taken for one of our commands."""
    return f"{_OPEN}{text}{_CLOSE}" if "kfm " in text else text


def as_called(message: str, options: Sequence[str], verbs: Collection[str]) -> str:
    """The message as it is shown, with `options` before the verb of each of our commands."""
    depth, program = 0, shlex.join(["kfm", *options])

    def shown(part: re.Match[str]) -> str:
        nonlocal depth
        if part["open"] or part["close"]:
            depth = depth + 1 if part["open"] else max(depth - 1, 0)
            return ""
        return f"{program} " if part["verb"] in verbs and not depth else part[0]

    return _PARTS.sub(shown, message) if "kfm " in message else message
