"""One run of a job: what its form names, what it has decided before, and what it tells the operator."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dagster as dg
from pydantic import Field

from kfm_dagster.engine.admin import repeats
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.signing import Request, Signing
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.governance.signatures import NAMESPACE
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import hints, internals
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.io_manager import engine_in
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads

WHO = "Who asks. Dagster does not know, so this is recorded as you write it."
WHY = "Why, for the record."
_MOST_ROWS = 1000


def blank(description: str) -> Any:
    """A field that may be left empty. The Launchpad would not show one whose default is None."""
    return Field("", description=description)


class Decision(dg.Config):
    who: str = Field(description=WHO)
    reason: str = Field(description=WHY)


def signing(signatures: Sequence[str]) -> Signing:
    return Signing(signatures={str(at): f"{each.strip()}\n" for at, each in enumerate(signatures)})


@dataclass(frozen=True)
class Call:
    """`earlier` is what launches of the same form have decided, oldest first."""

    context: dg.OpExecutionContext
    project: Project
    # Gives the job that runs any of the project's assets.
    asset_job: Callable[[], dg.JobDefinition]
    request: repeats.Request
    earlier: Sequence[repeats.Taken] = ()

    @property
    def engine(self) -> Engine:
        return self.project.engine

    def asked(self, form: Any) -> Asked:
        if not (who := (form.who or "").strip()):
            raise UsageError("A decision needs the name of who asks, for the record.")
        return Asked(
            who, form.reason or "", Run(self.context.run_id, self.context.job_name), str(self.request)
        )

    def dataset(self, name: str) -> str:
        """A declared dataset, or one that only the ledger still knows."""
        if not self.project.keys:
            raise UsageError("This job knows no assets. For execute_in_process, write kfm.jobs(assets=...).")
        undeclared = name and name not in self.project.keys and self.engine.has_ledger
        return name if undeclared and name in versions.datasets(self.engine) else self.project.dataset(name)

    def datasets(self, name: str | None) -> list[str]:
        """The one that is named, or all that the ledger knows."""
        return [self.dataset(name)] if name else versions.datasets(self.engine)

    def slot(self, name: str, partition: str | None) -> Slot:
        slot = Slot(self.dataset(name), partition or "")
        if slot.dataset in self.project.keys and not versions.state(self.engine, slot).position:
            known = self.project.partitions(slot.dataset, self.context.instance)
            if slot.partition not in known:
                problem = f"has no partition {partition!r}" if partition else "is partitioned"
                advice = f"Name one such as {known[-1]!r}." if any(known) else "It has none."
                raise UsageError(f"{slot.dataset} {problem}. {advice}")
        return slot

    def slots(self, name: str, partition: str | None) -> list[Slot]:
        """The slot that is named, or with no partition, all of the dataset's that the ledger knows."""
        if partition:
            return [self.slot(name, partition)]
        return list(versions.states(self.engine, self.dataset(name)))

    @property
    def latest(self) -> list[repeats.Taken]:
        """What the form decided the last time that it decided anything."""
        return [each for each in self.earlier if each.launch == self.earlier[-1].launch]

    def is_repeat(self, *, stands: bool) -> bool:
        """Whether the form has been carried out and its result `stands`, so nothing is left to decide."""
        if not (stands and (self.earlier or self._succeeded_before)):
            self.refuse_rerun()
            return False
        # The first run may have died before it had told anyone.
        touched = {each.slot for each in self.latest}
        self.engine.deliver(touched)
        self.report(touched)
        by = f"Run {self.earlier[-1].launch[:8]}" if self.earlier else "An earlier run"
        self.say(f"{by} has done this already, and it still holds. Nothing new was decided.")
        return True

    def refuse_rerun(self, slot: Slot | None = None) -> None:
        """A retry or a re-execution must not apply an old decision to what has come since."""
        own = (each for each in self.earlier if each.launch == self.request.launch)
        if any(slot in (None, each.slot) for each in own) or self._succeeded_before:
            raise Refused(
                f"Run {self.request.launch[:8]} has done this already, and things have changed since. "
                "Nothing was done. To decide it again, launch a new run from the Launchpad."
            )

    @cached_property
    def _succeeded_before(self) -> bool:
        """Only Dagster knows of a run that found nothing to decide."""
        run = self.context.run
        _, group = (run.root_run_id and self.context.instance.get_run_group(run.root_run_id)) or ("", ())
        return any(
            each.is_success and each.run_config.get("ops") == run.run_config.get("ops") for each in group
        )

    def report(self, slots: Collection[Slot]) -> None:
        """Show the slots' heads on their assets' pages."""
        report_heads(self.project, self.context.instance, self.project.with_outputs(slots))

    def launch(self, action: str, form: hints.Form) -> str:
        return hints.launch(action, form, self.project.io_manager_key)

    def with_jobs(self, message: str) -> str:
        return hints.with_jobs(message, io_manager_key=self.project.io_manager_key)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.context.log.info(self.with_jobs(line))

    def table(self, name: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        if len(cells) > _MOST_ROWS:
            self.say(f"The table has the first {_MOST_ROWS:,} of {len(cells):,} rows. Ask for less.")
        records = [dg.TableRecord(dict(zip(headers, row, strict=True))) for row in cells[:_MOST_ROWS]]
        schema = dg.TableSchema([dg.TableColumn(each) for each in headers])
        self.context.add_output_metadata({name: dg.MetadataValue.table(records, schema)})

    def ask_to_sign(self, request: Request) -> None:
        self.say(
            f"Each approver of {request.slot} saves the next message as {request.file_name}, with one line "
            f"end after it, and signs it: ssh-keygen -Y sign -n {NAMESPACE} -f KEY {request.file_name}. "
            "The text of each .sig file goes into `signatures`."
        )
        self.context.log.info(request.statement.rstrip())


@contextmanager
def opened(
    context: dg.OpExecutionContext, key: str, assets: Sequence[dg.AssetsDefinition], form: dg.Config
) -> Iterator[Call]:
    """Two launches of one decision's form take turns, so that the second sees what the first has done."""
    engine = engine_in(context.resources, key, "kfm.jobs")
    if (whole := internals.graph_of_location(context)) is None:
        given = dg.Definitions(assets, resources=context.job_def.resource_defs)
        graph, asset_job = Graph(given.resolve_asset_graph()), given.resolve_implicit_global_asset_job_def
    else:
        graph, asset_job = Graph(whole), context.repository_def.get_implicit_global_asset_job_def
    asked = json.dumps([context.job_name, form.model_dump()], sort_keys=True)
    request = repeats.Request(sha256(asked)[-24:], context.run.root_run_id or context.run_id)
    call = Call(context, Project(engine, graph, key), asset_job, request)
    if not (isinstance(form, Decision) or getattr(form, "who", None)):
        yield call
        return
    engine.require_ledger()
    with repeats.alone(engine, request) as earlier:
        yield replace(call, earlier=earlier)
