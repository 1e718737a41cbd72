"""The models behind `benchmarks.simulation` behave as described, and its report is correct."""

import asyncio
from collections import Counter
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from benchmarks.simulation import __main__ as command
from benchmarks.simulation.comparison import Comparison, format_summary, list_missed_targets
from benchmarks.simulation.generator import MAX_CALLS, generate_scenario
from benchmarks.simulation.quotas import LIMITERS, QuotaEnforcer
from benchmarks.simulation.runner import Result, run_scenario
from benchmarks.simulation.scenario import Callers, CapacityChange, Outage, Quota, Scenario, Tool
from benchmarks.simulation.server import Server
from benchmarks.simulation.timeline import format_timeline
from benchmarks.simulation.tuning import Baseline, find_baseline, list_candidates
from benchmarks.simulation.upstream import DROPPED, Upstream
from benchmarks.simulation.workload import LATENCY_DISTRIBUTIONS, PlannedCall
from invoker_service.quota_status import QuotaStatus, quota_listener
from mesh_core.model.principal import LOCAL
from tests.support.simulation import OK, UNREACHABLE, get_time, use_fake_clock

BURST = Callers("bursts", load=1, duration=10, timeout=10.5, burst_size=40, burst_times=(0,))
SCENARIO = Scenario(0, 1, 4, "queue", (Tool("read", share=1, latency=1),), BURST)


async def get_finish_times(server, works):
    started_at = get_time()

    async def run_job(work):
        await server.run_job(work)
        return round(get_time() - started_at, 3)

    return await asyncio.gather(*map(run_job, works))


def send_request(upstream, index=0, endpoint="a"):
    return upstream.handle_request(endpoint, PlannedCall(index, "read", LOCAL, work=1))


def build_comparison(score, tuned_score, capped_score=None, duplicate_count=0):
    result = Result(Counter(ok=score), duplicate_count=duplicate_count)
    return Comparison(SCENARIO, result, Baseline({}, tuned_score, capped_score or tuned_score))


@pytest.mark.parametrize(
    ("options", "works", "expected"),
    [
        ({"queues": True}, [3, 1, 1, 2], [3, 1, 2, 4]),
        ({"thrash_exponent": 1}, [1, 3], [1, 3]),
        ({}, [1, 1, 2, 2], [2, 2, 3, 3]),
        ({"thrash_exponent": 1}, [1, 1, 2, 2], [4, 4, 5, 5]),
    ],
)
@use_fake_clock
async def test_server_queues_or_shares_its_capacity(options, works, expected):
    assert await get_finish_times(Server(2, **options), works) == expected


@pytest.mark.parametrize(
    ("queues", "ignores_cancellation", "expected"),
    [(True, False, 1), (False, False, 1), (True, True, 10), (False, True, 3)],
)
@use_fake_clock
async def test_abandoned_jobs_use_capacity_only_if_cancellation_is_ignored(
    queues, ignores_cancellation, expected
):
    server = Server(1, queues=queues, ignores_cancellation=ignores_cancellation)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(get_finish_times(server, [5, 5]), 1)
    assert await get_finish_times(server, [1]) == [expected]


@use_fake_clock
async def test_capacity_change_applies_to_running_jobs():
    upstream = Upstream(replace(SCENARIO, overload="thrash", capacity_change=CapacityChange(1, 1)))
    assert await get_finish_times(upstream.servers["a"], [2, 2, 2]) == [4, 4, 4]


@pytest.mark.parametrize("status", [429, 503])
@use_fake_clock
async def test_requests_above_capacity_are_rejected_without_execution(status):
    upstream = Upstream(replace(SCENARIO, overload=f"reject {status}"))
    *admitted, rejected = await asyncio.gather(*(send_request(upstream, i) for i in range(5)))
    assert admitted == [OK] * 4
    assert rejected.details["status_code"] == status
    assert list(upstream.execution_counts) == [0, 1, 2, 3]


@use_fake_clock
async def test_outage_affects_its_replicas_for_its_duration():
    upstream = Upstream(replace(SCENARIO, replica_count=2, outage=Outage("refused", 1, 0.5, 5)))
    assert await send_request(upstream) == DROPPED
    assert await send_request(upstream) == await upstream.handle_probe("a") == UNREACHABLE
    assert await send_request(upstream, endpoint="b") == OK
    await asyncio.sleep(4)
    assert await send_request(upstream) == OK
    assert await upstream.handle_probe("a") is None


@use_fake_clock
async def test_random_failures_do_not_depend_on_the_order_of_calls():
    async def get_failed_indexes(indexes):
        upstream = Upstream(replace(SCENARIO, failure_rate=0.3))
        return {index for index in indexes if await send_request(upstream, index) != OK}

    failed_indexes = await get_failed_indexes(range(200))
    assert 40 < len(failed_indexes) < 80
    assert await get_failed_indexes(reversed(range(200))) == failed_indexes


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("sliding window", [0, 1, 10, 11]),
        ("fixed window", [0, 1, 7, 8]),
        ("token bucket", [0, 1, 5, 10]),
    ],
)
def test_quota_admits_requests_as_its_algorithm_specifies(algorithm, expected):
    enforcer = QuotaEnforcer(Quota(algorithm, 2, 9.9, "bare 429"))
    assert [now for now in range(13) if enforcer.admit_request(now)[0] == 200] == expected


