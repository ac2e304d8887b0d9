"""`kfm.sensors`: all that keeps a set of assets up to date without anyone asking."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from kfm_dagster.engine.admin.reception import Reception
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.queries import health
from kfm_dagster.model.errors import UsageError
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.declaration import declaration_of
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.hints import with_jobs
from kfm_dagster.plugin.io_manager import engine_in
from kfm_dagster.plugin.location import Location
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing import unreported
from kfm_dagster.plugin.sensing.backoff import Backoff
from kfm_dagster.plugin.sensing.queue import consume
from kfm_dagster.plugin.sensing.telling import TickFailed
from kfm_dagster.plugin.sensing.watching import Tick

# How long a tick goes on with work that the next one can finish.
TICK_SECONDS = 20.0
_INTERVAL_SECONDS = 30


def sensors(
    assets: Iterable[dg.AssetsDefinition],
    *,
    name: str = "kfm",
    run_config: Mapping[str, Any] | dg.RunConfig | None = None,
    queue_url: str | None = None,
    minimum_interval_seconds: int = _INTERVAL_SECONDS,
) -> list[dg.SensorDefinition]:
    """The sensors that these assets need: to ask for runs, deliver the outbox and report heads to Dagster.

    Args:
        assets: The assets to keep up to date. Those on another IO manager are left alone.
        name: What the sensors' names begin with. Each call in a code location needs its own.
        run_config: The config of every run that is asked for.
        queue_url: An SQS queue of envelopes and S3 notifications, which gets a sensor too.
            It may be a `dg.EnvVar`.
        minimum_interval_seconds: The pause between a sensor's ticks.
    """
    watched = _Watched.of(assets, dg.RunRequest(run_config=run_config).run_config, queue_url or "")
    return _sensors(watched, name, minimum_interval_seconds)


def sensors_of_all(io_manager_key: str, queue_url: str | None) -> list[dg.SensorDefinition]:
    """The same for every asset on an IO manager, since a component cannot see the assets beside it."""
    name = "kfm" if io_manager_key == "io_manager" else f"kfm_{io_manager_key}"
    return _sensors(_Watched(None, io_manager_key, {}, queue_url or ""), name, _INTERVAL_SECONDS)


def _sensors(watched: "_Watched", name: str, minimum_interval_seconds: int) -> list[dg.SensorDefinition]:
    def sensor(job: str, tick: Callable[[dg.SensorEvaluationContext], Any], **more: Any) -> Any:
        return dg.sensor(
            name=f"{name}_{job}",
            description=tick.__doc__,
            minimum_interval_seconds=minimum_interval_seconds,
            default_status=dg.DefaultSensorStatus.RUNNING,
            required_resource_keys={watched.io_manager_key},
            **more,
        )(lambda context: tick(context))

    return [
        # The assets' keys may still be given a prefix, so they cannot be named here.
        sensor("sources", watched.ask_for_runs, asset_selection=dg.AssetSelection.all()),
        sensor("outbox", watched.deliver),
        sensor("heads", watched.report_heads),
        *([sensor("queue", watched.read_queue)] if watched.queue_url else []),
    ]


@dataclass(frozen=True)
class _Watched:
    assets: Sequence[dg.AssetsDefinition] | None
    io_manager_key: str
    run_config: Mapping[str, Any]
    queue_url: str

    @classmethod
    def of(cls, given: Iterable[object], run_config: Mapping[str, Any], queue_url: str) -> "_Watched":
        if not isinstance(given, Iterable):
            raise UsageError("kfm.sensors takes a list of assets. Write kfm.sensors([...]).")
        assets = [
            each
            for each in given
            if isinstance(each, dg.AssetsDefinition) and each.keys and each.is_materializable
        ]
        if not assets:
            raise UsageError("kfm.sensors was given no asset that can be materialized.")
        telling = [each for each in assets if declaration_of(each)] or assets
        keys = {each.get_io_manager_key_for_asset_key(key) for each in telling for key in each.keys}
        if len(keys) > 1:
            raise UsageError(
                f"These assets use the IO managers {', '.join(sorted(keys))}. "
                "Call kfm.sensors once for each, with a name= of its own."
            )
        return cls(assets, keys.pop(), run_config, queue_url)

    def ask_for_runs(self, context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Asks for a run wherever the ledger shows work to do."""
        project = self._project(context)
        assert context.repository_def
        # Whatever this sensor's list is, what is public follows all the definitions.
        project.apply(internals.location_of(context))
        datasets = self._datasets(project)
        if self.assets is None:
            # A plain asset may send mail or drop a table, so it runs unasked only if someone listed it.
            datasets = [each for each in datasets if project.graph.is_decorated(project.keys[each])]
        tick = Tick(
            project=project,
            datasets=datasets,
            instance=context.instance,
            repository=context.repository_def,
            run_config=self.run_config,
            backoff=Backoff(context.cursor),
        )
        requests = tick.requests()
        problems, said = tick.notes.problems, self._for_the_ui(tick.notes.text())
        # A failed tick launches nothing and saves no cursor, so the other datasets' work goes first.
        if problems and not (requests or tick.backoff.must_be_saved):
            raise TickFailed(said)
        if problems or (requests and tick.notes.waits):
            (context.log.error if problems else context.log.info)(said)
        return dg.SensorResult(requests, skip_reason=None if requests else said, cursor=tick.backoff.cursor)

    def read_queue(self, context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Puts a queue's envelopes and S3 notifications on record."""
        project = self._project(context)
        if project.engine.branch:
            return dg.SkipReason(f"The branch {project.engine.branch} leaves the queue to production.")
        reception = Reception(Location(project, context.instance))
        counts = consume(project.engine, reception, self.queue_url, TICK_SECONDS)
        if counts["set aside"]:
            context.log.warning(
                self._for_the_ui(f"{counts['set aside']} messages were set aside. See: kfm events list")
            )
        return dg.SkipReason(", ".join(f"{count} {what}" for what, count in counts.items()) or "Nothing new.")

    def deliver(self, context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Delivers what steps have left in the outbox."""
        project = self._project(context)
        engine = project.engine
        lines = [f"Delivered: {drain(engine, TICK_SECONDS, project=project).delivered:,}."]
        ours, failing = {each.name for each in engine.receivers}, False
        for each in health.backlog(engine):
            lines.append(f"{each.sink}: {each.pending:,} pending, {each.failed:,} failed.")
            if each.sink not in ours:
                # It may be another project's, which delivers it.
                lines[-1] += " It is not a sink of these definitions. See: kfm outbox list"
            elif each.failed or each.last_error:
                step = "Mend the cause, then run: kfm outbox retry" if each.failed else "See: kfm outbox list"
                lines[-1] += f" {each.last_error} {step}"
                failing = True
            if each.cause:
                lines.append(f"{each.waits}. {each.cause}")
        said = self._for_the_ui("\n".join(lines))
        if failing:
            raise TickFailed(said)
        return dg.SkipReason(said)

    def report_heads(self, context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Keeps the assets' pages true: reports the versions and verdicts that Dagster has not heard of."""
        project, deadline = self._project(context), time.monotonic() + TICK_SECONDS
        swept = unreported.sweep(
            project, context.instance, self._datasets(project), context.cursor or "", deadline
        )
        more = " More follow." if swept.cursor is None else ""
        return dg.SensorResult(skip_reason=f"Reported {swept.count} heads.{more}", cursor=swept.cursor)

    def _for_the_ui(self, text: str) -> str:
        return with_jobs(text, io_manager_key=self.io_manager_key)

    def _project(self, context: dg.SensorEvaluationContext) -> Project:
        engine = engine_in(context.resources, self.io_manager_key, "kfm.sensors")
        if context.repository_def is None:
            raise UsageError("These sensors need the definitions: build_sensor_context(definitions=...).")
        return Project(engine, Graph(context.repository_def.asset_graph), self.io_manager_key)

    def _datasets(self, project: Project) -> list[str]:
        """An asset that has been given another key since is known by its op."""
        if self.assets is None:
            return list(project.keys)
        keys = {key for each in self.assets for key in each.keys}
        moved = {id(each.node_def) for each in self.assets if not each.keys & set(project.keys.values())}
        return [
            dataset
            for dataset, key in project.keys.items()
            if key in keys or id(project.graph.assets(key).node_def) in moved
        ]
