"""Statements that every step runs: compiled once by SQLAlchemy, and then handed straight to the driver.

SQLAlchemy's own way to the driver takes several times as long as SQLite takes to answer. Values pass as they
are, so only columns of plain text, numbers and bytes may be used here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

Parameters = Mapping[str, Any]
Rows = list[tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class _Compiled:
    """`lists` names the items of each list. `order` is None if the driver takes parameters by name."""

    text: str
    constants: Parameters
    lists: Mapping[str, Sequence[str]]
    order: Sequence[str] | None


def bound(connection: sa.Connection, statement: sa.ClauseElement, parameters: Parameters) -> tuple[str, Any]:
    """The driver's text and parameters. Make `statement` only once, since the cache goes by its identity."""
    shape = tuple([(name, len(each) if type(each) is list else None) for name, each in parameters.items()])
    compiled = _compiled(connection.dialect, statement, shape)
    values = {**compiled.constants, **parameters}
    for name, items in compiled.lists.items():
        values.update(zip(items, values.pop(name), strict=True))
    return compiled.text, values if compiled.order is None else tuple([values[n] for n in compiled.order])


@lru_cache(maxsize=256)
def _compiled(dialect: sa.Dialect, statement: Any, shape: tuple[tuple[str, int | None], ...]) -> _Compiled:
    sample = {name: None if length is None else [None] * length for name, length in shape}
    state = statement.compile(dialect=dialect, column_keys=list(sample)).construct_expanded_state(sample)
    lists = {name: items for name, items in state.parameter_expansion.items() if name in sample}
    return _Compiled(state.statement, state.parameters, lists, state.positiontup)


def run(connection: sa.Connection, text: str, parameters: Any = None) -> Rows:
    """Listeners hear of it, errors are wrapped and a broken connection is dropped, as SQLAlchemy would."""
    driver, dialect = connection.connection.dbapi_connection, connection.dialect
    assert driver
    try:
        cursor = driver.cursor()
        for listener in connection.dispatch.before_cursor_execute:
            listener(connection, cursor, text, parameters or (), None, False)
        cursor.execute(text, *([] if parameters is None else [parameters]))
        return list(cursor.fetchall()) if cursor.description else []
    except dialect.loaded_dbapi.Error as error:
        if lost := dialect.is_disconnect(error, driver, None):
            connection.invalidate(error)
        raise sa.exc.DBAPIError.instance(
            text, None, error, dialect.loaded_dbapi.Error, True, connection_invalidated=lost, dialect=dialect
        ) from error
    except Exception:
        raise
    except BaseException as error:
        # After a signal, nobody knows how much of the statement was run.
        connection.invalidate(error)
        raise
