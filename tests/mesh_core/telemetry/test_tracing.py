import json

import pytest

from mesh_core.errors import ConfigError
from mesh_core.telemetry import tracing
from tests.support.otlp import OtlpReceiver
from tests.support.telemetry import parse_json_lines, run_python

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
SINGLE_SPAN_CODE = """
from mesh_core.telemetry import tracing
tracing.configure_tracing("tested")
with tracing.start_span("only"):
    pass
"""


@pytest.mark.parametrize(
    "disabling_env", [None, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}]
)
def test_nothing_is_imported_while_tracing_is_off(disabling_env):
    code = """
import sys, invoker_service.telemetry
assert not tracing.is_enabled() and tracing.get_carrier() is None
print([name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))])
"""
    with OtlpReceiver() as receiver:
        result = run_python(SINGLE_SPAN_CODE + code, disabling_env and receiver.env | disabling_env)
    assert result.stdout == "[]\n"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_spans_continue_the_callers_trace_and_are_flushed_at_exit(protocol):
    code = f"""
        import contextlib, logging
        from mesh_core.telemetry import logs, tracing
        logs.configure_logging(json=True)
        tracing.configure_tracing("tested")
        meta = {{"traceparent": "00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "a=b", "other": {{}}}}
        with tracing.start_span("outer", meta, tool="x" * 9999):
            logging.warning("inside")
            logs.log_audit_event("apply", sent=tracing.get_carrier())
            with contextlib.suppress(ValueError), tracing.start_span("inner", {{"traceparent": 5}}):
                raise ValueError("a secret")
    """
    with OtlpReceiver(protocol) as receiver:
        result = run_python(code, receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    inner_span, outer_span = receiver.spans
    assert (outer_span.service, outer_span.trace_id, outer_span.parent) == (
        "tested",
        TRACE_ID,
        PARENT_ID,
    )
    assert len(outer_span.attributes["toolmesh.tool"]) == 256
    assert (inner_span.parent, inner_span.failed, outer_span.failed) == (outer_span.id, True, False)
    assert inner_span.attributes == {"error.type": "ValueError"}
    assert "a secret" not in str(receiver.exports)
    log, audit = parse_json_lines(result.stderr)
    assert log["trace_id"] == audit["trace_id"] == TRACE_ID
    assert audit["sent"] == {
        "traceparent": f"00-{TRACE_ID}-{outer_span.id}-01",
        "tracestate": "a=b",
    }


@pytest.mark.parametrize(
    ("env", "services"),
    [({"OTEL_SERVICE_NAME": "mine"}, ["mine"]), ({"OTEL_TRACES_SAMPLER": "always_off"}, [])],
)
def test_standard_otel_environment_variables_apply(env, services):
    with OtlpReceiver() as receiver:
        run_python(SINGLE_SPAN_CODE, receiver.env | env)
    assert [span.service for span in receiver.spans] == services


@pytest.mark.parametrize("mesh_first", [True, False])
def test_an_applications_own_provider_is_used(mesh_first):
    code = f"""
        import json
        from mesh_core.telemetry import tracing
        if {mesh_first}:
            tracing.configure_tracing("tested")
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        printer = export.ConsoleSpanExporter(formatter=lambda s: s.to_json(None) + "\\n")
        provider.add_span_processor(export.SimpleSpanProcessor(printer))
        trace.set_tracer_provider(provider)
        if not {mesh_first}:
            tracing.configure_tracing("tested")
        with trace.get_tracer("app").start_as_current_span("theirs"), tracing.start_span("ours"):
            pass
    """
    with OtlpReceiver() as receiver:
        result = run_python(code, {} if mesh_first else receiver.env)
    mesh_span, app_span = map(json.loads, result.stdout.splitlines())
    assert (mesh_span["name"], mesh_span["parent_id"]) == ("ours", app_span["context"]["span_id"])
    assert (receiver.spans, result.stderr) == ([], "")


@pytest.mark.parametrize("env_var", ["OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_TRACES_EXPORTER"])
def test_invalid_environment_variable_is_reported(monkeypatch, env_var):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv(env_var, "pigeon")
    with pytest.raises(ConfigError, match=f"{env_var} .*'pigeon'.* Use "):
        tracing.configure_tracing("tested")
