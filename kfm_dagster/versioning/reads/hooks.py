"""How reads reach a watch: Python's audit events, and spies on what raises none.

They are installed at the first body, for good, and do nothing while no body runs.
"""

import importlib
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from itertools import pairwise
from multiprocessing.process import BaseProcess
from types import CodeType, FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from kfm_dagster.model.reads import Kind
from kfm_dagster.versioning.reads.scripts import script_reads
from kfm_dagster.versioning.reads.watch import (
    Role,
    Sureness,
    Watch,
    absolute,
    active,
    current,
    environment_value,
    started_by,
)
from kfm_dagster.versioning.walk import SPIES_ON

Handler = Callable[..., None]

_CHANGING_REQUEST = re.compile(rb"(POST|PUT|PATCH|DELETE) ")
_MODULE_ENDS = (".py", "/__init__.py", "/__main__.py")
# These ask for a variable in their caller's name.
_ASK_FOR_OTHERS = {
    "os",
    "posixpath",
    "collections.abc",
    "string",
    "dagster",
    "decouple",
    "environs",
    "environ",
}


@cache
def install() -> None:
    sys.addaudithook(_audit)
    for name, handler in (("stat", _look), ("lstat", _look), ("access", _look), ("readlink", _link)):
        original = getattr(os, name)
        spy(os, name, handler)
        for supported in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if original in supported:
                supported.add(getattr(os, name))
    spy(type(os.environ), "__getitem__", _variable)
    spy(type(os.environ), "__iter__", _all_variables)
    spy(importlib._bootstrap, "_gcd_import", _import_module)
    spy(threading.Thread, "start", _start_thread)
    spy(BaseProcess, "start", _child)


def spy(owner: Any, name: str, handler: Handler) -> None:
    """Tell `handler` of each call that a body makes, with its watch, its frame and the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def spied(*args: Any, **kwargs: Any) -> Any:
        if active and (watch := current()):
            handler(watch, sys._getframe(1), *args, **kwargs)
        return original(*args, **kwargs)

    setattr(spied, SPIES_ON, original)
    setattr(owner, name, spied)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if active and event in _EVENTS and (watch := current()):
        frame = sys._getframe(1)
        if event in _FROM_ANYWHERE or watch.callers(frame) is not None:
            _EVENTS[event](watch, frame, *args)


def _open(watch: Watch, frame: FrameType, file: Any, _: Any, flags: int) -> None:
    if (path := absolute(file)) is None or _removes_a_tree(frame):
        return
    if not flags & os.O_ACCMODE:
        return watch.read(Kind.FILE, path, Sureness.READ, frame)
    if flags & os.O_APPEND:
        watch.write(path, appends=True)
    if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL):
        watch.read(Kind.FILE, path, Sureness.READ, frame)
    if not flags & os.O_APPEND:
        watch.write(path)


def _removes_a_tree(frame: FrameType) -> bool:
    """`shutil.rmtree` names things from a descriptor, which the events leave out."""
    return "rmtree" in frame.f_code.co_name


def _list(watch: Watch, frame: FrameType, folder: Any) -> None:
    if (path := absolute("." if folder is None else folder)) and not _removes_a_tree(frame):
        watch.read(Kind.FOLDER, path, Sureness.READ, frame)


def _look(watch: Watch, frame: FrameType, path: Any = None, *_: Any, dir_fd: Any = None, **__: Any) -> None:
    if dir_fd is None and watch.callers(frame) is not None and (found := absolute(path)):
        watch.read(Kind.FILE, found, Sureness.LOOKED, frame)


def _link(watch: Watch, frame: FrameType, path: Any = None, *, dir_fd: Any = None) -> None:
    if dir_fd is None and watch.callers(frame) is not None and (found := absolute(path)):
        watch.read(Kind.LINK, found, Sureness.LOOKED, frame)


def _rename(watch: Watch, _: FrameType, old: Any, new: Any, *__: Any) -> None:
    for path in filter(None, map(absolute, (old, new))):
        watch.write(path)


def _remove(watch: Watch, frame: FrameType, file: Any, *_: Any) -> None:
    if (path := absolute(file)) and not _removes_a_tree(frame):
        watch.write(path)


def _temporary(watch: Watch, _: FrameType, file: Any) -> None:
    watch.temporary += (f"{absolute(file)}/",)


def _subprocess(
    watch: Watch, frame: FrameType, _: Any, command: Any, folder: Any = None, environment: Any = None
) -> None:
    given = [command] if isinstance(command, str | bytes | os.PathLike) else list(command)
    arguments = [os.fsdecode(each) for each in given]
    # A shell's command is one argument, and a path may follow an option's name.
    words = [word for each in arguments for word in re.findall(r"""[^\s"'=<>|;&()]+""", each)]
    modules = [b.replace(".", "/") + end for a, b in pairwise(words) if a == "-m" for end in _MODULE_ENDS]
    start = absolute(folder or ".") or ""
    program = next((each for each in words if "/" in each or each.isidentifier()), "")
    watch.note(Kind.SUBPROCESS, os.path.basename(program), None, frame)
    given_to = os.environ if environment is None else environment
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given_to.items()}
    for kind, name in script_reads({*arguments, *words, *modules}, start, variables, watch.files.path(".")):
        if kind is Kind.ENV:
            watch.named_variables[name] = environment_value(name)
        elif kind is Kind.FILES:
            watch.hand_over(name)
        else:
            watch.read(kind, name, Sureness.NAMED, frame)
    for each in {*arguments, *words, *modules}:
        if len(each) < 1024 and "://" not in each:
            path = os.path.normpath(os.path.join(start, each))
            watch.read(
                Kind.FILES if "*" in each and " " not in each else Kind.FILE, path, Sureness.NAMED, frame
            )


