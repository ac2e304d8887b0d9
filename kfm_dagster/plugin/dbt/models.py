"""The version of a dbt model: how it was last built, and from which versions of its parents."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries.past import Moment, work_done
from kfm_dagster.model.keys import digest
from kfm_dagster.plugin import event_log, internals
from kfm_dagster.plugin.dbt.builds import Build, find_build
from kfm_dagster.plugin.declaration import text
from kfm_dagster.plugin.event_log import Logged
from kfm_dagster.plugin.graph import Graph

# What dagster-dbt puts in a model's metadata.
_ID, _MANIFEST, _PROJECT = "dagster_dbt/unique_id", "dagster_dbt/manifest", "dagster_dbt/project"
_NOW = Moment("", inf, inf)


@dataclass(frozen=True, kw_only=True)
class Models:
    """It remembers its answers, so make one for each look at the upstreams.

    `io_manager_key` is that of the `engine`. A step `keeps` what it finds in hidden tags of dbt's run, so
    that a machine without dbt's files, or a look after they are gone, gives the same version.
    """

    engine: Engine
    graph: Graph
    instance: dg.DagsterInstance
    io_manager_key: str | None
    keeps: bool = False
    _parents: dict[tuple[dg.AssetKey, Moment], str | None] = field(default_factory=dict)
    _runs: dict[str, dg.RunRecord | None] = field(default_factory=dict)
    _found: dict[str, dict[str, str]] = field(default_factory=dict)

    def version(self, key: dg.AssetKey, logged: Logged) -> str:
        """What readers count of any asset that is stored elsewhere."""
        if not self._is_model(key):
            return logged.version
        version = self._of_model(key, logged, _NOW)
        while self.keeps and self._found:
            run_id, tags = self._found.popitem()
            if self._runs.pop(run_id):
                self.instance.add_run_tags(run_id, tags)
        return version

    def _is_model(self, key: dg.AssetKey) -> bool:
        """A source has the same metadata, and is not built by dbt."""
        metadata = self.graph.spec(key).metadata
        return _MANIFEST in metadata and text(metadata, _ID) in metadata[_MANIFEST].manifest["nodes"]

    def _of_model(self, key: dg.AssetKey, logged: Logged, read: Moment) -> str:
        """A table has its parents' rows as of its build, and a view as of when it is `read`."""
        if logged.has_own_version:
            return logged.version
        run, tag = self._run(logged), f".kfm/dbt/{digest([key.to_user_string(), logged.at])[-16:]}"
        known = (run and run.dagster_run.tags.get(tag)) or self._found.get(logged.run_id, {}).get(tag)
        if not known:
            self._found.setdefault(logged.run_id, {})[tag] = known = self._as_built(key, logged)
        kind, _, own = known.partition(" ")
        return self._with_parents(key, logged, own, read) if kind == "view" else own

    def _as_built(self, key: dg.AssetKey, logged: Logged) -> str:
        """The word "table" and its version, or "view" and the digest of its SQL, if that decides its rows."""
        metadata, build = self.graph.spec(key).metadata, self._build(key, logged)
        manifest = metadata[_MANIFEST].manifest
        node = manifest["nodes"][text(metadata, _ID)]
        own = build.digest if build and build.reads_only(set(_relations(manifest, node))) else None
        if build.is_view if build else node["config"].get("materialized") == "view":
            return f"view {own or ''}"
        run = self._run(logged)
        built = Moment(logged.run_id, (run and run.start_time) or 0.0, logged.at)
        return f"table {self._with_parents(key, logged, own, built) if own else logged.version}"

    def _with_parents(self, key: dg.AssetKey, logged: Logged, own: str, when: Moment) -> str:
        parents = {
            each.to_user_string(): self._of_parent(each, when) for each in self.graph.parents(key) - {key}
        }
        return f"dbt:{digest([own if own and None not in parents.values() else logged.version, parents])}"

    def _build(self, key: dg.AssetKey, logged: Logged) -> Build | None:
        metadata = self.graph.spec(key).metadata
        folders = [metadata[_PROJECT].project_dir] if _PROJECT in metadata else []
        for resource in () if folders else self.graph.assets(key).resource_defs.values():
            settings = internals.resource_parts(resource, {})[1]
            if isinstance(settings, Mapping) and isinstance(settings.get("project_dir"), str):
                folders.append(settings["project_dir"])
        invocation = text(logged.metadata, "invocation_id")
        return find_build(map(Path, folders), logged.run_id, invocation, text(metadata, _ID))

    def _of_parent(self, key: dg.AssetKey, when: Moment) -> str | None:
        """All its partitions count, since SQL reads the whole table. None if it has no sure version."""
        if (key, when) not in self._parents:
            ours = self.graph.is_decorated(key) and self.graph.io_manager_key(key) == self.io_manager_key
            self._parents[key, when] = (
                work_done(self.engine, self.graph.dataset(key), when) if ours else self._as_logged(key, when)
            )
        return self._parents[key, when]

    def _as_logged(self, key: dg.AssetKey, when: Moment) -> str | None:
        partitions = self.graph.partition_keys(key, self.instance)
        found = event_log.versions(self.instance, key, partitions, None if when is _NOW else when.until)
        if not found or not all(when.saw(each.run_id, each.at) for each in found.values()):
            return None
        if self._is_model(key):
            return digest({name: self._of_model(key, each, when) for name, each in found.items()})
        # A checksum is that of what the body returned, which says nothing of the table that it filled.
        return digest(
            {name: each.version if each.has_own_version else repr(each.at) for name, each in found.items()}
        )

    def _run(self, logged: Logged) -> dg.RunRecord | None:
        if logged.run_id not in self._runs:
            self._runs[logged.run_id] = (
                self.instance.get_run_record_by_id(logged.run_id) if logged.run_id else None
            )
        return self._runs[logged.run_id]


def _relations(manifest: Mapping[str, Any], node: Mapping[str, Any]) -> Iterator[str]:
    """The tables that Dagster knows the model to read. An ephemeral model is part of the SQL."""
    for name in node.get("depends_on", {}).get("nodes", ()):
        parent = manifest["nodes"].get(name) or manifest["sources"].get(name) or {}
        if parent.get("config", {}).get("materialized") == "ephemeral":
            yield from _relations(manifest, parent)
        elif parent.get("relation_name"):
            yield parent["relation_name"]
