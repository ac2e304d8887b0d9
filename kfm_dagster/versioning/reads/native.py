"""Spies on libraries that open files and connections in compiled code, where Python raises no event.

Most wrap the private helper through which the library passes every path, so a from-import is seen too.
"""

import glob
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import urlsplit

import wrapt

from kfm_dagster.model.reads import Kind
from kfm_dagster.versioning.reads.files import DATABASES
from kfm_dagster.versioning.reads.hooks import Handler, spy
from kfm_dagster.versioning.reads.signs import QUOTED, WRITING_SQL
from kfm_dagster.versioning.reads.watch import Sureness, Watch, current
from kfm_dagster.versioning.walk import SPIES_ON

_WRITER = re.compile(r"_?(get_write|write|sink|to_|save|dump|export)")
_WITH_SIDECARS = (".shp", ".tab", ".tif", ".tiff")


@cache
def install() -> None:
    for module, hook in _HOOKS.items():
        wrapt.register_post_import_hook(hook, module)


def _path(watch: Watch, frame: FrameType, given: Any = None, *_: Any, **named: Any) -> None:
    given = named.get("path", given)
    if isinstance(given, str | os.PathLike) and (callers := watch.callers(frame)) is not None:
        writes = any(map(_WRITER.match, callers)) or frame.f_locals.get("mode") in ("w", "w+", "a", "x")
        # The own code may have called compiled code that writes, which leaves no frame.
        _named(watch, frame, os.fsdecode(given), Sureness.READ if callers else Sureness.NAMED, writes=writes)


def _named(watch: Watch, frame: FrameType, text: str, sureness: Sureness, *, writes: bool = False) -> None:
    text = text.removeprefix("file://").removeprefix("zip://")
    if "://" in text:
        watch.note(Kind.NETWORK, text.split("/")[2].rpartition("@")[2], None, frame)
        if writes:
            watch.note(Kind.WRITES, "", None, frame)
        return
    path = os.path.abspath(os.path.expanduser(text))
    if writes:
        watch.write(path)
    elif os.path.isdir(path) or (re.search(r"[*?\[]", text) and not os.path.exists(path)):
        watch.read(Kind.FILES, path, sureness, frame)
    else:
        watch.read(Kind.FILE, path, sureness, frame)
        if path.lower().endswith(_WITH_SIDECARS) and path not in watch.written:
            watch.read(Kind.FILES, f"{glob.escape(path.rpartition('.')[0])}.*", Sureness.NAMED, frame)


def _everywhere(name: str) -> Callable[[ModuleType], None]:
    """Spy on a helper in each of the library's modules that has imported it."""

    def hook(imported: ModuleType) -> None:
        package = imported.__name__.partition(".")[0]
        for module in [each for key, each in list(sys.modules.items()) if key.partition(".")[0] == package]:
            if name in vars(module) and not hasattr(vars(module)[name], SPIES_ON):
                spy(module, name, _path)

    return hook


def _member(dotted: str, handler: Handler) -> Callable[[ModuleType], None]:
    def hook(module: ModuleType) -> None:
        owner, _, name = dotted.rpartition(".")
        if hasattr(holder := getattr(module, owner, module), name):
            spy(holder, name, handler)

    return hook


def _h5py(
    watch: Watch, frame: FrameType, _: Any, name: Any = None, mode: str = "r", *__: Any, **___: Any
) -> None:
    if isinstance(name, str | os.PathLike) and watch.callers(frame) is not None:
        _named(watch, frame, os.fsdecode(name), Sureness.READ, writes=mode != "r")


def _httpx(watch: Watch, frame: FrameType, _: Any, request: Any, **__: Any) -> None:
    watch.note(Kind.NETWORK, request.url.host, None, frame)
    if request.method not in ("GET", "HEAD"):
        watch.note(Kind.WRITES, "", None, frame)


def _server(watch: Watch, frame: FrameType, *_: Any, **__: Any) -> None:
    if watch.callers(frame) is not None:
        watch.note(Kind.DATABASE, "server", None, frame)


