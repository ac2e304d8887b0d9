"""See that a table reaches a database whole, in spite of how Dagster's IO managers write it.

They drop a pandas index, replace a partition by deleting the rows that its `partition_expr` selects, and
insert by position into the table as it was first made. DuckDB then casts, and nothing is in a transaction.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dagster as dg

from kfm_dagster.model.errors import UsageError
from kfm_dagster.plugin import internals
from kfm_dagster.store.codecs import table_library

_GIVEN, _CAST = "kfm_given", "kfm_cast"
_MOST_DIGITS = 38


@contextmanager
def guarded(manager: object, output: dg.OutputContext, spec: dg.AssetSpec, value: Any) -> Iterator[Any]:
    """Gives the value to hand to the IO manager. DuckDB's table is checked before that, and after."""
    database, library = internals.database_of(manager, output), table_library(value)
    if database is None or not library:
        yield value
        return
    if spec.partitions_def and "partition_expr" not in spec.metadata:
        raise UsageError('Name the column that holds the partition: metadata={"partition_expr": "COLUMN"}.')
    value = _with_index(value) if library == "pandas" else value
    client, find_rows = database
    if type(client).__name__ != "DuckDbClient" or not len(value):
        yield value
        return
    from kfm_dagster.store.casts import changed_columns

    rows = find_rows()
    with client.connect(output, rows) as connection, connection:
        connection.register(_GIVEN, value)
        given = _types(connection, _GIVEN)
        connection.begin()
        order = _fit(connection, f"{rows.schema}.{rows.table}", given, spec)
        own = client.get_select_statement(rows._replace(schema="temp", table=_CAST))
        if strays := len(value) - len(connection.sql(own)):
            raise UsageError(
                f"By its partition_expr, {strays} of its {len(value)} rows are not in this partition, so "
                "the copy of another would delete them, or the next copy repeat them. Correct the rows or "
                "partition_expr. For time partitions it must give a date or a time in their zone, not text."
            )
        connection.commit()
    yield value[order] if order else value
    with client.connect(output, rows) as connection, connection:
        columns = (
            f"{_quoted(name)}{'::varchar' if kind.id == 'varchar' else ''} as {_quoted(name)}"
            for name, kind in given.items()
        )
        kept = connection.sql(client.get_select_statement(rows._replace(columns=list(columns)))).df()
    if changed := changed_columns(value, kept):
        raise _misfit(spec, f"has other values in {', '.join(changed)}")


def _with_index(table: Any) -> Any:
    """A named index, as `groupby` leaves, becomes columns."""
    named = [each for each in table.index.names if each is not None and each not in table.columns]
    return table.reset_index(named) if named else table


def _fit(connection: Any, table: str, given: Mapping[str, Any], spec: dg.AssetSpec) -> list[str] | None:
    """Make a view of the value in the table's types. Gives its columns in the table's order, if another."""
    import duckdb

    try:
        there = _types(connection, table)
    except duckdb.CatalogException:
        there = dict(given)
    names = {name.casefold(): name for name in given}
    if odd := names.keys() ^ {name.casefold() for name in there}:
        raise _misfit(spec, f"would not have the same columns: {', '.join(sorted(odd))}")
    kinds = {names[name.casefold()]: kind for name, kind in there.items()}
    changed = []
    for name, kind in kinds.items():
        if kind == given[name] or (kind.id != "null" and _survives(connection, name, given[name], kind)):
            continue
        if (wider := _wider(kind, given[name])) is None:
            changed.append(f"{name} ({given[name].id.upper()} into {kind.id.upper()})")
            continue
        connection.execute(f"alter table {table} alter {_quoted(name)} type {wider}")
        kinds[name] = wider
    if changed:
        raise _misfit(spec, f"would have other values in {', '.join(changed)}")
    casts = ", ".join(f"{_quoted(name)}::{kind} as {_quoted(name)}" for name, kind in kinds.items())
    connection.execute(f"create or replace temp view {_CAST} as select {casts} from {_GIVEN}")
    return None if list(kinds) == list(given) else list(kinds)


def _types(connection: Any, table: str) -> dict[str, Any]:
    found = connection.sql(f"from {table}")
    return dict(zip(found.columns, found.types, strict=True))


def _survives(connection: Any, name: str, given: Any, kind: Any) -> bool:
    """Whether each value is the same after a cast to the table's type and back. Nanoseconds do not count."""
    given = "timestamp" if given.id == "timestamp_ns" else given
    value = f"{_quoted(name)}::{given}"
    differs = f"try_cast(try_cast({value} as {kind}) as {given}) is distinct from {value}"
    return not connection.sql(f"select 1 from {_GIVEN} where {differs} limit 1").fetchall()


def _wider(kind: Any, given: Any) -> str | None:
    """DuckDB takes these types from the first values that it sees. A wider one changes none of them."""
    if kind.id == "null":
        return str(given)
    if kind.id == given.id == "enum":
        return "varchar"
    if kind.id == given.id == "decimal":
        sizes = [dict(each.children) for each in (kind, given)]
        scale = max(each["scale"] for each in sizes)
        digits = scale + max(each["precision"] - each["scale"] for each in sizes)
        return f"decimal({digits}, {scale})" if digits <= _MOST_DIGITS else None
    return None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _misfit(spec: dg.AssetSpec, how: str) -> UsageError:
    return UsageError(
        f"The table there has other columns or types, so it {how}. Alter that table, or drop it and give "
        f"every partition the same types. Then fill it again: kfm materialize {spec.key.to_user_string()} "
        "--force."
    )
