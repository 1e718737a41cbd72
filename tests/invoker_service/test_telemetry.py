"""Metrics and logs are process-wide, so each scenario runs in its own subprocess."""

import asyncio
import re
import sys

import pytest

from invoker_service.telemetry import MAX_TOOL_LABELS, MAX_UPSTREAM_LABELS, Telemetry
from mesh_core.model.policy import BreakerPolicy, Policy, RateLimit
from mesh_core.telemetry import exposition, logs, metrics
from tests.support.invoker_client import InvokerHarness
from tests.support.processes import ROOT
from tests.support.records import build_caller
from tests.support.telemetry import Scrape, parse_json_lines, run_python
from tests.support.upstream import MockUpstream, Status, echo, fail, hang
from tests.support.waiting import wait_until_async

TRACE_ID = "ab" * 16


def collect_telemetry(scenario, audit="on"):
    """Runs `scenario` in a subprocess, and returns its metrics and audit lines."""
    module = "tests.invoker_service.test_telemetry"
    call = f"run_scenario({scenario.__name__}, {audit!r})"
    process = run_python(f"from {module} import *; asyncio.run({call})")
    return Scrape(process.stdout), [
        line for line in parse_json_lines(process.stderr) if "audit" in line
    ]


async def run_scenario(scenario, audit):
    logs.configure_logging(json=True, audit=audit)
    telemetry = Telemetry()
    invoker = InvokerHarness(observer=telemetry)
    telemetry.register_gauges(invoker.service)
    async with MockUpstream(echo, fail) as upstream:
        pending_tasks = await scenario(invoker, upstream) or ()
        sys.stdout.buffer.write(exposition.render_metrics())
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        await invoker.service.close()


async def send_mixed_traffic(invoker, upstream):
    @upstream.add_tool(idempotent=True)
    async def fail_transiently():
        if len(upstream.calls) < 3:
            raise Status(503)

    upstream.add_tool(hang)
    await invoker.add_upstream(upstream.url, policy=Policy(max_concurrency=2))
    await invoker.add_upstream(
        upstream.url, "limited", prefix="limited_", policy=Policy(rate_limit=RateLimit(20))
    )
    fail_fast_policy = Policy(breaker=BreakerPolicy(1, 600, 600), recovery_timeout=0)
    await invoker.add_upstream(upstream.url, "failing", prefix="failing_", policy=fail_fast_policy)

    trace = {"traceparent": f"00-{TRACE_ID}-{'cd' * 8}-01"}
    await invoker.call("fail_transiently", principal=build_caller("ada"), id="first", trace=trace)
    for _ in range(3):
        await invoker.call("echo", {"text": "private words"}, use_cache=True)
    await invoker.call("fail", {"status": "private words"})
    await invoker.call("fail", principal=build_caller("bob", allow=("echo",)))
    await invoker.call("x" * 100_000)
    await asyncio.gather(*(invoker.call("limited_echo") for _ in range(4)))
    for _ in range(2):
        await invoker.call("failing_fail", {"status": 503})
    hung_calls = [asyncio.create_task(invoker.call("hang")) for _ in range(5)]
    await wait_until_async(lambda: upstream.running == 2)
    return hung_calls


