"""A check may read an asset that its own is not built from. That asset must have its turn first."""

from collections.abc import Collection, Iterator, Sequence

import dagster as dg

from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Result
from kfm_dagster.model.records import Outcome
from kfm_dagster.model.state import OUTPUTS
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.checks.adopted import check_gates
from kfm_dagster.plugin.graph import Graph

_MOST_RETRIES, _LONGEST_WAIT = 20, 60.0
_EVENT = dg.DagsterEventType
_TURNS = {_EVENT.ASSET_MATERIALIZATION, _EVENT.STEP_FAILURE, _EVENT.STEP_SKIPPED, _EVENT.STEP_UP_FOR_RETRY}


def in_order(graph: Graph, keys: Sequence[dg.AssetKey]) -> list[dg.AssetKey]:
    """`keys` come upstream first. Each now also comes after what its blocking checks read, where it can."""
    position, ordered = {key: at for at, key in enumerate(keys)}, dict[dg.AssetKey, None]()
    before = {key: graph.readable(key) & position.keys() - set(graph.assets(key).keys) for key in keys}
    read = {key: read_by_checks(graph, key) for key in keys}
    for key in keys:
        # Dagster too runs an asset only after its parents' checks, and so after all that those read.
        for other in sorted(
            {*read[key], *(other for each in before[key] for other in read[each])} & position.keys()
        ):
            if key not in _behind(before, other):
                before[key].add(other)
    for key in keys:
        waiting = [key]
        while waiting:
            if first := before[waiting[-1]] - ordered.keys():
                waiting.append(min(first, key=position.__getitem__))
            else:
                ordered[waiting.pop()] = None
    return list(ordered)


def check_selection(graph: Graph, keys: Collection[dg.AssetKey]) -> list[dg.AssetCheckKey] | None:
    """None if a run of these assets can have all their checks. Dagster cannot run part of most functions."""
    loaded = [each for key in keys for each in graph.checks(key)]
    whole = [
        each.spec.key
        for each in loaded
        if each.definition.can_subset or all(other.asset_key in keys for other in each.definition.check_keys)
    ]
    own = {each for key in keys for each in graph.assets(key).check_keys if each.asset_key == key}
    return None if len(whole) == len(loaded) else sorted({*whole, *own})


def read_by_checks(graph: Graph, key: dg.AssetKey) -> set[dg.AssetKey]:
    """The other assets that its checks read, as gates."""
    gates = (
        check_gates(graph.definition(key)).values() if graph.checks(key) or graph.is_decorated(key) else ()
    )
    return {other for each in gates for other in each.others}


def _behind(before: dict[dg.AssetKey, set[dg.AssetKey]], key: dg.AssetKey) -> set[dg.AssetKey]:
    seen = set(waiting := [key])
    while waiting:
        waiting += (new := before[waiting.pop()] - seen)
        seen |= new
    return seen


def try_later(
    context: dg.AssetExecutionContext,
    definitions: Sequence[Definition],
    results: Sequence[Result],
    started: float,
) -> None:
    """Give the step back to Dagster, if only checks refused it whose other inputs this run has yet to make.

    The result is kept, so a body runs again only if it would in any step. One that may write is not risked.
    """
    gates = {(each.dataset, name): gate for each in definitions for name, gate in check_gates(each).items()}
    failed = [each for each in results if not each.attempt.outcome.ok]
    refusers = {
        (each.attempt.slot.dataset, check.gate)
        for each in failed
        for check in each.checks
        if check.fails("reject") and check.gate != OUTPUTS
    }
    writes = any(each.returns_nothing or (each.takes_resource and not each.read_only) for each in definitions)
    only_checks = (
        all(each.attempt.outcome is Outcome.REJECTED for each in failed) and refusers <= gates.keys()
    )
    if writes or not (refusers and only_checks) or context.retry_number >= _MOST_RETRIES:
        return
    graph = next(iter(gates.values())).graph
    selected = internals.asset_keys_of(context.job_def) - set(
        context.assets_def.node_keys_by_output_name.values()
    )
    coming = set(_still_to_come(context, graph, selected, started))
    if all(gates[each].others & coming for each in refusers):
        names = sorted({key.to_user_string() for each in refusers for key in gates[each].others & coming})
        context.log.info(
            f"Its checks also read {', '.join(names)}, so they are asked again after that has run."
        )
        raise dg.RetryRequested(_MOST_RETRIES, min(2.0**context.retry_number / 4, _LONGEST_WAIT))


def _still_to_come(
    context: dg.AssetExecutionContext, graph: Graph, selected: set[dg.AssetKey], started: float
) -> Iterator[dg.AssetKey]:
    """After a step has failed, there is no telling which others will still run."""
    entries = context.instance.all_logs(context.run.run_id, of_type=_TURNS)
    events = [each.dagster_event for each in entries if each.dagster_event and each.timestamp < started]
    if not any(each.is_step_failure for each in events):
        made, ended = (
            {each.asset_key for each in events},
            {each.step_key for each in events if not each.asset_key},
        )
        yield from (key for key in selected - made if graph.assets(key).node_def.name not in ended)
