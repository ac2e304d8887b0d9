"""OpenTelemetry providers of our own, made from the OTEL_* settings. They never become the global ones."""

import os
import uuid
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    InMemoryMetricReader,
    MetricExportResult,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from kfm_dagster.model.errors import UsageError
from kfm_dagster.telemetry.settings import PROTOCOLS, SCOPE, Signal, exporter_names


def provider(signal: Signal) -> TracerProvider | MeterProvider:
    # The SDK's own shutdown would wait for a dead collector.
    if signal == "metrics":
        readers = [PeriodicExportingMetricReader(each) for each in _exporters(signal)]
        return MeterProvider(readers, _resource(), shutdown_on_exit=False)
    tracers = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    for exporter in _exporters(signal):
        tracers.add_span_processor(BatchSpanProcessor(exporter))
    return tracers


def accepts(signal: Signal) -> bool:
    """Send one span or one point, and tell whether every exporter says that it arrived."""
    sample = _sample_metrics() if signal == "metrics" else _sample_spans()
    accepted = (SpanExportResult.SUCCESS, MetricExportResult.SUCCESS)
    return all(each.export(sample) in accepted for each in _exporters(signal))


def _sample_spans() -> object:
    kept, tracers = InMemorySpanExporter(), TracerProvider(ALWAYS_ON, _resource(), shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(kept))
    tracers.get_tracer(SCOPE).start_span("kfm.probe").end()
    return kept.get_finished_spans()


def _sample_metrics() -> object:
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], _resource(), shutdown_on_exit=False)
    meters.get_meter(SCOPE).create_counter("kfm.probes").add(1)
    return reader.get_metrics_data()


def _exporters(signal: Signal) -> list[Any]:
    found = []
    for name in exporter_names(signal):
        points = entry_points(group=f"opentelemetry_{signal}_exporter", name=name)
        if not points:
            package = (
                f"opentelemetry-exporter-{name.replace('_', '-')}" if name in PROTOCOLS.values() else "it"
            )
            raise UsageError(
                f"The OpenTelemetry exporter {name} for {signal} is not installed. Install {package}, "
                "or use otlp with OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
            )
        found.append(points[name].load()())
    return found


def _resource() -> Resource:
    # Each process counts from zero, so each must be a series of its own.
    ours: dict[str, str | int] = {
        "service.name": "kfm-dagster",
        "service.instance.id": str(uuid.uuid4()),
        "process.pid": os.getpid(),
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())
