"""From a piece of work to the recipe that its key is made from."""

from collections.abc import Sequence

from kfm_dagster.engine.stages import snapshots
from kfm_dagster.engine.stages.inputs import inherited, read_inputs
from kfm_dagster.engine.stages.retrying import retry_policy
from kfm_dagster.engine.stages.tighten import tighten
from kfm_dagster.engine.stages.triggers import trigger
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Upstream, Work
from kfm_dagster.model import clock
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.keys import digest
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Input, Recipe


def read_and_tighten(turn: Turn, upstreams: Sequence[Upstream]) -> tuple[Input, ...]:
    """Read the inputs' heads and apply their labels, before anything that can fail for another cause."""
    inputs = read_inputs(turn.session, upstreams)
    tighten(turn, inherited(inputs), None)
    turn.protection = combined([turn.definition.protection, inherited(inputs)])
    if turn.protection.sovereignty:
        turn.lock_dataset()
        inputs = read_inputs(turn.session, upstreams)
    return inputs


def resolve(turn: Turn, work: Work, inputs: tuple[Input, ...], scan_error: Exception | None) -> Recipe:
    definition, source = work.definition, work.definition.source
    if scan_error:
        raise scan_error
    chosen = snapshots.choose(turn, source) if source else None
    if chosen and chosen.care_label:
        tighten(turn, inherited(inputs), chosen.care_label)
        turn.protection = combined([turn.protection, Protection(chosen.care_label)])
    turn.retry = retry_policy(turn, work)
    if work.force and work.force not in turn.state.forced:
        reason = "The run is tagged kfm/force."
        with turn.transaction():
            turn.append(
                Decided(
                    action="invalidate",
                    who=f"run {work.force}",
                    reason=reason,
                    at=clock.now(),
                    subject=work.force,
                )
            )
    turn.trigger = trigger(definition, turn.state, chosen, inputs)
    return Recipe(
        slot=turn.slot,
        dataset_version=definition.dataset_version,
        code_version=definition.code_version,
        config={name: digest(value, f"config.{name}") for name, value in work.config.items()},
        source=snapshots.snapshot(turn, source, chosen, work.warn) if source and chosen else None,
        mask=definition.mask_settings,
        invalidations=turn.state.invalidations,
        inputs=inputs,
    )


def is_volatile(work: Work, upstreams: Sequence[Upstream]) -> bool:
    definition = work.definition
    if definition.plain or definition.volatile is not None:
        return definition.plain or bool(definition.volatile)
    unversioned = any(not each.in_ledger and each.version is None for each in upstreams)
    return unversioned or (definition.source is None and not upstreams)
