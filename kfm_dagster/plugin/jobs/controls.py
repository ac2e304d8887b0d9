"""Jobs that stop and allow new publications."""

import shlex

from pydantic import Field

from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.queries import versions
from kfm_dagster.model import clock
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.plugin.jobs.call import Call, Decision, blank


class _Freeze(Decision):
    dataset: str | None = blank("Default: everything.")


class _Override(Decision):
    pipeline: str = Field(description="The asset group whose error budget is spent.")
    hours: float = Field(description="How long it lasts. It replaces an earlier one.")


def freeze(call: Call, form: _Freeze) -> None:
    """Stop new publications. Duplicates, replay and rollback still work."""
    asked, dataset = call.asked(form), call.dataset(form.dataset) if form.dataset else None
    standing = versions.state(call.engine, CONTROLS).decisions("freeze", dataset)
    if not call.is_repeat(stands=any(each.decision in standing for each in call.latest)):
        decisions.freeze(call.engine, dataset, asked)
        command = f"kfm unfreeze {shlex.quote(dataset)}" if dataset else "kfm unfreeze"
        call.say(f"Froze {dataset or 'everything'}. To go on: {command} --reason REASON")


def unfreeze(call: Call, form: _Freeze) -> None:
    """Lift a freeze."""
    asked, frozen, dataset = call.asked(form), decisions.frozen(call.engine), form.dataset or None
    # A dataset that was frozen may have been removed since.
    if dataset and dataset not in frozen:
        dataset = call.earlier[-1].decision.subject if call.earlier else call.dataset(dataset)
    if not call.is_repeat(stands=dataset not in frozen):
        decisions.unfreeze(call.engine, dataset, asked)
        call.say(f"Lifted the freeze on {dataset or 'everything'}.")
    if left := decisions.still_frozen(call.engine):
        call.say(f"Still frozen: {'; '.join(left)}.")


def override(call: Call, form: _Override) -> None:
    """Let a pipeline publish for a while with a red error budget."""
    asked, known = call.asked(form), {each.pipeline for each in call.project.definitions().values()}
    standing = versions.state(call.engine, CONTROLS).decisions("override", form.pipeline)
    own = (each.decision.until for each in call.latest if each.decision in standing)
    until = next((each for each in own if each and each > clock.now()), None)
    if not call.is_repeat(stands=until is not None):
        until = decisions.override_for(call.engine, form.pipeline, known, form.hours, asked)
    call.say(f"{form.pipeline} may publish with a red budget until {until:%Y-%m-%d %H:%M} UTC.")
