"""How labels and sovereignty flow from inputs to results, and when that needs an approval."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kfm_dagster.model.journal import Decided
from kfm_dagster.model.labels import Label, Protection, combined, strictest
from kfm_dagster.model.records import Publication
from kfm_dagster.model.state import SlotState

# Format 1 stored these two grounds as sentences.
_FORMAT_1 = {
    r"it is declared (\w+) but is built from (\w+) data": r"looser:\1:\2",
    r"(?s)it would make data under the sovereignty of (.*) public": r"sovereign:\1",
}


@dataclass(frozen=True, slots=True)
class Ruling:
    """What a result is published under.

    `protection` and `public` apply only once someone has approved all the `grounds`. Until then the same
    bytes may stand as a head under `fallback`, and not in public. Each ground is a code, which approvals
    store, with its explanation.
    """

    protection: Protection
    public: bool
    grounds: Mapping[str, str]
    fallback: Protection


def rule(declared: Protection, inherited: Protection, envelope: Label | None, *, masked: bool) -> Ruling:
    strictest_of_all = combined([declared, inherited, Protection(envelope)])
    sovereignty = strictest_of_all.sovereignty
    label = strictest(declared.label or inherited.label, envelope)
    public = declared.label is label is Label.PUBLIC and not strictest_of_all.takedowns
    grounds = {}
    if label != strictest_of_all.label and not (masked and inherited.label is not Label.RESTRICTED):
        why = f"it is declared {declared.label} but is built from {inherited.label} data"
        grounds[f"looser:{declared.label}:{inherited.label}"] = why
    if public and sovereignty:
        why = f"it would make data under the sovereignty of {' and '.join(sovereignty)} public"
        grounds["sovereign:" + " and ".join(sovereignty)] = why
    fallback = combined([strictest_of_all, Protection(Label.SENSITIVE)])
    return Ruling(replace(strictest_of_all, label=label), public, grounds, fallback)


def after_lift(ruling: Ruling, lifted: tuple[str, ...]) -> Ruling:
    """A lift frees the heads. An earlier version, and all that is built from one, needs an approval."""
    if not lifted:
        return ruling
    carried = Protection(takedowns=lifted)
    fallback = combined([ruling.fallback, carried])
    if not ruling.public:
        return replace(ruling, protection=combined([ruling.protection, carried]), fallback=fallback)
    why = (
        "it is, or is built from, a version that was taken down (if its inputs have not run since the "
        "takedown was lifted, run them first)"
    )
    grounds = {f"taken_down:{each}": why for each in lifted}
    return replace(ruling, grounds={**ruling.grounds, **grounds}, fallback=fallback)


def stored_grounds(stored: Iterable[str]) -> set[str]:
    """The codes of grounds that the ledger has, in any format."""
    found = set()
    for each in stored:
        old = [match.expand(code) for form, code in _FORMAT_1.items() if (match := re.search(form, each))]
        found.update(old or [each])
    return found


def approvals(state: SlotState, checksum: str, protection: Protection) -> list[Decided]:
    """The approvals of these bytes under this label that are signed as they must be."""
    head = state.head
    # Format 1 revoked nothing when a label became stricter.
    since = (
        head.at if head and strictest(head.protection.label, protection.label) != protection.label else None
    )
    return [
        each
        for each in state.decisions("approve", checksum)
        if each.label == protection.label
        and set(protection.approvers) <= {quorum.dataset for quorum in each.quorums}
        and (since is None or each.at > since)
    ]


def approved(state: SlotState, checksum: str, protection: Protection, grounds: Iterable[str]) -> bool:
    """An approval binds the slot, the bytes and the label, and covers only what its giver was shown."""
    given = approvals(state, checksum, protection)
    return set(grounds) <= stored_grounds(ground for each in given for ground in each.grounds)


def reached(
    state: SlotState, version: Publication, own: Protection, inherited: Protection, *, labelled: bool
) -> tuple[Protection, bool]:
    """A published version's protection once more has come to it, and whether it may still be public.

    Only a dataset that is `labelled` by its own declaration can be looser than what it inherits.
    """
    assert version.artifact
    had, checksum = version.protection, version.artifact.checksum
    whole = combined([had, own, inherited])
    kept = replace(whole, label=strictest(had.label, own.label))
    given = state.decisions("approve", checksum)
    signed = stored_grounds(ground for each in approvals(state, checksum, kept) for ground in each.grounds)
    looser = (each for each in Label if strictest(each, inherited.label) is each)
    spared = labelled and (
        (version.mask is not None and inherited.label is Label.SENSITIVE)
        or any(f"looser:{kept.label}:{each}" in signed for each in looser)
    )
    wanted = kept if spared else whole
    unsigned = whole.approvers != had.approvers and given and not signed
    if version.public and (whole.sovereignty != had.sovereignty or unsigned):
        wanted = combined([whole, Protection(Label.SENSITIVE)])
    unchecked = version.mask is None and not set(inherited.areas + own.areas) <= set(had.areas)
    return wanted, version.public and wanted.label is Label.PUBLIC and not (whole.takedowns or unchecked)
