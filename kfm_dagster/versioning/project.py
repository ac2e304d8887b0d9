"""Which code is the project's own, and where the project lies."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from kfm_dagster.versioning.uses import Import

MARKERS = ("pyproject.toml", "setup.py", "workspace.yaml", "dagster.yaml", ".git")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
# Modules with no file that compiled libraries make for their own machinery.
_GENERATED = ("_cython", "pybind11", "nanobind", "pyo3")


class OwnCode:
    """Seen from the module whose globals are `namespace`."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace = namespace
        self.package = str(namespace.get("__package__") or namespace.get("__name__")).partition(".")[0]
        self._places = _places(str(namespace.get("__file__") or ""))

    @property
    def root(self) -> str:
        """The project's folder. For code with no file, that is the working directory."""
        return self._places[0][0] if self._places else str(Path.cwd())

    @property
    def is_installed(self) -> bool:
        return installed(str(self.namespace.get("__file__") or ""))

    @property
    def package_folder(self) -> str | None:
        """Where the own package lies among the libraries, if it is installed."""
        return f"{self.root}/{self.package}" if self.is_installed else None

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Whether these are the globals of an own module."""
        file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
        return namespace is self.namespace or self._owns(str(namespace.get("__name__")), file)

    def owns_class(self, kind: type) -> bool:
        name = str(kind.__module__)
        if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return False
        # A class made by `exec` or by a factory claims the module of whatever made it.
        if name in ("builtins", "types", "abc", "pydantic.main"):
            return getattr(sys.modules.get(name), kind.__name__, None) is not kind
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        return self.owns(vars(module)) if module else self._owns(name, None)

    def defines(self, value: Any) -> bool:
        """Whether the value is an own function, class or module."""
        if isinstance(value, FunctionType | ModuleType):
            return self.owns(value.__globals__ if isinstance(value, FunctionType) else vars(value))
        return isinstance(value, type) and self.owns_class(value)

    def _owns(self, name: str, file: str | None) -> bool:
        package = name.partition(".")[0]
        if package == "kfm_dagster":
            return f"{name}.".startswith("kfm_dagster.example.")
        if package == self.package or name == "__main__":
            return True
        if file:
            return not installed(file)
        return package not in sys.stdlib_module_names and not package.startswith(_GENERATED)

    def imported(self, statement: Import, namespace: dict[str, Any]) -> Any:
        """What the statement would bind. None for a library, which is not imported, and on failure."""
        with suppress(ImportError, AttributeError):
            name = resolve_name("." * statement.level + statement.module, namespace.get("__package__"))
            package = name.partition(".")[0]
            if package in sys.modules:
                file = getattr(sys.modules[package], "__file__", None)
                folders = getattr(sys.modules[package], "__path__", None)
            elif spec := find_spec(package):
                file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
            else:
                return None
            if self._owns(name, file or next(iter(folders or ()), None)):
                found = __import__(name, fromlist=statement.members)
                for attribute in statement.attributes:
                    found = getattr(found, attribute)
                return found
        return None

    def relative(self, text: str) -> str | None:
        """An absolute path within the project, as seen from the asset's folder. None for any other text."""
        for root, folder in self._places:
            if text == root or text.startswith(root + os.sep):
                return os.path.relpath(root, folder) + text[len(root) :]
        return None


@lru_cache(maxsize=4096)
def installed(file: str) -> bool:
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return path.is_relative_to(Path(os.__file__).parent) or path.is_relative_to(sysconfig.get_path("stdlib"))


@lru_cache(maxsize=256)
def _places(file: str) -> tuple[tuple[str, str], ...]:
    """The project's root and the file's folder, as they are spelled and with links resolved."""
    found = []
    for path in (Path(file).absolute(), Path(file).resolve()) if file else ():
        root = path.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
        if not installed(file):
            marked = (each for each in path.parents if any((each / name).exists() for name in MARKERS))
            root = next(marked, root)
        found.append((str(root), str(path.parent)))
    return tuple(found)
