"""Commands inside messages.

A message is written, and often stored, before anyone knows how its reader calls `kfm`. So the reader's own
options go in when it is shown. Users' text inside a message is set apart, and stays as it is.
"""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

# They decide for production, keep house there, or hand its data and its standing to others.
FOR_PRODUCTION = (
    *("rollback", "freeze", "unfreeze", "override", "takedown", "purge"),
    *("checkout", "export", "slo", "gate", "outbox", "places", "verify", "restore", "gc"),
)
# Unicode's marks for embedded text. They are invisible, and they nest.
_OPEN, _CLOSE = "\u2068", "\u2069"
_PARTS = re.compile(
    rf"(?P<open>{_OPEN})|(?P<close>{_CLOSE})"
    # A partition key, in a slot's name or as an argument.
    rf"|(?<=\w)\[[^\[\]\n{_OPEN}{_CLOSE}]*\]|--partition '[^'{_OPEN}{_CLOSE}]*'"
    rf"|(?<![^\s`(])kfm (?=(?P<verb>[a-z]+)\b)"
)
# One word as shlex.quote writes it. Unquoted, it ends in punctuation only if an option follows.
WORD = r"""(?:(?:'[^']*'|"'")+|[\w@%+=:,./-]+(?= --)|[\w@%+=:,./-]*[\w@%+=/-])"""
_RUNS = re.compile(
    rf"(?<![^\s`(])kfm (?P<run>materialize|replay)\b(?: (?!--)(?P<dataset>{WORD}))?"
    rf"(?: --partition(?P<range>-range)? (?P<keys>{WORD}))?(?P<force> --force)?|{_PARTS.pattern}"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCommand:
    """A `kfm materialize` or `kfm replay`. `span` is its first and last partition."""

    dataset: str | None = None
    span: tuple[str, str] | None = None
    replay: bool = False
    force: bool = False


def verbatim(text: str) -> str:
    """A user's text, ready to go into a message: nothing in it will be taken for one of our commands."""
    return f"{_OPEN}{text}{_CLOSE}" if "kfm " in text else text


def with_runs_as(message: str, words: Callable[[RunCommand], str | None]) -> str:
    """The message with other `words` for each command that starts runs. None leaves one as it is."""
    depth = 0

    def shown(part: re.Match[str]) -> str:
        nonlocal depth
        depth = max(depth + bool(part["open"]) - bool(part["close"]), 0)
        if depth or not part["run"]:
            return part[0]
        dataset, keys = (part[name] and shlex.split(part[name])[0] for name in ("dataset", "keys"))
        first, _, last = keys.partition("...") if part["range"] else (keys, "", keys)
        asked = RunCommand(
            dataset=dataset,
            span=(first, last) if keys else None,
            replay=part["run"] == "replay",
            force=bool(part["force"]),
        )
        return words(asked) or part[0]

    return _RUNS.sub(shown, message)


def as_called(
    message: str,
    options: Sequence[str],
    verbs: Collection[str],
    more: Mapping[str, Sequence[str]] | None = None,
) -> str:
    """The message as it is shown, with `options` before the verb of each of our commands.

    Some verbs get `more`.
    """
    depth, more = 0, more or {}

    def shown(part: re.Match[str]) -> str:
        nonlocal depth
        if part["open"] or part["close"]:
            depth = depth + 1 if part["open"] else max(depth - 1, 0)
            return ""
        if depth or part["verb"] not in verbs:
            return part[0]
        return shlex.join(["kfm", *options, *more.get(part["verb"], ())]) + " "

    return _PARTS.sub(shown, message) if "kfm " in message else message
