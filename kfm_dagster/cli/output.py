"""Printing for people and for programs. Names and reasons are users' text, so they are never markup."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import click
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from kfm_dagster.model.commands import FOR_PRODUCTION, as_called, verbatim

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A pipe has no width, and a wrapped name cannot be searched for.
_UNWRAPPED = 100_000
_NO_DEFINITIONS = {"init", "demo"}
# The JSON fields that hold only a user's names or data. So does a gate's message, and a person's reason.
_USERS_FIELDS = {"dataset", "dataset_id", "partition", "who", "subject", "uri", "output", "body", "keys"}
_USERS_BESIDE = {"message": "gate", "reason": "who"}


def pasteable(message: str) -> str:
    """The message with the user's `-f FILE` and `--branch NAME` in each of our commands."""
    if "kfm " not in message:
        return message
    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    file = None if root.invoked_subcommand in _NO_DEFINITIONS else root.params.get("file")
    verbs = set(root.command.list_commands(root)) - _NO_DEFINITIONS
    branch = ["--branch", root.params["branch"]] if root.params.get("branch") else []
    # A workspace of DAGs names Airflow's commands for those that only Airflow can carry out.
    message = root.obj.worded(message) if hasattr(root.obj, "worded") else message
    on_branch = dict.fromkeys(verbs.difference(FOR_PRODUCTION), branch)
    return as_called(message, ["-f", str(file)] if file else [], verbs, on_branch)


def printable(message: str) -> str:
    """The message as a terminal gets it: pasteable, and with control characters spelt out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], pasteable(message))


def say(text: str = "") -> None:
    click.echo(printable(text))


def print_json(data: Any) -> None:
    click.echo(json.dumps(_with_commands(to_jsonable_python(data)), indent=2))


def _with_commands(data: Any, *, users: bool = False) -> Any:
    if isinstance(data, dict):
        return {
            name: _with_commands(
                each, users=users or name in _USERS_FIELDS or _USERS_BESIDE.get(name) in data
            )
            for name, each in data.items()
        }
    if isinstance(data, list):
        return [_with_commands(each, users=users) for each in data]
    return pasteable(verbatim(data) if users else data) if isinstance(data, str) else data


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    if not table.row_count:
        say(empty)
        return
    Console(width=None if Console().is_terminal else _UNWRAPPED).print(table)


def progress(items: Sequence[T], what: str) -> Iterator[T]:
    """The items, with a progress bar on a terminal's standard error."""
    console = Console(stderr=True)
    yield from track(
        items,
        printable(what).replace("[", r"\["),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def short(checksum: str | None) -> str:
    return checksum.partition(":")[2][:12] if checksum else ""


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%SZ")
    return "" if value is None else str(value)
