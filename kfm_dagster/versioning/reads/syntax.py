"""The source of own modules, for what their loaded values do not show."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kfm_dagster.versioning.project import OwnCode

Namespace = Mapping[str, Any]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_UNSTABLE = re.compile(
    r"\b(mkdtemp|mkstemp|mktemp|now|utcnow|time|time_ns|monotonic|perf_counter|uuid1|uuid4|getpid|urandom"
    r"|token_hex|token_urlsafe|random|Random|default_rng)\(\)|\b(mkdtemp|mkstemp|now|token_hex|randint)\("
)
# The day is the same in every process, and its change is real.
_OF_THE_DAY = re.compile(r"\.(date\(\)|year|month|day|normalize\(\)|weekday\(\))|%[YymdF](?!.*%[SfTs])")
_SETTING_CALL = re.compile(r"set|seed|manual_seed|use\b|rc\b|config|register|enable|disable|update|install")
_WRITING_CALL = re.compile(r"(write|sink|to)_\w+|save\w*|touch|unlink|FileHandler|basicConfig")

# Each own module's source as it was when the module was first seen, which is what its values were made from.
_sources: dict[int, tuple[Namespace, object, str]] = {}
# For each own package, the modules that are known not to be own.
_others: dict[str, dict[str, object]] = defaultdict(dict)


def remember(namespace: Namespace) -> None:
    """Call this as a module is imported, before anyone edits the files."""
    if not _is_known(namespace):
        own_modules(OwnCode(namespace))
        source(namespace)


def own_modules(project: OwnCode) -> list[Namespace]:
    others, found = _others[project.package], []
    for name, module in [each for each in sys.modules.copy().items() if others.get(each[0]) is not each[1]]:
        package = name.partition(".")[0]
        # A lazy module must not be woken.
        namespace = (
            object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        )
        file = str(namespace.get("__file__") or "")
        library = package != project.package and (package in sys.stdlib_module_names or "-packages/" in file)
        if file and not library and project.owns(namespace):
            source(namespace)
            found.append(namespace)
        else:
            others[name] = module
    return found


def _is_known(namespace: Namespace) -> bool:
    return id(namespace) in _sources and _sources[id(namespace)][1] is namespace.get("__spec__")


def source(namespace: Namespace) -> str:
    """Empty for a module that has no file, such as a notebook."""
    if not _is_known(namespace):
        text = ""
        with suppress(OSError):
            text = Path(namespace.get("__file__") or "").read_text("utf-8-sig", "replace")
        _sources[id(namespace)] = namespace, namespace.get("__spec__"), text
    return _sources[id(namespace)][2]


@lru_cache(maxsize=256)
def _tree(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def makers(namespace: Namespace, name: str, user: CodeType | None = None) -> list[ast.AST]:
    """The statements that make or change `name`: at module level, and in the functions around `user`."""
    tree, found = _tree(source(namespace)), []
    scopes: list[Any] = [tree]
    for node in _definitions(source(namespace)):
        around = user and node.lineno < user.co_firstlineno <= (node.end_lineno or 0)
        if around or any(isinstance(each, ast.Global) and name in each.names for each in node.body):
            scopes.append(node)
    for statement in (each for scope in scopes for each in scope.body):
        if not isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            found += [statement] if name in _targets(statement) else []
        elif statement.name == name:
            # Its functions are followed as code.
            inner = statement.body if isinstance(statement, ast.ClassDef) else statement.args.defaults
            found += [each for each in inner if not isinstance(each, (*_FUNCTIONS, ast.Expr))]
    return found


def entries(namespace: Namespace, key: str) -> list[ast.AST]:
    """What the module's dictionaries hold under a key, as in `resources={"db": connect(URL)}`."""
    nodes = ast.walk(_tree(source(namespace))) if key in source(namespace) else ()
    pairs = (
        pair
        for each in nodes
        if isinstance(each, ast.Dict)
        for pair in zip(each.keys, each.values, strict=True)
    )
    return [value for name, value in pairs if isinstance(name, ast.Constant) and name.value == key]


@lru_cache(maxsize=256)
def _definitions(text: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [each for each in ast.walk(_tree(text)) if isinstance(each, _FUNCTIONS)]


def _targets(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test):
        return set()
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            found.add(node.asname or node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.Expr):
            while isinstance(node, ast.Attribute | ast.Subscript | ast.Expr | ast.Call):
                node = node.func if isinstance(node, ast.Call) else node.value
            found.add(getattr(node, "id", ""))
    return found


def loaded(node: ast.AST) -> Iterator[list[str]]:
    """The dotted names that a statement reads."""
    path, inner = list[str](), node
    while isinstance(inner, ast.Attribute):
        path, inner = [inner.attr, *path], inner.value
    if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load):
        yield [inner.id, *path]
    else:
        for child in ast.iter_child_nodes(inner):
            yield from loaded(child)


def texts(nodes: Sequence[ast.AST]) -> list[str]:
    constants = (each.value for node in nodes for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [each for each in constants if isinstance(each, str)]


@lru_cache(maxsize=1024)
def unstable(text: str) -> frozenset[str]:
    """A module's globals that are made anew in each process, such as a temporary folder or the time."""
    found: set[str] = set()
    for statement in _tree(text).body if _UNSTABLE.search(text) else ():
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            code = ast.unparse(statement.value)
            moves = _UNSTABLE.search(code) or any(each[0] in found for each in loaded(statement.value))
            if moves and "lambda" not in code and not _OF_THE_DAY.search(code):
                found |= _targets(statement)
    return frozenset(found)


def written(namespace: Namespace, code: CodeType) -> Iterator[ast.AST]:
    """The expressions that say where a function writes or appends, with the assignments behind them."""
    for function in _definitions(source(namespace)):
        first = min(each.lineno for each in [function, *function.decorator_list])
        if (function.name, first) != (code.co_name, code.co_firstlineno):
            continue
        nodes = list(ast.walk(function))
        places = [each for node in nodes if isinstance(node, ast.Call) and (each := _written_by(node))]
        names = {each[0] for place in places for each in loaded(place)}
        yield from places
        yield from (each.value for each in nodes if isinstance(each, ast.Assign) and _targets(each) & names)


def _written_by(call: ast.Call) -> ast.AST | None:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    arguments = [*call.args, *(each.value for each in call.keywords)]
    owner = getattr(call.func, "value", None)
    if name == "open":
        modes = [
            at for at, each in enumerate(arguments) if re.fullmatch(r"[wax][bt+]*", "".join(texts([each])))
        ]
        return None if not modes else owner if modes[0] == 0 else arguments[0]
    if name in ("write_text", "write_bytes", "touch", "unlink"):
        return owner
    return arguments[0] if arguments and _WRITING_CALL.fullmatch(name) and not _converts(name) else None


def _converts(name: str) -> bool:
    return name in ("to_datetime", "to_numeric", "to_timedelta", "to_crs")


@lru_cache(maxsize=256)
def settings(text: str) -> dict[str, list[ast.stmt]]:
    """Statements such as `pd.set_option(...)` and `plt.rcParams[...] = ...`, by their first name."""
    found = defaultdict(list)
    for statement in _tree(text).body:
        call = statement.value if isinstance(statement, ast.Expr) else None
        called = ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
        assigns = isinstance(statement, ast.Assign) and not isinstance(
            statement.targets[0], ast.Name | ast.Tuple
        )
        for name in _targets(statement) if assigns or _SETTING_CALL.match(called) else ():
            found[name].append(statement)
    return dict(found)
