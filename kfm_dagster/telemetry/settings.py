"""Whether the user has asked for OpenTelemetry. Finding out imports nothing."""

import os
import sys
from typing import Any, Literal

Signal = Literal["traces", "metrics"]

SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
SCOPE = "kfm_dagster"
# The entry point for each protocol. Its package is `opentelemetry-exporter-` and that name.
PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc", "http/json": "otlp_json_http"}

_GETTERS = {
    "traces": ("opentelemetry.trace", "get_tracer_provider"),
    "metrics": ("opentelemetry.metrics", "get_meter_provider"),
}


def global_provider(signal: Signal) -> Any:
    """The provider that the user has installed, or None. The API's stand-ins cannot flush."""
    module, name = _GETTERS[signal]
    getter = getattr(sys.modules.get(module), name, None)
    found = getter() if getter else None
    return found if hasattr(found, "force_flush") else None


def exporter_names(signal: Signal) -> list[str]:
    """The entry points of the exporters that the settings ask for."""
    asked = _setting(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if _otlp(signal, "ENDPOINT") else "")
    if not asked or _setting("OTEL_SDK_DISABLED") == "true":
        return []
    protocol = _otlp(signal, "PROTOCOL") or "http/protobuf"
    otlp = PROTOCOLS.get(protocol, f"otlp over {protocol}")
    names = (name.strip() for name in asked.split(","))
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none")]


def _otlp(signal: Signal, name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
