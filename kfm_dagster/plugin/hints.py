"""Naming, in a message for Dagster's UI, the job and the form that do what its `kfm` commands do."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kfm_dagster.model.commands import WORD, as_called
from kfm_dagster.model.records import Slot

Form = Mapping[str, object]
# Left empty, since a decision is refused until a person has filled them in.
UNSIGNED: Form = {"who": "", "reason": ""}

_MOST = 5
_ARGUMENT, _VALUE = re.compile(f" (?!--)({WORD})"), re.compile(f" ({WORD})")
_OPTION = re.compile(" --([a-z-]+)")


@dataclass(frozen=True, slots=True)
class _Job:
    """The fields that a command's `arguments`, `options` and `flags` fill. `fixed` ones are always given."""

    action: str
    arguments: str = ""
    options: str = ""
    flags: str = ""
    fixed: Form = field(default_factory=dict)


_JOBS = {
    "plan": _Job("plan", "dataset", "partition"),
    "status": _Job("plan", "dataset", "partition"),
    "history": _Job("history", "dataset", "partition"),
    "events list": _Job("history", "dataset", "partition"),
    "get": _Job("held", "dataset", "partition"),
    "approve": _Job("approve", "dataset", "partition", "revoke", UNSIGNED),
    "reject": _Job("reject", "dataset", "partition", "", UNSIGNED),
    "rollback": _Job("rollback", "dataset", "partition to run", "downstream dry-run", UNSIGNED),
    "invalidate": _Job("invalidate", "dataset", "partition", "", UNSIGNED),
    "accept": _Job("accept", "dataset", "partition", "", UNSIGNED),
    "takedown": _Job("takedown", "dataset", "partition", "earlier erase lift dry-run", UNSIGNED),
    "purge": _Job("purge", "dataset", "partition checksum", "downstream only no-source lift", UNSIGNED),
    "freeze": _Job("freeze", "dataset", fixed=UNSIGNED),
    "unfreeze": _Job("unfreeze", "dataset", fixed=UNSIGNED),
    "override": _Job("override", "pipeline", "hours", fixed=UNSIGNED),
    "events withdraw": _Job("withdraw", "id", fixed=UNSIGNED),
    "outbox list": _Job("outbox", options="sink"),
    "outbox drain": _Job("outbox", fixed={"drain": True}),
    "outbox retry": _Job("outbox", "", "sink", "heads", {"retry": True}),
    "outbox forget": _Job("outbox", "sink", fixed={"forget": True}),
    "outbox skip": _Job("skip", "sink dataset", "partition", fixed=UNSIGNED),
    "places": _Job("places", options="forget"),
    "verify": _Job("verify", "dataset", flags="deep repair"),
}
# Put into each of our own commands, to tell them from users' text that only looks like one.
_OURS = "\0"
_COMMAND = re.compile(rf"kfm '{_OURS}' ({'|'.join(_JOBS)})\b")


def with_jobs(
    message: str, *, io_manager_key: str = "io_manager", held: Mapping[Slot, str] | None = None
) -> str:
    """The message, and then a line for each of its commands that one of `kfm.jobs()` can do.

    `held` has the checksums of the results that the message is about. An approval needs one, so without it
    the line names the job that shows it.
    """
    found = (_on_screen(action, form, held or {}) for action, form in _commands(message))
    lines = dict.fromkeys(f"In the UI: {launch(action, form, io_manager_key)}" for action, form in found)
    return "\n".join([message, *[each for each in list(lines)[:_MOST] if each not in message]])


def job_name(action: str, io_manager_key: str) -> str:
    return f"kfm_{action}" + ("" if io_manager_key == "io_manager" else f"_{io_manager_key}")


def launch(action: str, form: Form, io_manager_key: str) -> str:
    """The job, and its run config as one line of YAML that the Launchpad takes."""
    name = job_name(action, io_manager_key)
    fields = ", ".join(f"{key}: {_yaml(value)}" for key, value in form.items())
    return f"launch the job {name}" + (
        f" with {{ops: {{{name}_form: {{config: {{{fields}}}}}}}}}" * bool(form)
    )


def form_of(slot: Slot) -> dict[str, object]:
    return {"dataset": slot.dataset, **({"partition": slot.partition} if slot.partition else {})}


def _yaml(value: object) -> str:
    """JSON is YAML, except for its escapes of the characters beyond 16 bits."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def _commands(message: str) -> Iterator[tuple[str, dict[str, object]]]:
    at, message = 0, as_called(message, [_OURS], {each.split()[0] for each in _JOBS})
    while command := _COMMAND.search(message, at):
        job, at, form = _JOBS[command[1]], command.end(), dict[str, object]()
        for name in job.arguments.split():
            if word := _ARGUMENT.match(message, at):
                form[name], at = _value(name, word[1]), word.end()
        while option := _OPTION.match(message, at):
            name, at = option[1], option.end()
            if name in job.flags.split():
                form[name.removeprefix("no-").replace("-", "_")] = not name.startswith("no-")
            elif name in job.options.split() and (word := _VALUE.match(message, at)):
                form[name], at = _value(name, word[1]), word.end()
            elif word := _ARGUMENT.match(message, at):
                at = word.end()
        if not message.startswith(" --help", command.end()):
            yield job.action, {**form, **job.fixed}


def _value(name: str, word: str) -> object:
    [text] = shlex.split(word)
    if name in ("to", "hours"):
        # What is not a number stays text, which the Launchpad refuses until it is replaced.
        return json.loads(text) if re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?", text) else text
    return "" if (name, text) == ("id", "ID") else text


def _on_screen(action: str, form: dict[str, object], held: Mapping[Slot, str]) -> tuple[str, Form]:
    """Where a job takes other fields than its command."""
    if form.pop("revoke", False):
        return "revoke", form
    if action == "places" and form:
        return action, {**form, **UNSIGNED}
    if action in ("approve", "reject"):
        slot = Slot(str(form.get("dataset", "")), str(form.get("partition", "")))
        if slot not in held:
            return "held", form_of(slot)
        return action, {**form_of(slot), "checksum": held[slot], **UNSIGNED}
    return action, form
