"""OpenTelemetry, telemetry records and service level objectives."""