@pytest.fixture(scope="module")
def mixed_telemetry():
    return collect_telemetry(send_mixed_traffic)


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("calls_total", {"upstream": "up", "tool": "fail_transiently", "outcome": "ok"}, 1),
        ("calls_total", {"tool": "fail", "outcome": "invalid_arguments"}, 1),
        ("calls_total", {"tool": "fail", "outcome": "forbidden"}, 1),
        ("calls_total", {"tool": "unknown", "outcome": "unknown_tool"}, 1),
        ("calls_total", {"upstream": "failing", "outcome": "circuit_open"}, 1),
        ("call_duration_seconds_bucket", {"upstream": "limited", "le": "+Inf"}, 4),
        ("attempts_total", {"upstream": "up", "result": "endpoint_failed"}, 2),
        ("attempts_total", {"upstream": "up", "result": "ok"}, 2),
        ("cache_results_total", {"result": "miss"}, 1),
        ("cache_results_total", {"result": "hit"}, 2),
        ("limiter_wait_seconds_count", {"upstream": "limited"}, 4),
        ("endpoints", {"upstream": "failing", "breaker": "open"}, 1),
        ("endpoints", {"breaker": "closed"}, 2),
        ("upstreams", {"health": "degraded"}, 1),
        ("upstream_health", {"upstream": "failing", "cause": "circuit_open"}, 1),
        ("upstream_failures_total", {"upstream": "failing"}, 2),
        ("upstream_failures_total", {"upstream": "up"}, 0),
        ("concurrency_limit", {"upstream": "up", "endpoint": "0", "mode": "fixed"}, 2),
        ("in_flight", {"upstream": "up"}, 2),
        ("queued", {"upstream": "up"}, 3),
        ("retry_budget", {"upstream": "failing"}, pytest.approx(10 + 2 * 1.3)),
        ("tools", {}, 12),
    ],
)
def test_metrics_match_the_traffic(mixed_telemetry, name, labels, expected):
    scrape, _ = mixed_telemetry
    assert scrape.get_total(name, **labels) == expected


def test_every_call_writes_one_audit_line_without_arguments(mixed_telemetry):
    _, lines = mixed_telemetry
    assert len(lines) == 18
    expected = {"audit": "call", "principal": "ada", "tool": "fail_transiently", "upstream": "up"}
    expected |= {"outcome": "ok", "attempts": 3, "call_id": "first", "trace_id": TRACE_ID}
    assert lines[0].items() >= expected.items()
    assert ("bob", "forbidden") in [(line["principal"], line["outcome"]) for line in lines]
    assert [line["outcome"] for line in lines[-5:]] == ["cancelled"] * 5
    assert max(len(line["tool"]) for line in lines) == 256
    assert "private words" not in str(lines)


async def send_one_call(invoker, upstream):
    await invoker.add_upstream(upstream.url)
    await invoker.call("echo", {"text": "a\nb"})


def test_arguments_are_audited_on_request():
    _, (line,) = collect_telemetry(send_one_call, "arguments")
    assert line["arguments"] == {"text": "a\nb"}


async def call_large_catalog(invoker, _):
    def build_config(number):
        fields = {"endpoint": f"http://127.0.0.1:{1 + number % 1000}/"}
        base_config = {
            "type": "BaseRESTTool",
            "parameter": {"type": "object", "required": ["needed"]},
        }
        return {"name": f"t{number}", "fields": fields, **base_config}

    for number in range(200):
        await invoker.call(f"invented_{number}")
    invoker.service.update_overlay(tools=map(build_config, range(30_000)))
    # These fail argument validation, so nothing is sent.
    for number in range(3000):
        await invoker.call(f"t{number}")


@pytest.mark.slow
def test_labels_stay_bounded_and_every_call_is_counted():
    scrape, _ = collect_telemetry(call_large_catalog, "off")
    tools, upstreams = (
        {s.labels[label] for s in scrape.samples if label in s.labels} - {"other", "unknown"}
        for label in ("tool", "upstream")
    )
    assert (len(tools), len(upstreams)) == (MAX_TOOL_LABELS, MAX_UPSTREAM_LABELS)
    assert len(scrape.samples) < 7000
    assert scrape.get_total("tools") == 30_000
    assert (
        scrape.get_total("calls_total") == scrape.get_total("call_duration_seconds_count") == 3200
    )
    assert scrape.get_total("calls_total", outcome="invalid_arguments") == 3000
    assert "invented" not in scrape.text


def test_docs_list_every_metric_with_its_labels():
    section = (ROOT / "docs/operating.md").read_text().split("\n## Metrics")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+?)(?:_total)?` \|(.*?)\|", section, re.MULTILINE)
    documented_labels = {name: tuple(re.findall(r"\w+", labels)) for name, labels in rows}
    assert documented_labels == {metric.name: metric.labels for metric in metrics.METRICS}
