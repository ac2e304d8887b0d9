"""How labels and sovereignty flow from inputs to results, and when that needs an approval."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kfm_dagster.model.labels import Label, Protection, combined, strictest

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
    public = declared.label is label is Label.PUBLIC
    grounds = {}
    if label != strictest_of_all.label and not (masked and inherited.label is not Label.RESTRICTED):
        why = f"it is declared {declared.label} but is built from {inherited.label} data"
        grounds[f"looser:{declared.label}:{inherited.label}"] = why
    if public and sovereignty:
        why = f"it would make data under the sovereignty of {' and '.join(sovereignty)} public"
        grounds["sovereign:" + " and ".join(sovereignty)] = why
    fallback = combined([strictest_of_all, Protection(Label.SENSITIVE)])
    return Ruling(Protection(label, sovereignty), public, grounds, fallback)


def stored_grounds(stored: Iterable[str]) -> set[str]:
    """The codes of grounds that the ledger has, in any format."""
    found = set()
    for each in stored:
        old = [match.expand(code) for form, code in _FORMAT_1.items() if (match := re.search(form, each))]
        found.update(old or [each])
    return found
