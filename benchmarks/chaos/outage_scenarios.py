"""Scenarios in which the only replica is unavailable."""

import asyncio
import contextlib
import time
from statistics import quantiles

from benchmarks.chaos.harness import (
    UNREACHABLE_REST_TOOL,
    count_failures,
    measure_time_to_success,
)
from benchmarks.chaos.scenario import (
    HAPROXY,
    MESH,
    Batch,
    Scenario,
    ScenarioResult,
    format_delay,
)
from benchmarks.load import CallFailedError

_OUTAGE_TITLES = {"kill": "Killed", "503": "503 for every request"}
_CALLS_PER_SECOND = 5
_RESUME_TIMEOUT = 15
_LONG_OUTAGE_SECONDS = 300
# The mesh's default `recovery_timeout`, plus the time that detecting the outage may take.
_FAIL_FAST_AFTER_SECONDS = 30 + 5


async def run_outage(trial, kind, seconds):
    """`kind` is "kill" or "503". Returns the monotonic time of the recovery."""
    if kind == "kill":
        trial.replica.kill(restart_after=seconds)
        return await trial.replica.wait_for_restart()
    await trial.replica.set_faults(failures=1, fails_probes=True)
    await asyncio.sleep(seconds)
    await trial.replica.set_faults(**trial.scenario.faults)
    return await trial.replica.get_count("start_time")


async def _measure_short_outage(trial, kind, tool, seconds):
    """Returns the failed calls, how many of them were in flight at the start, and the delay
    from the recovery to the first success."""
    async with trial.send_calls_in_background(_CALLS_PER_SECOND, tool=tool) as records:
        # The outage starts while a call is in flight.
        await asyncio.sleep(2.05)
        start_time = time.monotonic()
        recovery_time = await run_outage(trial, kind, seconds)
        resume_delay = await measure_time_to_success(records, recovery_time, _RESUME_TIMEOUT)
        await asyncio.sleep(2)
    in_flight_records = [r for r in records if r.start_time <= start_time <= r.end_time]
    return count_failures(records), count_failures(in_flight_records), resume_delay


async def measure_restart(trial, kind, tool):
    outages = [await _measure_short_outage(trial, kind, tool, seconds) for seconds in (1, 5, 20)]
    failure_counts, in_flight_counts, resume_delays = zip(*outages, strict=True)
    resume_delay = None if None in resume_delays else max(resume_delays)
    failure_count, duplicate_count = sum(failure_counts), trial.count_duplicate_executions()
    text = "{}, {} and {} fail".format(*failure_counts)
    text += f"; {format_delay('in use', resume_delay, _RESUME_TIMEOUT)}"
    title, chart = f"{_OUTAGE_TITLES[kind]} for 1, 5 and 20 s", None
    if tool == "echo":
        target, is_count_allowed = "none fails", not failure_count
        if kind == "kill":
            chart = (f"{title}: failed calls", failure_count, str(failure_count))
    else:
        title += "; tool not repeatable"
        text += f"; {duplicate_count} run twice"
        target = "none runs twice"
        # A 503 does not prove that a call did not run, so each call that gets one must fail.
        is_count_allowed = kind == "503" or failure_count == sum(in_flight_counts)
        target += "; only calls in flight fail" if kind == "kill" else ""
    is_resumed = resume_delay is not None and resume_delay <= 1
    meets_target = is_count_allowed and is_resumed and not duplicate_count
    yield ScenarioResult(title, f"{target}; in use within 1 s", meets_target, text, chart)


async def _sample_request_counts(replica, seconds):
    """Returns (elapsed seconds, requests) for each second until shortly before `seconds`."""
    start_time, samples = time.monotonic(), []
    while time.monotonic() - start_time < seconds - 2:
        await asyncio.sleep(1)
        count = await replica.get_count("requests")
        samples.append((time.monotonic() - start_time, count))
    return samples


