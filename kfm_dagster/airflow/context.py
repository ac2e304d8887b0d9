"""What a body takes from Airflow: its context and its settings. Each counts, or is a doubt."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from airflow.configuration import conf as core_conf
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowNotFoundException, AirflowRuntimeError, ErrorType

from kfm_dagster.airflow import internals
from kfm_dagster.airflow.declaration import Declaration
from kfm_dagster.model.errors import Blocked
from kfm_dagster.model.flags import FORCE, REPLAY
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Slot
from kfm_dagster.versioning.reads.signs import texts_in
from kfm_dagster.versioning.reads.watch import current, note, paused
from kfm_dagster.versioning.uses import reading

# The parts of the context that are values.
VALUES = {
    *("ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz", "logical_date", "params", "run_id"),
    *("data_interval_start", "data_interval_end", "partition_key", "partition_date", "task_instance_key_str"),
    *("prev_data_interval_start_success", "prev_data_interval_end_success", "task_reschedule_count"),
    *("prev_start_date_success", "prev_end_date_success"),
}
# These lead only to Variables and Connections.
_WATCHED = {"var", "conn"}
_WHOLE = "context"
# How the name of a read of the context begins, if it is a value and if it is not.
OF_CONTEXT, UNSEEN = "context ", "Airflow's "
# The slot whose body is running on a branch, and may write nowhere else.
_on_a_branch: list[Slot] = []


def taken(declared: Declaration, given: Mapping[str, Any]) -> set[str]:
    """The names in the context that the function takes, and "context" if it may take any."""
    names = set(declared.parameters) & internals.KNOWN_CONTEXT_KEYS
    if declared.rest and (code := getattr(inspect.unwrap(declared.function), "__code__", None)):
        steps = [each.path[:1] for each in reading(code).uses if each.name == declared.rest]
        if all(each and each[0][0] == "[" for each in steps):
            names |= internals.KNOWN_CONTEXT_KEYS.intersection(each[0][1] for each in steps)
        else:
            names |= {_WHOLE, *internals.KNOWN_CONTEXT_KEYS.intersection(texts_in(code))}
    return names - given.keys()


def value(context: Mapping[str, Any], name: str) -> Any:
    found = dict.get(context, name) if isinstance(context, dict) else context.get(name)
    if name == "params" and found:
        return {key: item for key, item in found.items() if key not in (FORCE, REPLAY)}
    return getattr(found, "__wrapped__", found)


@paused()
def look_up(context: Mapping[str, Any], read: str) -> object:
    """A setting as it is now, by the name of its read. None if there is no such thing."""
    kind, _, name = read.partition(" ")
    try:
        match kind:
            case "variable":
                return internals.get_variable(name, False)
            case "variables":
                return sorted(internals.get_variable_keys(name[:-1] or None))
            case "connection":
                return _fields(internals.get_connection(name))
            case "option":
                section, _, key = name.rpartition(".")
                return conf.getsection(section) if key == "*" else conf.get(section, key, fallback=None)
    except AirflowNotFoundException:
        return None
    except AirflowRuntimeError as error:
        if error.error.error is not ErrorType.VARIABLE_NOT_FOUND:
            raise
        return None
    return value(context, name)


def _fields(connection: Any) -> dict[str, Any]:
    names = ("conn_type", "host", "schema", "login", "password", "port", "extra_dejson")
    return {name: getattr(connection, name) for name in names}


@contextmanager
def watching(context: Mapping[str, Any]) -> Iterator[None]:
    """Inside this, what a body or a gate asks of Airflow becomes one of its reads."""
    _install()
    spied: Any = _Context(context)
    with internals.set_current_context(spied):
        yield


@contextmanager
def without_connections(slot: Slot) -> Iterator[None]:
    """On a branch, a Connection leads to production, as a Dagster resource does."""
    _on_a_branch.append(slot)
    try:
        yield
    finally:
        _on_a_branch.pop()


def _refuse_on_a_branch(what: str) -> None:
    if _on_a_branch and current():
        raise Blocked(
            f"{_on_a_branch[-1]} is blocked on a branch, since its body {what}. If it writes nothing "
            "elsewhere, add read_only=True."
        )


def doubt(names: set[str]) -> None:
    """The running body was handed these parts of the context. We cannot see what it does with an object."""
    for name in names - VALUES - _WATCHED:
        note(Kind.OPAQUE, UNSEEN + name)


def doubt_after(tasks: Sequence[str]) -> None:
    """A plain task always runs, so it may have emptied the table that the running effect fills."""
    for name in tasks:
        note(Kind.OPAQUE, f"the work of the plain task {name} before it")


def _note(kind: Kind, name: str, found: object = None) -> None:
    """Call it from a function that the body, or a library on its behalf, has called."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals is globals():
        caller = caller.f_back
    if (watch := current()) and watch.callers(caller) is not None:
        watch.note(kind, name, found, caller)


