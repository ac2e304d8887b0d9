"""Jobs that remove what may no longer be shown or kept."""

from collections.abc import Iterator, Sequence

import dagster as dg
from pydantic import Field

from kfm_dagster.engine import checkout
from kfm_dagster.engine import places as public_places
from kfm_dagster.engine.admin import purge as purges
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.takedown import Takedown
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.jobs.call import WHO, WHY, Call, Decision, blank, signing

BEYOND_US = "Backups, downloads and the source's own files are out of reach."


class _Takedown(Decision):
    dataset: str = Field(
        description="The dataset to take out of public view, with all that was built from it."
    )
    partition: str | None = blank("Default: all of them.")
    earlier: bool = Field(False, description="Only the versions before the published one.")
    erase: bool = Field(False, description="Also erase the bytes for good. It needs `confirm`.")
    confirm: str | None = blank("To erase, write the dataset's name here again.")
    lift: bool = Field(False, description="End the takedown, so that runs make public copies again.")
    signatures: list[str] = Field([], description="To lift, the approvers' signatures: each file's text.")
    dry_run: bool = Field(
        False, description="Only log what it would reach, or what must be signed to lift it."
    )


class _Purge(Decision):
    dataset: str = Field(description="The dataset that has the bytes.")
    partition: str | None = blank("Its partition, if it has any.")
    checksum: str | None = blank("The bytes, from kfm_history or a dry run. 8 digits are enough.")
    source: bool = Field(True, description="Erase the snapshots behind them too.")
    downstream: bool = Field(False, description="Also erase all that was built from them.")
    only: bool = Field(False, description="Leave what was built from them.")
    lift: bool = Field(False, description="Allow purged bytes again. This does not bring them back.")
    dry_run: bool = Field(False, description="Only log what it would erase. Default bytes: the head.")


class _Places(dg.Config):
    forget: str | None = blank("The URL of a former place that you answer for. It needs `who` and `reason`.")
    who: str | None = blank(WHO)
    reason: str | None = blank(WHY)


def takedown(call: Call, form: _Takedown) -> None:
    """Take a dataset, and all that was built from it, out of public view. It can also erase, or be lifted."""
    project, asked = call.project, call.asked(form)
    target = Slot(call.dataset(form.dataset), form.partition or "")
    if form.erase if form.lift else form.signatures:
        raise UsageError("`lift` takes no `erase`, and only `lift` takes signatures.")
    request = Takedown(
        call.engine, project.definitions(), target, form.earlier, form.erase, project.stored_elsewhere
    )
    in_force = any(
        (each.action, each.target, "earlier" in each.grounds) == ("takedown", target, form.earlier)
        for each in versions.state(call.engine, CONTROLS).standing
    )
    if form.lift:
        if form.dry_run or not call.is_repeat(stands=not in_force):
            _lift(call, form, request, asked)
        return
    if form.dry_run:
        call.say(*request.plan().lines(), BEYOND_US)
        return
    if form.erase and form.confirm != form.dataset:
        call.say(*request.plan().lines())
        raise Refused(
            f"Nothing was done. Erasing cannot be undone, so repeat the name as `confirm`: {form.dataset}"
        )
    # A repeat finishes what a killed run left. But with `earlier`, it would reach later versions too.
    if not in_force or (form.earlier and _has_published_since(call, target)):
        call.refuse_rerun()
    done = request.carry_out(asked)
    call.report(done.reached)
    call.say(*done.lines(), BEYOND_US)


def _has_published_since(call: Call, target: Slot) -> bool:
    """Since the first run of this launch was made."""
    first = call.context.instance.get_run_record_by_id(call.request.launch)
    latest = versions.latest(call.engine, target.dataset).values()
    heads = (each for each in latest if each.artifact and target.partition in ("", each.slot.partition))
    return first is None or any(each.at > first.create_timestamp for each in heads)


