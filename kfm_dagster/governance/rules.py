"""Comparing a dataset's rules with those that stood before."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kfm_dagster.model.labels import strictest, union
from kfm_dagster.model.records import MaskSettings
from kfm_dagster.model.rules import Rules

# Whether the first areas together contain all of the second.
Contains = Callable[[Sequence[str], Sequence[str]], bool]


def stricter_of(stood: Rules, declared: Rules, contains: Contains, *, sovereign: bool) -> Rules:
    """The declared rules, with every loosening that needs an approval left out."""
    mask_holds = stood.mask is None or (declared.mask is not None and declared.mask.satisfies(stood.mask))
    areas_hold = set(stood.areas) <= set(declared.areas) or contains(declared.areas, stood.areas)
    authority = stood if stood.approvers else declared
    guarded = sovereign or stood.sovereignty
    label = strictest(stood.label, declared.label)
    return replace(
        declared,
        # Leaving `public` out publishes less, not more.
        label=label if guarded and label != "public" else declared.label,
        sovereignty=union([stood.sovereignty, declared.sovereignty]),
        mask=declared.mask if mask_holds else stood.mask,
        areas=declared.areas if areas_hold else union([stood.areas, declared.areas]),
        approvers=authority.approvers,
        approvals=authority.approvals,
    )


def differences(before: Rules, after: Rules) -> Iterator[str]:
    """Each as a phrase, such as "the label from restricted to public"."""
    old, new = _in_words(before), _in_words(after)
    yield from (f"the {part} from {old[part]} to {new[part]}" for part in old if old[part] != new[part])


def _in_words(rules: Rules) -> dict[str, str]:
    keys = ", ".join(f"...{each[-8:]}" for each in rules.approvers)
    return {
        "label": rules.label or "none",
        "sovereignty": " and ".join(rules.sovereignty) or "none",
        "mask": _mask_in_words(rules.mask) if rules.mask else "none",
        "protected areas": ", ".join(each.rpartition(":")[2][:12] for each in rules.areas) or "none",
        "approvers": f"{rules.approvals} of {keys}" if keys else "none",
    }


def _mask_in_words(mask: MaskSettings) -> str:
    more = [
        *([f"keeping {', '.join(mask.keep)}"] if mask.keep else []),
        *([f"at least {mask.min_count} in a cell"] if mask.min_count > 1 else []),
        *([f"by {mask.latitude} and {mask.longitude}"] if mask.latitude else []),
        *([f"within {mask.bounds}"] if mask.bounds else []),
    ]
    return f"resolution {mask.resolution}" + (f" ({'; '.join(more)})" if more else "")
