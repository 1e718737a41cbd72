"""Spans and their W3C trace context. Each function is a no-op while tracing is disabled."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

lazy from opentelemetry import trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mesh_core import __version__
from mesh_core.settings import read_variable
lazy from mesh_core.telemetry.tracer_provider import install_provider

SpanKind = Literal["internal", "server", "client"]
Attribute = str | int | float | bool
Carrier = Mapping[str, object]

_NO_SPAN = nullcontext()
# Bounds caller-controlled strings, such as the name of an unknown tool.
_MAX_STRING_LENGTH = 256
_ENDPOINT_ENV_VARS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

_tracer: trace.Tracer | None = None


def configure_tracing(service_name: str) -> None:
    """Adopts the app's provider or installs one from `OTEL_*`, once. Raises `ConfigError`."""
    if _tracer or read_variable("OTEL_SDK_DISABLED").lower() == "true":
        return
    exporter = read_variable("OTEL_TRACES_EXPORTER")
    is_configured = exporter or any(map(read_variable, _ENDPOINT_ENV_VARS))
    if is_configured and exporter.strip().lower() != "none" and not _adopt_provider():
        install_provider(service_name)
    if "opentelemetry.trace" in sys.modules:
        _adopt_provider()


def is_enabled() -> bool:
    # An application may install its provider after creating its `ToolUniverse`.
    if _tracer is None and "opentelemetry.sdk.trace" in sys.modules:
        _adopt_provider()
    return _tracer is not None


def _adopt_provider() -> bool:
    """Returns whether the process has a tracer provider."""
    global _tracer
    placeholders = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    if not isinstance(trace.get_tracer_provider(), placeholders):
        _tracer = trace.get_tracer("toolmesh", __version__)
    return _tracer is not None


def start_span(
    name: str, parent: Carrier | None = None, kind: SpanKind = "internal", **attributes: Attribute
) -> AbstractContextManager[object]:
    """Starts a child of `parent` or else the current span. Prefixes attributes with `toolmesh.`."""
    return _record_span(name, parent or {}, kind, attributes) if is_enabled() else _NO_SPAN


@contextmanager
def _record_span(
    name: str, parent: Carrier, kind: SpanKind, attributes: Mapping[str, Attribute]
) -> Iterator[None]:
    assert _tracer
    headers = {key: value for key, value in parent.items() if isinstance(value, str)}
    # An exception's message may contain arguments or secrets, so only its type is recorded.
    with _tracer.start_as_current_span(
        name[:_MAX_STRING_LENGTH],
        # MCP requires the W3C format, regardless of OTEL_PROPAGATORS.
        TraceContextTextMapPropagator().extract(headers) or None,
        trace.SpanKind[kind.upper()],
        _prefix_attributes(attributes),
        record_exception=False,
        set_status_on_exception=False,
    ):
        try:
            yield
        except Exception as error:
            annotate_span(type(error).__name__)
            raise


def annotate_span(error: str = "", **attributes: Attribute) -> None:
    """Adds `attributes` to the current span. `error`, a code and never a message, fails it."""
    if _tracer:
        span = trace.get_current_span()
        span.set_attributes(_prefix_attributes(attributes))
        if error:
            span.set_attribute("error.type", str(error))
            span.set_status(trace.StatusCode.ERROR)


def get_carrier() -> dict[str, str] | None:
    """Returns the current span's `traceparent` and `tracestate`."""
    headers: dict[str, str] = {}
    if _tracer:
        TraceContextTextMapPropagator().inject(headers)
    return headers or None


def get_trace_id(fallback: Mapping[str, str] | None = None) -> str:
    """Returns the current trace id, or the one in `fallback` if tracing is disabled."""
    if _tracer:
        context = trace.get_current_span().get_span_context()
        return trace.format_trace_id(context.trace_id) if context.is_valid else ""
    return fallback.get("traceparent", "")[3:35] if fallback else ""


def _prefix_attributes(attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    return {
        f"toolmesh.{key}": value[:_MAX_STRING_LENGTH] if isinstance(value, str) else value
        for key, value in attributes.items()
    }
