"""Installs OpenTelemetry's tracer provider, with the exporters that `OTEL_*` selects."""

from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from mesh_core import __version__
from mesh_core.errors import ConfigError
from mesh_core.settings import read_variable

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def install_provider(service_name: str) -> None:
    """The SDK reads the other `OTEL_*` settings and flushes at exit."""
    names = (read_variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")
    exporters = [_create_exporter(name.strip().lower()) for name in names]
    defaults = Resource.create({"service.name": service_name, "service.version": __version__})
    provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def _create_exporter(name: str) -> SpanExporter:
    if name == "otlp":
        name = _get_otlp_exporter_name()
    plugins = entry_points(group="opentelemetry_traces_exporter")
    if name not in plugins.names:
        hint = "Use otlp, console or none."
        raise ConfigError(f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed. {hint}")
    exporter: SpanExporter = plugins[name].load()()
    return exporter


def _get_otlp_exporter_name() -> str:
    for env_var in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := read_variable(env_var).strip():
            if protocol not in _OTLP_EXPORTERS:
                raise ConfigError(f"{env_var} is {protocol!r}. Use http/protobuf or grpc.")
            return _OTLP_EXPORTERS[protocol]
    return _OTLP_EXPORTERS["http/protobuf"]
