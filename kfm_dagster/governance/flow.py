"""How labels and sovereignty flow from inputs to results."""

from dataclasses import dataclass

from kfm_dagster.model.labels import Label, Protection, combined, strictest


@dataclass(frozen=True, slots=True)
class Ruling:
    """What a result is published under.

    `protection` and `public` apply only once someone has approved all the `grounds`, which are sentences.
    Until then the same bytes may stand as a head under `fallback`, and not in public.
    """

    protection: Protection
    public: bool
    grounds: tuple[str, ...]
    fallback: Protection


def rule(declared: Protection, inherited: Protection, envelope: Label | None, *, masked: bool) -> Ruling:
    strictest_of_all = combined([declared, inherited, Protection(envelope)])
    sovereignty = strictest_of_all.sovereignty
    label = strictest(declared.label or inherited.label, envelope)
    public = declared.label is label is Label.PUBLIC
    grounds = []
    if label != strictest_of_all.label and not (masked and inherited.label is not Label.RESTRICTED):
        grounds.append(f"it is declared {declared.label} but is built from {inherited.label} data")
    if public and sovereignty:
        grounds.append(f"it would make data under the sovereignty of {' and '.join(sovereignty)} public")
    return Ruling(
        Protection(label, sovereignty),
        public,
        tuple(grounds),
        combined([strictest_of_all, Protection(Label.SENSITIVE)]),
    )
