"""For your own tests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import dagster as dg

from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.io_manager import IdempotentIOManager, engine_of
from kfm_dagster.plugin.steps.trial import temporary_home

__all__ = ["assert_idempotent", "io_manager"]

_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}


class _Isolated(IdempotentIOManager):
    isolated: ClassVar[bool] = True


def io_manager(home: str | PathLike[str] | None = None, **settings: Any) -> IdempotentIOManager:
    """Our IO manager, deaf to the `KFM_` variables and to OpenLineage's, which may name production.

    Args:
        home: The folder for its ledger and store. By default a new one, which is removed when Python ends.
        settings: The other arguments of `IdempotentIOManager`.
    """
    return _Isolated(home=fspath(home or temporary_home()), **settings)


def assert_idempotent(
    assets: dg.AssetsDefinition | Iterable[dg.AssetsDefinition],
    *,
    partitions: Sequence[str] = (),
    resources: Mapping[str, Any] | None = None,
    run_config: Mapping[str, Any] | dg.RunConfig | None = None,
) -> None:
    """Assert that the assets publish, that a second run changes nothing, and that a replay is identical.

    All three happen in a temporary ledger and store, whatever the environment and `resources` name.

    Args:
        assets: The assets, with those that they read.
        partitions: The partition keys to try. Each asset runs for those that it has.
        resources: What the assets need besides our IO manager.
        run_config: Dagster run config for all the assets.
    """
    __tracebackhide__ = True
    given = [assets] if isinstance(assets, dg.AssetsDefinition) else list(assets)
    graph, others = Graph.of_assets(given), dict(resources or {})
    used = {graph.io_manager_key(key) or "" for key in graph.materializable()}
    replaced = {name: each for name, each in others.items() if isinstance(each, IdempotentIOManager)}
    if not (ours := {name for name in used if name in replaced or name not in others}):
        raise UsageError("assert_idempotent was given no asset that is stored by kfm.IdempotentIOManager.")
    with (
        TemporaryDirectory(prefix="kfm-test-") as home,
        dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance,
    ):
        manager = _temporary(Path(home), next(iter(replaced.values()), IdempotentIOManager()))
        others |= dict.fromkeys([*ours, *replaced], manager)
        config = dg.RunRequest(run_config=run_config).run_config
        trial = _Trial(given, graph, others, config, instance, manager)
        runs = list(trial.plan([partitions] if isinstance(partitions, str) else partitions))
        for keys, partition in runs:
            trial.expect("The first run failed.", keys, partition, set(Outcome))
        runs = [(keys, partition) for keys, partition in runs if ours & set(map(graph.io_manager_key, keys))]
        for keys, partition in runs:
            trial.expect("A second run differs.", keys, partition, {Outcome.DUPLICATE, Outcome.UNCHANGED})
        for keys, partition in runs:
            trial.expect("The replay differs.", keys, partition, {Outcome.REPLAYED}, replay=True)


def _temporary(home: Path, like: IdempotentIOManager) -> IdempotentIOManager:
    return io_manager(
        home,
        allow_pickle=like.allow_pickle,
        codecs=like.codecs,
        ignore_reads=like.ignore_reads,
        s3=like.s3,
    )


@dataclass(frozen=True)
class _Trial:
    assets: Sequence[dg.AssetsDefinition]
    graph: Graph
    resources: Mapping[str, Any]
    run_config: Mapping[str, Any]
    instance: dg.DagsterInstance
    manager: IdempotentIOManager

    def plan(self, partitions: Sequence[str]) -> Iterator[tuple[list[dg.AssetKey], str]]:
        """The assets and the partition of each run, upstream first."""
        done: set[dg.AssetKey] = set()
        unused = set(partitions)
        for key in self.graph.materializable():
            if key not in done:
                keys = self.graph.inseparable(key)
                done.update(keys)
                own = self._partitions(key, partitions)
                unused -= set(own)
                yield from ((keys, each) for each in own)
        if unused:
            raise UsageError(f"None of these assets has the partition {min(unused)!r}.")

    def _partitions(self, key: dg.AssetKey, asked: Sequence[str]) -> list[str]:
        partitions = self.graph.spec(key).partitions_def
        if partitions is None:
            return [""]
        if isinstance(partitions, dg.DynamicPartitionsDefinition) and partitions.name:
            self.instance.add_dynamic_partitions(partitions.name, list(asked))
        known = set(partitions.get_partition_keys(dynamic_partitions_store=self.instance))
        if not (own := [each for each in asked if each in known]):
            raise UsageError(f"{key.to_user_string()} is partitioned. Name some of its keys in partitions=.")
        return own

    def expect(
        self, what: str, keys: list[dg.AssetKey], partition: str, good: set[Outcome], *, replay: bool = False
    ) -> None:
        __tracebackhide__ = True
        op = self.graph.assets(keys[0]).node_def.name
        own = {name: part for name, part in self.run_config.get("ops", {}).items() if name == op}
        result = dg.materialize(
            self.assets,
            selection=keys,
            partition_key=partition or None,
            resources=self.resources,
            run_config={"loggers": _QUIET, **self.run_config, "ops": own},
            instance=self.instance,
            tags={tags.REPLAY: str(replay)},
            raise_on_error=False,
        )
        ended = versions.attempts_of_run(engine_of(self.manager), result.run_id)
        problems = [
            f"{slot} ended as {each.outcome}: {each.reason}"
            for slot, (each, state) in ended.items()
            # An effect has no result to compare.
            if not (
                each.outcome.ok and (each.outcome in good or (state.artifact and state.artifact.is_effect))
            )
        ]
        if problems or not result.success:
            errors = [getattr(each.event_specific_data, "error", None) for each in result.all_events]
            causes = [each.cause.to_string() for each in errors if each and each.cause]
            failed = f"The run of {Slot(self.graph.dataset(keys[0]), partition)} failed."
            raise AssertionError("\n".join([what, *(problems or [failed]), *causes[:1]]))
