"""Metrics, traces and logs. Importing these modules loads neither Prometheus nor OpenTelemetry."""
