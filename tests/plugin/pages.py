"""An asset's page, by the questions that Dagster's UI asks its server, answered in this process."""

import sys
import uuid
from unittest.mock import patch

import dagster as dg
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.test_utils import InProcessTestWorkspaceLoadTarget
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster_graphql.test.utils import execute_dagster_graphql

from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.project import Project
from tests.plugin.ticks import Watch

_CHECKS = """assetChecksOrError { ... on AssetChecks { checks { name
    executionForLatestMaterialization { status evaluation { severity description } } } } }"""
_STATUSES = """assetPartitionStatuses { ... on DefaultPartitionStatuses { failedPartitions } }"""


class Pages(Watch):
    """Use it in `with`."""

    def __init__(self, lab, assets):
        super().__init__(lab, assets)
        self.project = Project(lab.engine, Graph(self.repository.asset_graph), "io_manager")

    def __enter__(self):
        # Dagster remembers what it has loaded by its name.
        setattr(sys.modules[__name__], name := f"repository_{uuid.uuid4().hex}", self.repository)
        origin = InProcessCodeLocationOrigin(LoadableTargetOrigin(module_name=__name__, attribute=name))
        # The reference is for code servers in other processes, of which there are none.
        with patch.object(self.lab.instance, "get_ref"):
            self._server = WorkspaceProcessContext(
                self.lab.instance, InProcessTestWorkspaceLoadTarget(origin)
            )
        return self

    def __exit__(self, *error):
        self._server.__exit__(*error)

    def ask(self, asset, fields):
        query = (
            f'{{ assetNodeOrError(assetKey: {{path: ["{asset}"]}}) {{ ... on AssetNode {{ {fields} }} }} }}'
        )
        return execute_dagster_graphql(self._server.create_request_context(), query).data["assetNodeOrError"]

    def executions(self, asset):
        checks = self.ask(asset, _CHECKS)["assetChecksOrError"]["checks"]
        return {each["name"]: each["executionForLatestMaterialization"] for each in checks}

    def checks(self, asset):
        """Each check's status, or None for one that shows as not evaluated."""
        return {name: each and each["status"] for name, each in self.executions(asset).items()}

    def unsynced(self, asset, partitions=("",)):
        asked = " ".join(f'p{n}: staleStatus(partition: "{each}")' for n, each in enumerate(partitions))
        found = self.ask(asset, asked.replace('(partition: "")', ""))
        assert "MISSING" not in found.values()
        return [each for n, each in enumerate(partitions) if found[f"p{n}"] == "STALE"]

    def failed_partitions(self, asset):
        return sorted(self.ask(asset, _STATUSES)["assetPartitionStatuses"]["failedPartitions"])

    def events(self, asset, partition=None):
        """The materializations, newest first."""
        chosen = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=partition and [partition])
        return [
            each.asset_materialization
            for each in self.lab.instance.fetch_materializations(chosen, 99).records
        ]

    def shown(self, asset, partition=None):
        return {name: each.value for name, each in self.events(asset, partition)[0].metadata.items()}