async def measure_long_outage(trial, kind):
    async def send_burst():
        await asyncio.sleep(10)
        await trial.send_calls(100)

    async with trial.send_calls_in_background(rate=2) as records:
        await asyncio.sleep(2)
        start_time = time.monotonic()
        recovery_time, _, samples = await asyncio.gather(
            run_outage(trial, kind, _LONG_OUTAGE_SECONDS),
            send_burst(),
            _sample_request_counts(trial.replica, _LONG_OUTAGE_SECONDS if kind == "503" else 0),
        )
        resume_delay = await measure_time_to_success(records, recovery_time, _RESUME_TIMEOUT)
    fail_fast_time = start_time + _FAIL_FAST_AFTER_SECONDS
    latencies = [r.seconds for r in records if fail_fast_time < r.start_time < recovery_time - 1]
    p99_ms = 1000 * quantiles(latencies, n=100)[-1]
    title = f"{_OUTAGE_TITLES[kind]} for 5 minutes"
    yield ScenarioResult(
        title,
        "calls fail within 50 ms; in use within 15 s",
        p99_ms <= 50 and resume_delay is not None,
        f"calls fail in {p99_ms:,.0f} ms; {format_delay('in use', resume_delay, _RESUME_TIMEOUT)}",
    )
    if samples:
        request_count = samples[-1][1]
        yield ScenarioResult(
            f"{title}: requests that reach it",
            "at most 30 plus 1 per second, at every time",
            all(count <= 30 + seconds for seconds, count in samples),
            f"{request_count:,}; {samples[29][1]:,} in the first 30 s",
            (f"{title}: requests that reach it", request_count, f"{request_count:,}"),
        )


async def _measure_failure_latency(trial, tool, meta=None):
    """Returns the seconds until the gateway reports the failure, or 10 if it does not."""
    start_time = time.monotonic()
    with contextlib.suppress(CallFailedError, TimeoutError):
        async with asyncio.timeout(10):
            text = await trial.client.call_for_text(tool, {"text": "x"}, meta)
        raise AssertionError(f"{tool} returned {text!r} while its upstream was down")
    return time.monotonic() - start_time


async def measure_outage_deadline(trial):
    await trial.echo(0)
    trial.replica.kill(restart_after=60)
    tool, meta = f"{trial.server.prefix}echo", {"toolmesh/timeout": 2}
    calls = [_measure_failure_latency(trial, tool, meta) for _ in range(10)]
    seconds = max(await asyncio.gather(*calls))
    yield ScenarioResult(
        "Killed; calls have 2 s deadlines",
        "all end by then",
        seconds < 2.2,
        f"end in {seconds:.1f} s",
    )


async def measure_mistyped_url(trial):
    # An unreachable MCP server has no tools, whereas a REST tool is known from its config.
    tools = [f"{trial.server.prefix}echo", *[UNREACHABLE_REST_TOOL] * (trial.gateway == MESH)]
    seconds = max([await _measure_failure_latency(trial, tool) for tool in tools])
    yield ScenarioResult(
        "A mistyped URL", "fails within 1 s", seconds < 1, f"fails in {seconds:.1f} s"
    )


async def measure_stale(trial):
    for index in range(50):
        await trial.echo(index)
    await asyncio.sleep(1.5)
    trial.replica.kill(restart_after=60)
    results = await asyncio.gather(*(trial.try_echo(index, timeout=5) for index in range(50)))
    responses = [result for result in results if result]
    stale_count = sum(map(_is_marked_stale, responses))
    yield ScenarioResult(
        "Killed; 50 expired entries in a configured cache",
        "all served, marked stale",
        stale_count == 50,
        f"{len(responses)} served" + (f", {stale_count} marked" if responses else ""),
    )


def _is_marked_stale(result):
    """Checks both the `_meta` report and the text that a model reads."""
    report = result.get("_meta", {}).get("toolmesh/report", {})
    return report.get("cache") == "stale" and "stale" in result["content"][-1]["text"]


SCENARIOS = [
    *(
        Scenario(
            measure_restart,
            Batch.RECOVERY,
            variant=kind + suffix,
            parameters={"kind": kind, "tool": tool},
            faults={"seconds": 0.1},
            middleware_options={"reconnect": kind == "kill"},
        )
        for kind in _OUTAGE_TITLES
        for tool, suffix in (("echo", ""), ("echo_once", "_unrepeatable"))
    ),
    *(
        Scenario(
            measure_long_outage,
            Batch.BACKGROUND,
            variant=kind,
            parameters={"kind": kind},
            middleware_options={"reconnect": kind == "kill"},
        )
        for kind in _OUTAGE_TITLES
    ),
    Scenario(measure_outage_deadline, Batch.BURSTS, middleware_options={"reconnect": True}),
    Scenario(
        measure_mistyped_url,
        Batch.ISOLATION,
        is_unreachable=True,
        middleware_options={"reconnect": True},
    ),
    Scenario(
        measure_stale,
        Batch.EXCLUSIVE,
        policy={"cache": {"ttl": 1, "stale_if_error": 3600}},
        middleware_options={"cache_ttl": 1, "reconnect": True},
        unsupported_gateways=(HAPROXY,),
    ),
]