def _child(watch: Watch, frame: FrameType, *_: Any) -> None:
    if watch.callers(frame) is not None:
        watch.note(Kind.SUBPROCESS, "python", None, frame)


def _connect(watch: Watch, frame: FrameType, _: Any, address: Any) -> None:
    if not any(kind is Kind.NETWORK for kind, _ in watch.seen):
        watch.note(Kind.NETWORK, str(address[0] if isinstance(address, tuple) else address), None, frame)


def _request(watch: Watch, frame: FrameType, connection: Any, data: Any) -> None:
    watch.note(Kind.NETWORK, str(connection.host), None, frame)
    if isinstance(data, bytes) and _CHANGING_REQUEST.match(data):
        watch.note(Kind.WRITES, "", None, frame)


def _sqlite(watch: Watch, frame: FrameType, database: Any) -> None:
    name = os.fsdecode(database)
    if name and ":memory:" not in name and "mode=memory" not in name:
        watch.database(os.path.abspath(unquote(urlsplit(name).path) if name[:5] == "file:" else name), frame)


def _unpickle(watch: Watch, frame: FrameType, module: str, name: str) -> None:
    watch.note(Kind.IMPORTED, f"{module}:{name}", None, frame)


def _import_module(watch: Watch, frame: FrameType, name: str, package: Any = None, level: int = 0) -> None:
    caller = frame.f_back
    if caller and watch.role(caller) is Role.OWN:
        with suppress(ImportError):
            watch.note(Kind.IMPORTED, importlib.util.resolve_name("." * level + name, package), None, frame)


def _execute(watch: Watch, frame: FrameType, code: Any) -> None:
    """A module that the body finds by itself, whose source the import system reads."""
    file = code.co_filename if isinstance(code, CodeType) and code.co_name == "<module>" else ""
    if os.path.isabs(file) and not file.startswith(_OUR_FOLDER):
        watch.read(Kind.FILE, file, Sureness.NAMED, frame)


def _start_thread(watch: Watch, frame: FrameType, thread: threading.Thread) -> None:
    if watch.callers(frame) is not None:
        started_by[thread] = watch.thread


def _asker(frame: FrameType | None) -> FrameType | None:
    while frame:
        name = str(frame.f_globals.get("__name__"))
        asks = name in _ASK_FOR_OTHERS or name.partition(".")[0] in _ASK_FOR_OTHERS
        if not asks or name.startswith("dagster._core"):
            break
        frame = frame.f_back
    return frame


# Where the environment was last gone through. What that one instruction then asks for is a bulk copy.
_copying = threading.local()


def _all_variables(_: Watch, frame: FrameType, *__: Any) -> None:
    _copying.at = (id(asker), asker.f_lasti) if (asker := _asker(frame)) else None


def _variable(watch: Watch, frame: FrameType, environment: Any, name: Any) -> None:
    asker = _asker(frame)
    if asker is None or watch.role(asker) is not Role.OWN or not isinstance(name, str | bytes):
        return
    in_bulk = frame.f_code.co_name == "__iter__" or getattr(_copying, "at", None) == (
        id(asker),
        asker.f_lasti,
    )
    if not in_bulk and (text := os.fsdecode(name)) not in watch.variables_set:
        watch.note(Kind.ENV, text, os.environ.get(text), frame)


def _set_variable(watch: Watch, _: FrameType, name: Any, *__: Any) -> None:
    watch.variables_set.add(os.fsdecode(name))


_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + "/"
_EVENTS: dict[str, Handler] = {
    "open": _open,
    "os.listdir": _list,
    "os.scandir": _list,
    "os.rename": _rename,
    "os.remove": _remove,
    "os.truncate": _remove,
    "shutil.rmtree": lambda watch, _, folder, *__: watch.write(absolute(folder) or ""),
    "tempfile.mkstemp": _temporary,
    "tempfile.mkdtemp": _temporary,
    "subprocess.Popen": _subprocess,
    "os.system": lambda watch, frame, command: _subprocess(watch, frame, None, command),
    "os.fork": _child,
    "os.putenv": _set_variable,
    "os.unsetenv": _set_variable,
    "socket.connect": _connect,
    "socket.sendto": _connect,
    "http.client.send": _request,
    "sqlite3.connect": _sqlite,
    "pickle.find_class": _unpickle,
    "exec": _execute,
}
_FROM_ANYWHERE = {"tempfile.mkstemp", "tempfile.mkdtemp", "pickle.find_class", "exec"}
