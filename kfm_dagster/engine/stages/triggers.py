"""What a step can see of a slot without reading its source. Sensors compare it with what they see.

A trigger is a digest, and then after a space the digest of the source file's stamp, if that is known.
"""

from collections.abc import Sequence

from kfm_dagster.engine.work import Definition
from kfm_dagster.model.keys import digest, sha256
from kfm_dagster.model.records import Input, Revision
from kfm_dagster.model.state import SlotState

# In place of a stamp: there is no file, or it was read so soon after a write that another could hide.
GONE, UNSETTLED = "gone", "unsettled"


def trigger(
    definition: Definition, state: SlotState, chosen: Revision | None, inputs: Sequence[Input]
) -> str:
    envelope = chosen.envelope if chosen else None
    return _short(
        (
            (definition.dataset_version, definition.code_version, _gates(definition)),
            (definition.protection, definition.mask_settings, definition.about),
            state.invalidations,
            chosen and (chosen.uri, chosen.revision),
            envelope and (envelope.care_label, envelope.parameters and digest(envelope.parameters)),
            sorted(
                repr((each.argument, each.slot, each.effect or each.version, each.artifact, each.protection))
                for each in inputs
            ),
        )
    )


def stamped(trigger: str | None, stamp: str | None) -> str:
    plain = (trigger or "").partition(" ")[0]
    return f"{plain} {_short(stamp)}" if stamp else plain


def covers(earlier: str | None, wanted: str) -> bool:
    """Whether `wanted` shows nothing new. If it has no stamp, it says nothing about the file."""
    return wanted in (earlier, stamped(earlier, None))


def on_the_web(revision: Revision) -> bool:
    return revision.uri.startswith(("http://", "https://"))


def _gates(definition: Definition) -> object:
    try:
        return sorted(definition.fingerprints.items())
    except Exception:
        # Judging reports the broken gate.
        return None


def _short(value: object) -> str:
    return sha256(repr(value))[-20:]