def _lift(call: Call, form: _Takedown, request: Takedown, asked: Asked) -> None:
    statement = request.lift_request()
    if statement.quorums and (form.dry_run or not form.signatures):
        call.ask_to_sign(statement)
    if form.dry_run:
        call.say(f"Would lift the takedown of {request.target}.")
    elif missing := request.lift(asked, signing(form.signatures)):
        raise Refused(f"The signatures are on record. The takedown stands, and lifting it needs {missing}.")
    else:
        call.say(
            f"The takedown of {request.target} is lifted. Its next run may publish. Erased bytes stay purged."
        )


def purge(call: Call, form: _Purge) -> None:
    """Erase an artifact's bytes for good, and keep the record of it."""
    engine, asked, slot = call.engine, call.asked(form), call.slot(form.dataset, form.partition)
    if form.downstream and form.only:
        raise UsageError("Give `downstream` or `only`, not both.")
    controls = versions.state(engine, CONTROLS)
    if form.lift:
        if form.downstream or form.only or form.dry_run or not form.source:
            raise UsageError("`lift` takes only `checksum`. Without that, it lifts all of the slot's purges.")
        purged = controls if form.checksum else versions.state(engine, slot)
        left = {each.subject for each in purged.standing if each.action == "purge"}
        again = left & {each.decision.subject for each in call.latest} if form.checksum else left
        if not call.is_repeat(stands=not again):
            lifted = purges.lift(engine, slot, form.checksum or None, asked)
            call.say(f"A run may store these again: {', '.join(lifted)}")
        return
    checksums = purges.named(engine, slot, form.checksum or None, source=form.source)
    definitions, reach = call.project.definitions(), form.downstream if form.downstream or form.only else None
    call.say(*erasures(purges.plan(engine, slot, checksums, definitions, reach), erased_too=form.downstream))
    if form.dry_run or not form.checksum:
        # The head may be another by the time that a form is launched again.
        filled = {**form.model_dump(exclude_defaults=True), "checksum": checksums[0], "dry_run": False}
        advice = f"Nothing was erased. To erase these bytes for good, {call.launch('purge', filled)}"
        if not form.dry_run:
            raise Refused(f"A purge needs the checksum. {advice}")
        call.say(advice)
        return
    if not controls.decisions("purge", checksums[0]):
        call.refuse_rerun()
    done = purges.purge(engine, slot, checksums, definitions, asked, reach)
    holders = {each for one in done.erasures for each in one.holders}
    call.report(holders)
    touched = {each.dataset for each in holders}
    folders = [*checkout.holding(engine, touched), *done.out_of_reach]
    call.say(purged_except(call.project.stored_elsewhere(touched), folders))


def erasures(found: purges.Purge, *, erased_too: bool) -> Iterator[str]:
    """What a purge reaches, in words."""
    for erasure in found.erasures:
        yield f"Erases {erasure.checksum}, with its public copies."
        for title, some in (("Held by", erasure.holders), ("Left with no published version", erasure.heads)):
            if some:
                yield f"  {title}: {listed(some)}"
    for checksum, others in found.kept.items():
        yield f"Keeps {checksum}, which {listed(others)} has too."
    if found.derived and not erased_too:
        yield f"Made from it, and not erased with it: {listed(found.derived, 40)}"


def purged_except(elsewhere: Sequence[str], folders: Sequence[str]) -> str:
    stored = [f"what other IO managers store: {listed(elsewhere)}"] if elsewhere else []
    return f"Purged. {BEYOND_US}" + "".join(f" So is {each}." for each in (*stored, *folders))


def places(call: Call, form: _Places) -> None:
    """List where public copies go, and answer for a former place that could not be cleared."""
    engine = call.engine
    engine.require_ledger()
    if form.forget:
        asked, left = call.asked(form), {each.url for each in public_places.left(engine)}
        if not call.is_repeat(stands=all(each.decision.subject not in left for each in call.latest)):
            datasets = public_places.forget(engine, form.forget, asked.to("forget"))
            call.say(f"You answer for the copies of {listed(datasets)} in {form.forget}.")
    call.say(f"Public copies go to: {', '.join(each.url for each in public_places.today(engine))}")
    for place, datasets in public_places.left(engine).items():
        call.say(f"{public_places.describe(place, datasets)} {public_places.advice(place)}")
