"""The names of stored classes, and finding a class by its name without importing a stranger's code."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.versioning.project import installed


def name_of(kind: type) -> str | None:
    """`module:Class`, or None if the class cannot be found under its name."""
    module = sys.modules.get(kind.__module__)
    if module is None or _within(module, kind.__qualname__) is not kind:
        return None
    return f"{_module_name(module)}:{kind.__qualname__}"


def find(name: str, annotated: Sequence[type]) -> type:
    """The class from the annotation, from a module that is loaded already, or from the user's project."""
    wanted, _, path = name.partition(":")
    # One file can be loaded twice, as a script and as a module. The reader means the one that it names.
    places = [*(each.__module__ for each in annotated), wanted, wanted.rpartition(".")[2], "__main__"]
    loaded = (sys.modules[each] for each in places if each in sys.modules)
    module = next((each for each in loaded if _module_name(each) == wanted), None) or _import_own(wanted)
    moved = (each for each in annotated if each.__qualname__ == path)
    if found := (module and _within(module, path)) or next(moved, None):
        return found
    raise Unreadable(
        f"it holds a {path} of the module {wanted}, and no such class is in the project or imported. "
        "Annotate the input with that class, or import it. If it was renamed, materialize its asset again."
    )


def _within(module: ModuleType, path: str) -> type | None:
    found: object = module
    for part in path.split("."):
        # Not `getattr`, with which a module can import others.
        if not isinstance(found := vars(found).get(part), type):
            return None
    return found if isinstance(found, type) else None


def _module_name(module: ModuleType) -> str:
    """The same whether its file was imported, run as a script or loaded by its path."""
    file = vars(module).get("__file__")
    return module.__name__ if "." in module.__name__ or not file else _name_of_file(file, module.__name__)


@lru_cache(maxsize=256)
def _name_of_file(file: str, loaded_as: str) -> str:
    path = Path(file).absolute()
    if installed(file) or path.suffix != ".py":
        return loaded_as
    parts = [] if path.stem == "__init__" else [path.stem]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _import_own(name: str) -> ModuleType | None:
    parts = name.split(".")
    if "__main__" in parts or parts[0] == "kfm_dagster" or not all(map(str.isidentifier, parts)):
        return None
    try:
        spec = find_spec(parts[0])
        files = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
        return import_module(name) if files and not any(installed(str(each)) for each in files) else None
    except (ModuleNotFoundError, ValueError):
        return None
