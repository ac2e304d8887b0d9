"""The versions of installed libraries."""

import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from kfm_dagster.versioning.reads.files import hash_file

# The version of a library that is loaded can no longer change in this process.
_loaded: dict[tuple[str, int], str] = {}
_distributions = cache(metadata.packages_distributions)


def library_version(package: str) -> str:
    """Empty for Python's own, for the orchestrators and this library, and for one that is not installed."""
    if (
        package.startswith(("dagster", "kfm_dagster", "_", "pydantic_core"))
        or package == "airflow"
        or package in sys.stdlib_module_names
    ):
        return ""
    module = sys.modules.get(package)
    if (key := (package, id(module))) not in _loaded or module is None:
        _loaded[key] = _installed(package)
    return _loaded[key]


def _installed(package: str) -> str:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(package)
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            if names := _distributions().get(package):
                return " ".join(sorted({metadata.version(each) for each in names}))
            # It was copied into place, so only its own text can tell.
            return f"checksum {hash_file(spec.origin)[:8]}" if spec.origin else ""
    return ""