def _sqlalchemy(module: ModuleType) -> None:
    def executes(connection: Any, _: Any, statement: str, *__: Any) -> None:
        watch, frame, url = current(), sys._getframe(1), connection.engine.url
        if watch is None or watch.callers(frame) is None:
            return
        if url.get_backend_name() not in ("sqlite", "duckdb"):
            watch.note(Kind.DATABASE, "server", None, frame)
        elif url.database not in (None, "", ":memory:") and watch.counts(
            path := os.path.abspath(url.database)
        ):
            watch.database(path, frame)
        else:
            return
        if WRITING_SQL.search(statement):
            watch.note(Kind.WRITES, "", None, frame)

    module.event.listen(module.engine.Engine, "before_cursor_execute", executes)


def _duckdb(module: ModuleType) -> None:
    spy(module, "connect", _duckdb_connect)
    for owner in (module, module.DuckDBPyConnection):
        for name in dir(owner):
            if re.fullmatch(r"sql|query|execute|executemany|from_(query|csv_auto|parquet)|read_\w+", name):
                setattr(owner, name, _in_callers_scope(getattr(owner, name), is_query="read_" not in name))


def _duckdb_connect(watch: Watch, frame: FrameType, database: Any = "", *_: Any, **__: Any) -> None:
    if (name := str(database)) and name[0] != ":" and watch.callers(frame) is not None:
        remote = urlsplit(name).scheme
        watch.database(os.path.abspath(name), frame) if not remote else _server(watch, frame)


def _in_callers_scope(original: Callable[..., Any], *, is_query: bool) -> Callable[..., Any]:
    """DuckDB finds a query's tables among its caller's variables, so the call is made in their sight."""
    call = compile("__kfm_call__[0](*__kfm_call__[1], **__kfm_call__[2])", "<duckdb>", "eval")

    @wraps(original)
    def spied(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if (watch := current()) and watch.callers(frame) is not None:
            _duckdb_texts(watch, frame, [*args, *kwargs.values()], is_query=is_query)
        return eval(call, frame.f_globals, {**frame.f_locals, "__kfm_call__": (original, args, kwargs)})

    setattr(spied, SPIES_ON, original)
    return spied


def _duckdb_texts(watch: Watch, frame: FrameType, arguments: list[Any], *, is_query: bool) -> None:
    flat = (
        item for each in arguments for item in (each[:1000] if isinstance(each, list | tuple) else [each])
    )
    texts = [os.fsdecode(each) for each in flat if isinstance(each, str | os.PathLike)]
    query = texts.pop(0) if is_query and texts and " " in texts[0] else ""
    bare = re.findall(r"(?i)\b(?:from|join)\s+([\w/-]+\.(?:csv|parquet|json))\b", query)
    for text in {*texts, *bare, *QUOTED.findall(query)}:
        if text.endswith(DATABASES):
            watch.database(os.path.abspath(text), frame)
        elif "://" in text and not re.search(
            r"(?i)\b(from|join|to|attach|read_\w+\()\s*\[?['\"?$]", query or "to '"
        ):
            continue
        elif re.search(r"\w/|\.\w", text) and len(text) < 1024 and "\n" not in text:
            _named(watch, frame, text, Sureness.NAMED)
    if re.search(r"(?i)\battach\b.*\btype\s+(postgres|mysql)|\b(postgres|mysql)_(scan|query)", query):
        _server(watch, frame)
    if clock := re.search(r"(?i)\b(current_date|current_timestamp|today\(\)|now\(\))", query):
        watch.note(Kind.CLOCK, clock[0], None, frame)


_connects = partial(_member, handler=_server)
_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "polars": _everywhere("normalize_filepath"),
    **dict.fromkeys(
        ("pyarrow", "pyarrow.fs", "pyarrow.dataset", "pyarrow.parquet"), _everywhere("_stringify_path")
    ),
    "pyogrio": _everywhere("vsi_path"),
    "rasterio": _everywhere("_parse_path"),
    "xarray": _everywhere("_normalize_path"),
    "h5py": _member("File.__init__", _h5py),
    "duckdb": _duckdb,
    "sqlalchemy": _sqlalchemy,
    "httpx": _member("Client.send", _httpx),
    "psycopg": _connects("Cursor.__init__"),
    "psycopg2": _connects("_connect"),
}
