"""The job that finds held results, and gives the forms that answer them."""

from collections.abc import Sequence
from itertools import groupby

from kfm_dagster.engine.admin import approvals
from kfm_dagster.engine.queries.held import Unpublished, comparison, unpublished
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.names import counted, listed
from kfm_dagster.plugin import hints
from kfm_dagster.plugin.jobs.call import Call
from kfm_dagster.plugin.jobs.views import Selection

_IN_DETAIL = 20
_HEADERS = ("Slot", "Status", "Why", "Label", "Checksum", "Differences")


def held(call: Call, form: Selection) -> None:
    """List the held and rejected results: why, how they differ, and how to answer. It changes nothing."""
    call.engine.require_ledger()
    if form.dataset and form.partition:
        call.slot(form.dataset, form.partition)
    names = call.datasets(form.dataset)
    found = [each for name in names for each in unpublished(call.engine, name) if form.has(each.slot)]
    found.sort(key=lambda each: (not each.is_held, each.slot))
    waiting = [each for each in found if each.is_held]
    definitions = {
        name: call.project.declared_or_bare(name) for name in {each.slot.dataset for each in found}
    }
    rows = []
    for at, each in enumerate(found):
        # Nothing says how a dataset that has left the definitions is to be protected.
        load = at < _IN_DETAIL and each.slot.dataset in call.project.keys
        differs = comparison(call.engine, definitions[each.slot.dataset], each, load=load)
        rows.append((each.slot, each.status, each.why, _label(each), _short(each.checksum), differs))
        if at < _IN_DETAIL:
            _tell(call, each, differs)
    for dataset, group in groupby(waiting, lambda each: each.slot.dataset):
        _answer_all(call, dataset, list(group))
    summary = (
        f"{counted(len(waiting), 'result')} held for approval, and {len(found) - len(waiting):,} rejected."
    )
    more = f" Only {_IN_DETAIL} are shown in detail. Name a partition for another." * (
        len(found) > _IN_DETAIL
    )
    call.say(summary + more)
    call.context.add_output_metadata({"summary": summary})
    call.table("results", _HEADERS, rows)


def _short(digest: str) -> str:
    return digest.partition(":")[2][:16]


def _label(result: Unpublished) -> str:
    protection = result.waiting.protection
    return ", under ".join([protection.label or "none", *protection.sovereignty])


def _tell(call: Call, result: Unpublished, differs: str) -> None:
    slot = result.slot
    lines = [f"{slot} is {result.status}. Label: {_label(result)}.", f"Why: {result.why}", differs]
    if others := [name for name, _ in result.waiting.operation.outputs if name != slot.dataset]:
        lines.append(f"An answer also applies to {listed(others)}, which the same body made.")
    if slot.dataset not in call.project.keys:
        call.say("\n".join([*lines, "This code location does not declare it, and so cannot answer it."]))
        return
    form = {**hints.form_of(slot), "checksum": _short(result.waiting.operation.identity), **hints.UNSIGNED}
    answerable = result.is_held or result.declined
    if answerable:
        lines.append(f"To publish it, {call.launch('approve', form)}")
    if result.is_held:
        lines.append(f"To turn it down, {call.launch('reject', form)}")
    if not answerable:
        lines.append("It cannot be approved. Correct the data, the code or the gate, and run it again.")
    call.say("\n".join(lines))
    if answerable:
        try:
            request = approvals.request(call.engine, call.project.definition(slot.dataset), slot)
        except Refused as error:
            call.say(str(error))
            return
        if request.quorums:
            call.ask_to_sign(request)


def _answer_all(call: Call, dataset: str, results: Sequence[Unpublished]) -> None:
    if len(results) > 1 and dataset in call.project.keys:
        checksums = {each.slot.partition: _short(each.waiting.operation.identity) for each in results}
        form = {"dataset": dataset, "checksums": checksums, **hints.UNSIGNED}
        call.say(f"To publish all {len(results):,} of {dataset}, {call.launch('approve', form)}")
