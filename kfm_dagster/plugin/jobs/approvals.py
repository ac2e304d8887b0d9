"""Jobs that answer held results."""

from pydantic import Field

from kfm_dagster.engine.admin import approvals
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import Decision as Action
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.plugin import hints
from kfm_dagster.plugin.jobs.call import Call, Decision, blank, signing

_SHORTEST = 8


class _Answer(Decision):
    dataset: str = Field(description="The dataset whose result is held.")
    partition: str | None = blank("Its partition, if it has any.")
    checksum: str | None = blank(
        "The result that you looked at, as in the form from kfm_held. 8 digits are enough."
    )
    checksums: dict[str, str] = Field({}, description="For several partitions: each one's checksum.")


class _Approval(_Answer):
    signatures: list[str] = Field(
        [], description="The approvers' signatures, if it needs any: each file's text."
    )


class _Revoke(Decision):
    dataset: str = Field(description="The dataset whose approvals are taken back.")
    partition: str | None = blank("Default: all of them.")


def approve(call: Call, form: _Approval) -> None:
    """Publish results that are held for approval. kfm_held shows them, with this form filled in."""
    asked, shown = call.asked(form), _unanswered(call, form, "approve")
    definition = call.project.definition(call.dataset(form.dataset))
    results = approvals.approve_each(call.engine, definition, shown, asked, signing(form.signatures))
    call.report(list(_named(call, form)))
    problems = []
    for each in results:
        if isinstance(each, Refused):
            problems.append(str(each))
        elif each.head:
            call.say(f"Approved and published {each.slot}, as version {each.head.sequence}.")
        else:
            problems.append(f"The signatures are on record, and {each.slot} still needs {each.missing}.")
    if problems:
        raise Refused("\n".join([*problems, _look(call, form)]))


def reject(call: Call, form: _Answer) -> None:
    """Turn down results that are held for approval. They can still be approved later."""
    asked, problems = call.asked(form), []
    for slot, checksum in _unanswered(call, form, "reject").items():
        try:
            approvals.reject(call.engine, call.project.definition(slot.dataset), slot, checksum, asked)
            call.say(f"Rejected the held result of {slot}. The same bytes will not be held again.")
        except Refused as error:
            problems.append(str(error))
    call.report(list(_named(call, form)))
    if problems:
        raise Refused("\n".join([*problems, _look(call, form)]))


def revoke(call: Call, form: _Revoke) -> None:
    """Take approvals back. What rested on them leaves public view."""
    asked, targets = call.asked(form), call.slots(form.dataset, form.partition)
    dataset = call.dataset(form.dataset)
    states = versions.states(call.engine, dataset)
    standing = (each for slot in targets if slot in states for each in states[slot].standing)
    if not call.is_repeat(stands=all(each.action != "approve" for each in standing)):
        revoked = approvals.revoke(call.engine, call.project.declared_or_bare(dataset), targets, asked)
        call.report(revoked)
        call.say(*(f"Revoked the approvals of {each}. Its next run holds it again." for each in revoked))


def _look(call: Call, form: _Answer) -> str:
    slot = Slot(form.dataset, form.partition or "")
    return f"To see what is held, {call.launch('held', hints.form_of(slot))}"


def _named(call: Call, form: _Answer) -> dict[Slot, str]:
    if form.checksums and (form.partition or form.checksum):
        raise UsageError("Give either `checksums`, or `partition` and `checksum`.")
    given = form.checksums or {form.partition or "": form.checksum or ""}
    if not all(each.strip() for each in given.values()):
        raise UsageError(
            f"An answer needs the checksum of the result that you looked at. {_look(call, form)}"
        )
    return {call.slot(form.dataset, partition): each.strip() for partition, each in given.items()}


def _unanswered(call: Call, form: _Answer, action: Action) -> dict[Slot, str]:
    """The result's identity, for each slot that does not have this answer yet."""
    found = {}
    for slot, given in _named(call, form).items():
        state = versions.state(call.engine, slot)
        results = (state.waiting and state.waiting.operation, versions.operation(call.engine, state.head))
        result = next((each for each in results if each and _begins(each.identity, given)), None)
        if result and _has_answer(state, action, result, by_this_form=bool(call.earlier)):
            call.say(f"That result of {slot} has this answer already. Nothing new was decided.")
        else:
            call.refuse_rerun(slot)
            own = (each.artifact.checksum for each in results if each)
            found[slot] = result.identity if result else next((e for e in own if _begins(e, given)), given)
    return found


def _begins(digest: str, given: str) -> bool:
    kind, _, whole = digest.partition(":")
    digits = given.lower().removeprefix(f"{kind}:")
    return len(digits) >= _SHORTEST and whole.startswith(digits)


def _has_answer(state: SlotState, action: Action, result: Operation, *, by_this_form: bool) -> bool:
    checksum = result.artifact.checksum
    waits = state.waiting is not None and state.waiting.operation.identity == result.identity
    if action == "reject":
        return waits and state.undecided is None
    # An output that waited only for its body's others has no approval of its own.
    approved = by_this_form or bool(state.decisions("approve", checksum))
    return approved and not waits and state.artifact is not None and state.artifact.checksum == checksum
