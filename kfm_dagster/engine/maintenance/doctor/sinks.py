"""The sinks' settings. Whether a remote one answers shows in the outbox, since nothing is sent to try it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor import Finding, nearest
from kfm_dagster.model.errors import Outage, describe
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.retries import aws_code
from kfm_dagster.outbox.sinks.export import ExportSink
from kfm_dagster.outbox.sinks.json_lines import JsonLinesSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry


def check_sinks(engine: Engine) -> Iterator[Finding]:
    receivers = engine.receivers
    # The default sink comes last.
    for sink in receivers[-1:] if engine.sinks is None else engine.sinks:
        faults = [
            Finding("sinks", "fault", f"{sink.name} needs the variable {name}.", f"Set {name}.")
            for name in _unset(getattr(sink, "__dict__", {}).values())
        ]
        if (path := _path(sink)) and not _writable(path):
            faults.append(
                Finding("sinks", "fault", f"{sink.name} cannot write {path}.", "Choose another path.")
            )
        if isinstance(sink, KeyRegistry) and not faults:
            yield _registry(engine, sink)
            continue
        yield from faults or [Finding("sinks", "ok", f"{sink.name} has its settings. Nothing was sent.")]


def _registry(engine: Engine, registry: KeyRegistry) -> Finding:
    """Looking a key up tries the address, the credentials and the table's key, and changes nothing."""
    try:
        registry.refuse_public_place(engine.store)
        registry.seen(sha256(""))
    except Exception as error:
        problem = error.problem if isinstance(error, Outage) else aws_code(error) or describe(error)
        fix = "Check its URL and credentials, and that it exists. A DynamoDB table's partition key is `key`."
        return Finding("sinks", "fault", f"{registry.name} cannot be used: {problem}", fix)
    return Finding("sinks", "ok", f"{registry.name} answers at {registry.address()}. Nothing was written.")


def _unset(settings: Iterable[Any]) -> Iterator[str]:
    for each in settings:
        if isinstance(each, tuple):
            yield from _unset(each)
        elif hasattr(each, "env_var_name") and not each.get_value():
            yield each.env_var_name


def _path(sink: object) -> Path | None:
    return (
        sink.path
        if isinstance(sink, JsonLinesSink)
        else sink.folder
        if isinstance(sink, ExportSink)
        else None
    )


def _writable(path: Path) -> bool:
    there = nearest(path)
    return os.access(there, os.W_OK) and (there == path or there.is_dir())