@pytest.mark.parametrize("algorithm", LIMITERS)
def test_retry_after_is_the_first_second_at_which_a_request_is_admitted(algorithm):
    enforcer = QuotaEnforcer(Quota(algorithm, 1, 60, "429 with Retry-After"))
    enforcer.admit_request(0)
    delay = int(enforcer.admit_request(0.5)[1]["retry-after"])
    assert [enforcer.admit_request(delay + offset)[0] for offset in (-0.5, 0.5)] == [429, 200]


@pytest.mark.parametrize(("signal", "window"), [("RateLimit", 60), ("X-RateLimit", None)])
@use_fake_clock
async def test_quota_headers_are_reported_with_successes_and_rejections(signal, window):
    upstream = Upstream(replace(SCENARIO, quota=Quota("sliding window", 2, 60, signal)))
    quota_listener.set((statuses := []).append)
    outcomes = [await send_request(upstream) for _ in range(3)]
    assert [outcome == OK for outcome in outcomes] == [True, True, False]
    assert [status.remaining for status in statuses] == [1, 0, 0]
    assert statuses[0] == QuotaStatus(1, 60, 2, window)


@pytest.mark.parametrize("name", LATENCY_DISTRIBUTIONS)
def test_latency_distribution_has_a_mean_of_one(name):
    random = Random(0)
    mean = fmean(LATENCY_DISTRIBUTIONS[name](random) for _ in range(10_000))
    assert mean == pytest.approx(1, rel=0.06)


def test_generated_scenarios_span_the_documented_ranges():
    scenarios = [generate_scenario(seed) for seed in range(500)]
    capacities = [capacity for scenario in scenarios for capacity in scenario.capacities]
    latencies = [tool.latency for scenario in scenarios for tool in scenario.tools]
    assert min(capacities) == 2 and 180 < max(capacities) <= 200
    assert 0.005 <= min(latencies) < 0.006 and 50 < max(latencies) <= 60
    for scenario in scenarios:
        callers = scenario.callers
        call_count = callers.burst_size * len(callers.burst_times) or callers.duration * (
            callers.rate or callers.worker_count / (callers.think_time + scenario.latency)
        )
        assert 299 < call_count < MAX_CALLS + 1
        assert callers.timeout > 3.99 * scenario.tools[-1].latency
        assert len(list_candidates(scenario)) <= 4


def test_seed_determines_the_scenario_and_its_result():
    assert generate_scenario(1) == generate_scenario(1) != generate_scenario(2)
    scenario = replace(SCENARIO, replica_count=2, tail="lognormal", failure_rate=0.3)
    assert (
        run_scenario(scenario) == run_scenario(scenario) != run_scenario(replace(scenario, seed=1))
    )


def test_closed_loop_is_limited_by_the_concurrency_limit():
    callers = Callers("closed loop", load=1, duration=9.5, timeout=30, worker_count=4)
    scenario = replace(SCENARIO, callers=callers)
    assert run_scenario(scenario, {"max_concurrency": 4}).score == 40
    assert run_scenario(scenario, {"max_concurrency": 1}).score == 13


def test_baseline_completes_a_burst_that_thrashes_the_upstream():
    scenario = replace(SCENARIO, overload="thrash", thrash_exponent=1)
    assert run_scenario(scenario, {"max_concurrency": 64}).score == 0
    assert find_baseline(scenario).score == 40


def test_capped_baseline_excludes_limits_above_64():
    callers = replace(BURST, burst_size=100, timeout=1.5)
    baseline = find_baseline(replace(SCENARIO, capacity=100, callers=callers))
    assert (baseline.score, baseline.capped_score) == (100, 64)


def test_timeline_accounts_for_every_call():
    rows = format_timeline(SCENARIO, {"max_concurrency": 4}, row_count=4).splitlines()[1:]
    assert rows[0].split() == ["2.5", "40", "12", "28", "4", "4", "4", "8", "ok"]
    assert sum(int(row.split()[-2]) for row in rows) == 40


def test_each_missed_target_is_reported():
    passing, failing = build_comparison(100, 100), build_comparison(79, 100)
    assert list_missed_targets([passing] * 19 + [failing]) == []
    assert list_missed_targets([passing] * 18 + [failing] * 2) == [
        "90.0% of scenarios reach 80%, under 95%."
    ]
    assert list_missed_targets([build_comparison(94, 100)]) == [
        "The total ratio is 94.0%, under 95%."
    ]
    assert "ran twice" in list_missed_targets([build_comparison(1, 1, duplicate_count=1)])[0]


def test_summary_weights_scenarios_by_their_calls():
    summary = format_summary([build_comparison(100, 100), build_comparison(200, 300, 200)])
    assert "| **all** | 2 | 75.0% | 50.0% | 100.0% | 100.0% |" in summary


def test_write_replaces_the_block_and_a_missed_target_sets_the_exit_status(tmp_path, monkeypatch):
    page = tmp_path / "docs/faults.md"
    page.parent.mkdir()
    page.write_text("<!-- simulation -->\nprevious\n<!-- end -->\n")
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "compare_policies", lambda seed: build_comparison(seed, 10))
    assert command.main(["--first-seed", "5", "--seeds", "2", "--write"]) == 1
    text = page.read_text()
    assert "| **all** | 2 | 55.0% |" in text
    assert "previous" not in text and "under 95%" not in text
