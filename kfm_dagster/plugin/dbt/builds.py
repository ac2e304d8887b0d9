"""How dbt built a model, from the manifest that the invocation left in its target folder."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from kfm_dagster.model.keys import sha256

_DESCRIBES = {"tags", "meta", "docs", "persist_docs", "group", "access", "grants"}
_RUNS_MORE_SQL = ("pre-hook", "post-hook", "sql_header")
# The parser knows these, and they give another answer each time.
_VOLATILE = re.compile(
    r"\b(current_(date|time|user|role)\w*|localtime\w*|sys(date|timestamp)|utc_(date|time)\w*|tablesample"
    r"|using\s+sample|next\s+value)\b|\b(now|today|getdate|curdate|curtime|rand\w*|\w*uuid\w*|nextval)\s*\("
    r"|\bunix_timestamp\s*\(\s*\)|'(now|today|yesterday|tomorrow)'",
    re.IGNORECASE,
)
_DIALECTS = {"sqlserver": "tsql", "synapse": "tsql", "fabric": "tsql"}


@dataclass(frozen=True, slots=True)
class Build:
    """`digest` is None if the same SQL and settings may give other rows from the same parents."""

    digest: str | None
    sql: str
    adapter: str
    is_view: bool

    def reads_only(self, relations: Collection[str]) -> bool:
        """Whether the SQL surely reads nothing but these tables."""
        return not self.sql or _reads_only(self.sql, self.adapter, frozenset(relations))


def find_build(projects: Iterable[Path], run_id: str, invocation: str, model: str) -> Build | None:
    """None if the invocation's folder is not on this machine, or has been cleaned away."""
    for project in projects:
        target = project / (os.environ.get("DBT_TARGET_PATH") or "target")
        for path in [*target.glob(f"*-{run_id[:7]}-*/manifest.json"), target / "manifest.json"]:
            with suppress(OSError, ValueError, KeyError):
                status = path.stat()
                written_by, builds = _read(path, status.st_mtime_ns, status.st_size)
                if written_by == invocation:
                    return builds.get(model)
    return None


@lru_cache(maxsize=32)
def _read(path: Path, *_stamp: int) -> tuple[str, dict[str, Build]]:
    manifest = json.loads(path.read_bytes())
    about = manifest["metadata"]
    built = {
        name: _build(node, about["adapter_type"])
        for name, node in manifest["nodes"].items()
        if node.get("compiled_code") or node["resource_type"] == "seed"
    }
    return about["invocation_id"], built


def _build(node: Mapping[str, Any], adapter: str) -> Build:
    config, sql = node["config"], node.get("compiled_code") or ""
    kind = config.get("materialized")
    if kind == "seed":
        # dbt does not hash a large seed.
        repeatable = node["checksum"]["name"] == "sha256"
    else:
        repeatable = kind in ("table", "view") and node.get("language") == "sql" and not _VOLATILE.search(sql)
    parts = [
        node["relation_name"],
        sql or node["checksum"],
        {name: each for name, each in config.items() if name not in _DESCRIBES},
        {name: each["data_type"] for name, each in node["columns"].items() if each.get("data_type")},
    ]
    repeatable = repeatable and not any(map(config.get, _RUNS_MORE_SQL))
    return Build(
        sha256(json.dumps(parts, sort_keys=True)) if repeatable else None, sql, adapter, kind == "view"
    )


@lru_cache(maxsize=1024)
def _reads_only(sql: str, adapter: str, relations: frozenset[str]) -> bool:
    # dagster-dbt depends on it.
    import sqlglot
    from sqlglot import exp
    from sqlglot.optimizer.scope import traverse_scope

    dialect = _DIALECTS.get(adapter, adapter)

    def name(table: exp.Table) -> tuple[str, ...]:
        return tuple(each.name.lower() for each in table.parts)

    try:
        query = sqlglot.parse_one(sql, dialect=dialect)
        scopes = traverse_scope(query)
        known = {name(each) for text in relations for each in _tables(text, dialect)}
    except (sqlglot.errors.SqlglotError, ValueError, RecursionError):
        return False
    if not isinstance(query, exp.Query) or query.find(exp.Anonymous, exp.AnonymousAggFunc, exp.TableSample):
        return False
    inner = {
        id(each)
        for scope in scopes
        for each in scope.tables
        if not each.db and each.name in scope.cte_sources
    }
    return all(
        id(each) in inner
        or isinstance(each.this, exp.GenerateSeries)
        or (isinstance(each.this, exp.Identifier) and name(each) in known)
        for each in query.find_all(exp.Table)
    )


def _tables(relation: str, dialect: str) -> Iterable[Any]:
    import sqlglot

    return sqlglot.parse_one(f"select 1 from {relation}", dialect=dialect).find_all(sqlglot.exp.Table)
