"""Every line of public_surface.txt is a promise. Lines may be added, but none changed or removed."""

import inspect
from pathlib import Path

import click

import kfm_dagster as kfm
from kfm_dagster import testing
from kfm_dagster.cli.main import main


def all_commands(group, prefix=""):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from all_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        each.replace(annotation=each.empty) for each in parameters if not each.name.startswith(("_", "self"))
    ]
    return str(inspect.Signature(bare))


def surface():
    for name in kfm.__all__:
        thing = getattr(kfm, name)
        if hasattr(thing, "model_fields"):
            yield from (f"{name}({field}={each.default!r})" for field, each in thing.model_fields.items())
        elif name == "Candidate":
            yield from (
                f"{name}.{each}" for each in sorted({*dir(thing), *thing.__annotations__}) if each[0] != "_"
            )
        elif getattr(thing, "_is_protocol", False) or name == "KfmError":
            yield name
        else:
            yield name + signature(thing)
    for name in (
        "IdempotentIOManager.load",
        "Step.emit",
        "Inbox.claim",
        "WebhookSink.verify",
        "Gate.check",
        "Gate.fingerprint",
        "Sink.send",
    ):
        owner, method = name.split(".")
        yield name + signature(getattr(getattr(kfm, owner), method))
    yield from (f"testing.{name}{signature(getattr(testing, name))}" for name in testing.__all__)
    for name, command in all_commands(main):
        words = [
            max(each.opts, key=len) if each.param_type_name == "option" else each.name.upper()
            for each in command.params
        ]
        yield " ".join(["kfm", name, *words])


def test_the_public_names_signatures_and_flags_are_those_promised():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()
