"""`kfm --branch NAME diff`, as text and as Markdown. Both say the same, in the same order."""

import re
from collections.abc import Callable, Iterator, Sequence

import click

from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.branches.diff import Column, Comparison, DatasetDiff, GateDiff, PartitionDiff, Rows
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.names import counted

# Sets a user's text apart from our own.
Quote = Callable[[str], str]

_HEADERS = ("Dataset", "Partitions", "Rows added", "Rows removed", "Rows changed", "Columns", "Gates")
_MOST_LISTED, _MOST_NAMED, _LONGEST_TEXT = 20, 8, 300
# GitHub refuses a comment of more than 65,536 characters.
_LONGEST_COMMENT = 60_000
_SAME = "It has no result that differs from production's."
_NOT_COMPARED = {
    "failed": "failed or is blocked on the branch.",
    "stale": "is out of date on the branch, so it is not compared. Materialize the branch again.",
    "untried": "does not run on a branch, so what the change does to it is unknown.",
}


def show(
    workspace: Workspace, dataset: str | None, partition: str | None, key: Sequence[str], form: str
) -> None:
    engine, name = workspace.engine, None if dataset is None else workspace.dataset(dataset)
    assert isinstance(engine, BranchEngine)
    if name and partition is not None:
        workspace.slot(name, partition)
    definitions = workspace.project.definitions()
    plans = [plan for each in workspace.quick_plans().values() for plan in each]
    compared = Comparison(branch=engine, definitions=definitions, plans=plans, key=key, partition=partition)
    found = compared.datasets(name)
    if form == "json":
        print_json({"branch": engine.branch, "datasets": found})
    elif form == "markdown":
        click.echo(_markdown(engine.branch, found), nl=False)
    else:
        _print_text(engine.branch, found)


def _print_text(branch: str, found: Sequence[DatasetDiff]) -> None:
    say(f"The branch {branch}, compared with production:")
    print_table(_HEADERS, (_row(each, verbatim) for each in found), empty=_SAME)
    for each in found:
        if lines := list(_lines(each, str)):
            say(verbatim("\n".join(["", each.dataset, *(f"  {_one_line(line)}" for line in lines)])))


def _markdown(branch: str, found: Sequence[DatasetDiff]) -> str:
    """It fits into a comment on a pull request, and no user's text in it is taken for markup."""
    parts = [f"### The branch {_code(branch)}, compared with production\n"]
    if not found:
        return f"{parts[0]}\n{_SAME}\n"
    rows = [_HEADERS, ("---", "---", "---:", "---:", "---:", "---", "---"), *(_row(e, _code) for e in found)]
    parts += [f"| {' | '.join(row)} |" for row in rows]
    for each in found:
        if lines := list(_lines(each, _code)):
            parts += [f"\n#### {_code(each.dataset)}\n", *(f"- {line}" for line in lines)]
    size = 0
    for at, part in enumerate(parts):
        if (size := size + len(part) + 1) > _LONGEST_COMMENT:
            parts[at:] = ["\nThe rest is left out, so that this fits into a comment. `--json` has it all."]
            break
    return "\n".join(parts) + "\n"


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _code(text: str) -> str:
    """Inside code, a site makes no link, mention or emoji of it either."""
    text = _one_line(text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT))
    if text.strip() and not re.search(r"[`|\\]", text):
        return f"`{text}`"
    return "<code>" + re.sub(r"[^\w ]|_", lambda found: f"&#{ord(found[0])};", text) + "</code>"


def _row(found: DatasetDiff, quote: Quote) -> tuple[str, ...]:
    rows, gates = found.rows, found.gates
    verdicts = _counts(
        rejected=sum(each.rejected for each in gates),
        held=sum(each.held for each in gates),
        warned=sum(each.warned for each in gates),
    )
    return (
        quote(found.dataset),
        _counts(**{str(name): count for name, count in found.partitions.items()}),
        *([f"{each:,}" for each in (rows.added, rows.removed, rows.changed)] if rows else [""] * 3),
        _counts(added=found.columns.added, removed=found.columns.removed, retyped=found.columns.changed),
        verdicts or ("passed" if gates else ""),
    )


def _counts(**counts: int) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _lines(found: DatasetDiff, quote: Quote) -> Iterator[str]:
    if found.counts_only:
        yield "It is protected or held, so only counts are shown."
    for old, new in found.labels:
        yield f"Its label goes from {old or 'none'} to {new or 'none'}."
    if found.not_compared:
        yield f"Not compared, for lost or unreadable bytes: {counted(found.not_compared, 'partition')}."
    yield from _first([_column(each, quote) for each in found.schema], "column")
    for gate in found.gates:
        yield from _gate(gate, quote)
    differing = (each for each in found.details if each.change != "unchanged" or each.refused)
    yield from _first([_partition(each, quote) for each in differing], "partition")


def _first(lines: Sequence[str], noun: str) -> Iterator[str]:
    yield from lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        yield f"And {counted(len(lines) - _MOST_LISTED, f'more {noun}')}."


def _column(column: Column, quote: Quote) -> str:
    if column.old and column.new:
        return f"Column {quote(column.name)} went from {quote(column.old)} to {quote(column.new)}."
    if column.new:
        return f"Column {quote(column.name)} was added, as {quote(column.new)}."
    return f"Column {quote(column.name)} was removed."


def _gate(gate: GateDiff, quote: Quote) -> Iterator[str]:
    verdicts = _counts(passed=gate.passed, warned=gate.warned, held=gate.held, rejected=gate.rejected)
    before = f" In production, {gate.failed_in_production:,} failed." if gate.failed_in_production else ""
    yield f"Gate {quote(gate.gate)}: {verdicts}.{before}"
    said = [
        f"Gate {quote(gate.gate)}{f' on {quote(partition)}' if partition else ''} says: {quote(message)}"
        for partition, message in gate.messages
        if message
    ]
    yield from _first(said, "message")


def _partition(found: PartitionDiff, quote: Quote) -> str:
    name = f"Partition {quote(found.partition)}" if found.partition else "It"
    if found.change in _NOT_COMPARED:
        return f"{name} {_NOT_COMPARED[found.change]}"
    verb = {"added": "is new", "changed": "changed", "removed": "is gone", "unchanged": "is the same"}
    said = [f"{name} {verb[found.change]}{f', and is {found.refused}' if found.refused else ''}."]
    if (rows := found.rows) and rows != Rows():
        by = f", matched by {', '.join(map(quote, found.matched_by))}" if found.matched_by else ""
        said.append(f"Rows{by}: {_counts(added=rows.added, removed=rows.removed, changed=rows.changed)}.")
    if columns := [f"{quote(name)} ({count:,})" for name, count in (found.changed_columns or {}).items()]:
        said.append(
            f"Changed in: {', '.join(columns[:_MOST_NAMED])}{', ...' * (len(columns) > _MOST_NAMED)}."
        )
    for what, keys in (found.keys or {}).items():
        said += [f"First {what}: {', '.join(quote(', '.join(each)) for each in keys)}."] if keys else []
    return " ".join([*said, *map(quote, found.differences)])
