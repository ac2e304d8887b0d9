"""Spans and metrics for the lifecycle. Unless the user asks for them, OpenTelemetry is not even imported."""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import UsageError, describe
from kfm_dagster.model.retries import Retry
from kfm_dagster.telemetry.budget import Standing
from kfm_dagster.telemetry.energy import Factors
from kfm_dagster.telemetry.metrics import Metrics
from kfm_dagster.telemetry.rewrites import Rewrite
from kfm_dagster.telemetry.settings import SCOPE, SIGNALS, Signal, exporter_names, global_provider

T = TypeVar("T")

# How many seconds a step waits for the collector.
_PATIENCE = 1.5

_log = logging.getLogger("kfm_dagster")


@dataclass(eq=False)
class _Channel:
    """A provider, and the tracer or the metrics that write to it."""

    provider: Any
    writer: Any
    flushing: threading.Thread | None = None


_unflushed: set[_Channel] = set()


@contextmanager
def span(name: str, **attributes: str | int) -> Iterator[None]:
    started = time.perf_counter()
    try:
        if tracer := _writer("traces"):
            # An exception's text can quote data.
            with tracer.start_as_current_span(
                name, attributes=_ours(attributes), record_exception=False, set_status_on_exception=False
            ) as current:
                try:
                    yield
                except BaseException as error:
                    _mark_failed(current, type(error).__name__)
                    raise
        else:
            yield
    finally:
        if name == "kfm.lock" and (metrics := _writer("metrics")):
            metrics.lock_wait(time.perf_counter() - started)


def retrying(policy: Retry, function: Callable[[], T], failures: list[BaseException] | None = None) -> T:
    """`policy.call`, with a span for each try after the first. Their causes are added to `failures`."""
    causes = [] if failures is None else failures
    tries = 0

    def once() -> T:
        nonlocal tries
        tries += 1
        if tries == 1:
            return function()
        with span("kfm.retry", try_number=tries, cause=type(causes[-1]).__name__):
            return function()

    return policy.call(once, causes.append)


def report(attempt: Attempt, error: BaseException | None = None) -> None:
    """Called inside the attempt's span, once it has ended."""
    facts = _ours(
        {
            "pipeline": attempt.pipeline,
            "outcome": attempt.outcome.value,
            "idempotency_key": attempt.key,
            "event_key": attempt.event_key,
            "checksum": attempt.checksum,
            "care_label": attempt.protection.label and attempt.protection.label.value,
            "run_id": attempt.run_id,
        }
    )
    _log.info("%s: %s, key %s", attempt.slot, attempt.outcome.value, attempt.key, extra=facts)
    if _writer("traces"):
        from opentelemetry.trace import get_current_span

        current = get_current_span()
        # The outputs of one body share a span, which is sovereign if any of them is.
        flagged = (getattr(current, "attributes", None) or {}).get("kfm.sovereignty")
        current.set_attributes({**facts, "kfm.sovereignty": bool(flagged or attempt.protection.sovereignty)})
        if not attempt.outcome.ok:
            _mark_failed(current, type(error).__name__ if error else attempt.outcome.value)
    if metrics := _writer("metrics"):
        metrics.attempt(attempt, error)
        try:
            metrics.energy(attempt, Factors.from_environment())
        except UsageError as wrong:
            _log.warning("Energy and CO2 are not exported: %s", wrong)


def report_rewrites(rewrites: Sequence[Rewrite]) -> None:
    """Called once they are committed and their copies are down. Decisions have no step that would flush."""
    if rewrites and (metrics := _writer("metrics")):
        for each, count in Counter(rewrites).items():
            metrics.rewrite(each, count)
        flush()


def wants_metrics() -> bool:
    return _writer("metrics") is not None


def report_standing(standing: Standing) -> None:
    if metrics := _writer("metrics"):
        metrics.standing(standing)


@atexit.register
def flush() -> None:
    """Called when a step or command has done all its work. What takes longer goes on in the background."""
    deadline = time.monotonic() + _PATIENCE
    channels = list(_unflushed)
    _unflushed.difference_update(channels)
    for channel in channels:
        # Threads must not pile up behind a collector that hangs.
        if _has_flushed(channel, deadline):
            channel.flushing = threading.Thread(target=channel.provider.force_flush, daemon=True)
            try:
                channel.flushing.start()
            except RuntimeError:  # Some releases of Python start no thread once they are exiting.
                channel.flushing = None
    if not all([_has_flushed(channel, deadline) for channel in channels]):  # noqa: C419
        _log.warning("The OpenTelemetry collector did not take this step's telemetry in %g s.", _PATIENCE)


def export_problem() -> str | None:
    """Really export a span and a metric, and say what went wrong."""
    asked = [signal for signal in SIGNALS if exporter_names(signal)]
    if not asked:
        return "No exporter is set. Set OTEL_EXPORTER_OTLP_ENDPOINT."
    from kfm_dagster.telemetry.providers import accepts

    for signal in asked:
        try:
            if not accepts(signal):
                return f"The collector did not accept {signal}. Check it, and the OTEL_* settings."
        except Exception as error:
            return f"Exporting {signal} failed: {describe(error)}"
    return None


def _has_flushed(channel: _Channel, deadline: float) -> bool:
    if channel.flushing is None:
        return True
    channel.flushing.join(max(deadline - time.monotonic(), 0))
    return not channel.flushing.is_alive()


def _ours(attributes: dict[str, Any]) -> dict[str, Any]:
    return {f"kfm.{name}": value for name, value in attributes.items() if value}


def _mark_failed(current: Any, kind: str) -> None:
    from opentelemetry.trace import StatusCode

    current.set_attribute("error.type", kind)
    current.set_status(StatusCode.ERROR)


def _writer(signal: Signal) -> Any:
    channel = _channel_for(signal)
    if channel is None:
        return None
    _unflushed.add(channel)
    return channel.writer


def _channel_for(signal: Signal) -> _Channel | None:
    theirs = global_provider(signal)
    if theirs is None and not exporter_names(signal):
        return None
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("OTEL_"))
    return _channel(signal, theirs, (os.getpid(), settings))


@lru_cache
def _channel(signal: Signal, theirs: Any, _process_and_settings: object) -> _Channel | None:
    provider = theirs
    if provider is None:
        try:
            from kfm_dagster.telemetry import providers

            provider = providers.provider(signal)
        except Exception as error:
            _log.warning("No %s are exported. Check the OTEL_* settings: %s", signal, describe(error))
            return None
    writer = provider.get_tracer(SCOPE) if signal == "traces" else Metrics(provider.get_meter(SCOPE))
    return _Channel(provider, writer)