class _Context(dict[str, Any]):
    """What `get_current_context` gives a body."""

    def _asked(self, name: str) -> None:
        if name in VALUES:
            _note(Kind.SETTING, OF_CONTEXT + name, value(self, name))
        elif name not in _WATCHED:
            _note(Kind.OPAQUE, UNSEEN + name)

    def __getitem__(self, name: str) -> Any:
        self._asked(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._asked(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._asked(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        self._asked(_WHOLE)
        return super().__iter__()

    def items(self) -> Any:
        self._asked(_WHOLE)
        return super().items()

    def values(self) -> Any:
        self._asked(_WHOLE)
        return super().values()


def _asks_for(read: str) -> None:
    if current():
        _note(Kind.SETTING, read, look_up({}, read))


def _watch_options(parser: Any) -> None:
    """Airflow asks for its own options all the time, so only those count that the body itself asks for."""
    get, getsection = parser.get, parser.getsection

    def asked(name: str) -> None:
        caller = sys._getframe(2)
        while caller.f_back and str(caller.f_globals.get("__name__")).endswith("configuration.parser"):
            caller = caller.f_back
        if (watch := current()) and watch.callers(caller) == []:
            watch.note(Kind.SETTING, f"option {name}", look_up({}, f"option {name}"), caller)

    def option(section: str, key: str, *args: Any, **kwargs: Any) -> Any:
        asked(f"{section}.{key}")
        return get(section, key, *args, **kwargs)

    def options(section: str, *args: Any, **kwargs: Any) -> Any:
        asked(f"{section}.*")
        return getsection(section, *args, **kwargs)

    parser.get, parser.getsection = option, options


@cache
def _install() -> None:
    _watch_options(conf)
    _watch_options(core_conf)

    def variable(key: str, deserialize_json: bool) -> Any:
        _asks_for(f"variable {key}")
        return paused()(internals.get_variable)(key, deserialize_json)

    def variable_keys(prefix: str | None = None) -> list[str]:
        _asks_for(f"variables {prefix or ''}*")
        return paused()(internals.get_variable_keys)(prefix)

    def set_variable(*args: Any, **kwargs: Any) -> None:
        _refuse_on_a_branch("sets a Variable")
        _note(Kind.WRITES, "")
        internals.set_variable(*args, **kwargs)

    def connection(conn_id: str) -> Any:
        _refuse_on_a_branch(f"gets the Connection {conn_id}")
        _asks_for(f"connection {conn_id}")
        return paused()(internals.get_connection)(conn_id)

    async def async_connection(conn_id: str) -> Any:
        _refuse_on_a_branch(f"gets the Connection {conn_id}")
        found = None
        try:
            return (found := await internals.async_get_connection(conn_id))
        finally:
            _note(Kind.SETTING, f"connection {conn_id}", found and _fields(found))

    internals.stand_in_for(internals.get_variable, variable)
    internals.stand_in_for(internals.get_variable_keys, variable_keys)
    internals.stand_in_for(internals.set_variable, set_variable)
    internals.stand_in_for(internals.get_connection, connection)
    internals.stand_in_for(internals.async_get_connection, async_connection)
