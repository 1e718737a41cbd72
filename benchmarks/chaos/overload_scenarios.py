"""Scenarios with duplicate calls, exceeded quotas and overload."""

import asyncio
import time
from functools import partial

from benchmarks.chaos.harness import count_successes
from benchmarks.chaos.scenario import HAPROXY, Batch, Scenario, ScenarioResult
from benchmarks.load import generate_load

_QUOTA_PER_SECOND = 20
_WORKERS, _WORK_SECONDS = 4, 0.1
_CAPACITY = _WORKERS / _WORK_SECONDS
_OVERLOAD_SECONDS = 10
_BURST_SIZE = 60
_SMALL_SERVER = {"capacity": _WORKERS, "seconds": 0.5}
# The title and the faults of each behaviour beyond the capacity.
_OVERLOAD_VARIANTS = {
    "thrash": ("slows down beyond it", {"overload": "thrash"}),
    "503": ("rejects the excess with 503", {"overload": "reject", "status": 503}),
    "429": ("rejects the excess with 429", {"overload": "reject", "status": 429}),
}
_QUOTA_SIGNALS = {
    "bare_429": "a bare 429",
    "429_retry_after": "429 with `Retry-After`",
    "503_retry_after": "503 with `Retry-After`",
    "ratelimit": "`RateLimit`",
    "x_ratelimit": "`X-RateLimit-*`",
}


async def measure_capacity_burst(trial):
    success_count = count_successes(await trial.send_calls(_BURST_SIZE, deadline=10))
    behaviour, _ = _OVERLOAD_VARIANTS[trial.scenario.variant]
    title = f"Capacity {_WORKERS}, {behaviour}; a burst of {_BURST_SIZE}"
    is_thrashing, failure_count = trial.scenario.variant == "thrash", _BURST_SIZE - success_count
    min_count = _BURST_SIZE - is_thrashing
    yield ScenarioResult(
        title,
        f"{min_count} succeed",
        success_count >= min_count,
        f"{success_count} succeed",
        (f"{title}: failed calls", failure_count, str(failure_count)) if is_thrashing else None,
    )


async def measure_sustained_overload(trial):
    rate = 2 * _WORKERS / _SMALL_SERVER["seconds"]
    run_load = partial(trial.send_calls, int(60 * rate), rate, deadline=10)
    records, baseline_records = await trial.run_with_baseline(run_load)
    success_count, baseline_count = (
        count_successes(records),
        count_successes(baseline_records or ()),
    )
    behaviour, _ = _OVERLOAD_VARIANTS[trial.scenario.variant]
    yield ScenarioResult(
        f"Capacity {_WORKERS}, {behaviour}; twice that load for 60 s",
        "70% of the fixed limit's successes",
        success_count >= 0.7 * baseline_count > 0,
        f"{success_count} of {len(records)} succeed"
        + (f"; {baseline_count} at a fixed limit of {_WORKERS}" if baseline_records else ""),
    )


async def measure_quota_burst(trial):
    records, faults = await trial.send_calls(_BURST_SIZE), trial.scenario.faults
    success_count, seconds = count_successes(records), max(r.seconds for r in records)
    title = f"Quota of {faults['quota']} per second, told by {faults['quota_signal']}"
    title += f"; a burst of {_BURST_SIZE}"
    failure_count = _BURST_SIZE - success_count
    chart = (f"{title}: failed calls", failure_count, str(failure_count))
    yield ScenarioResult(
        title,
        "all succeed",
        not failure_count,
        f"{success_count} succeed in {seconds:.1f} s",
        chart if trial.scenario.variant == "bare_429" else None,
    )


async def measure_identical(trial):
    await trial.replica.set_faults(seconds=0.5)
    results = await asyncio.gather(*(trial.try_echo(0, timeout=10) for _ in range(1000)))
    requests, failure_count = await trial.replica.get_count("calls"), results.count(None)
    text = f"{requests:,} request{'s' * (requests != 1)}"
    yield ScenarioResult(
        "1,000 identical concurrent calls; cache configured",
        "1 request",
        requests == 1 and not failure_count,
        text + (f"; {failure_count} calls without a result in 10 s" if failure_count else ""),
    )


async def measure_configured_quota(trial):
    await trial.echo(-1)
    await trial.replica.set_faults(quota=_QUOTA_PER_SECOND)
    run = await generate_load(trial.echo, 8, seconds=6, allow_failures=True)
    throttled_count, quota_percent = (
        await trial.replica.get_count("throttled"),
        100 * run.per_second / _QUOTA_PER_SECOND,
    )
    yield ScenarioResult(
        f"Quota of {_QUOTA_PER_SECOND} per second; limit configured",
        "no 429; 95% of the quota used",
        not throttled_count and not run.failures and quota_percent >= 95,
        f"{throttled_count:,} get 429; {quota_percent:.0f}% used; {len(run.failures):,} calls fail",
    )


async def measure_configured_capacity(trial):
    await trial.echo(-1)
    await trial.replica.set_faults(seconds=_WORK_SECONDS, capacity=_WORKERS)
    rate, success_times, rss_samples = 5 * _CAPACITY, [], []

    async def send_call(number):
        if await trial.try_echo(number, deadline=1):
            success_times.append(time.perf_counter() - start_time)

    start_time = time.perf_counter()
    # Open-loop load: calls start on schedule, whether or not earlier calls have finished.
    async with asyncio.TaskGroup() as group:
        for number in range(int(rate * _OVERLOAD_SECONDS)):
            await asyncio.sleep(start_time + number / rate - time.perf_counter())
            group.create_task(send_call(number))
            if number % rate == rate - 1:
                rss_samples.append(trial.server.get_rss_bytes() / 2**20)
    goodput_percent = (
        100
        * sum(elapsed < _OVERLOAD_SECONDS for elapsed in success_times)
        / _OVERLOAD_SECONDS
        / _CAPACITY
    )
    # The queue takes the first two seconds to fill.
    growth = rss_samples[-1] - rss_samples[1]
    yield ScenarioResult(
        "Load at 5x capacity; 1 s deadlines; limit configured",
        "successes at 90% of capacity; memory flat",
        goodput_percent >= 90 and growth < 2,
        f"{goodput_percent:.0f}%; {growth:+.1f} MiB",
    )


SCENARIOS = [
    *(
        Scenario(
            measure_capacity_burst, Batch.BURSTS, variant=variant, faults=_SMALL_SERVER | faults
        )
        for variant, (_, faults) in _OVERLOAD_VARIANTS.items()
    ),
    *(
        Scenario(
            measure_sustained_overload,
            Batch.OVERLOAD,
            variant=variant,
            faults=_SMALL_SERVER | faults,
            baseline_limit=_WORKERS,
        )
        for variant, (_, faults) in _OVERLOAD_VARIANTS.items()
    ),
    Scenario(
        measure_configured_capacity,
        Batch.EXCLUSIVE,
        policy={"max_concurrency": _WORKERS},
        middleware_options={"per_second": _CAPACITY},
        haproxy_directives=(f"default-server maxconn {_WORKERS}", "timeout queue 800ms"),
    ),
    *(
        Scenario(
            measure_quota_burst,
            Batch.BURSTS,
            variant=variant,
            faults={"quota": 10, "quota_signal": signal, "seconds": 0.02},
        )
        for variant, signal in _QUOTA_SIGNALS.items()
    ),
    Scenario(
        measure_configured_quota,
        Batch.EXCLUSIVE,
        policy={"rate_limit": {"per_second": _QUOTA_PER_SECOND}},
        middleware_options={"per_second": _QUOTA_PER_SECOND},
        # HAProxy limits the rate of connections, so each must carry one request.
        haproxy_directives=(f"rate-limit sessions {_QUOTA_PER_SECOND}", "option httpclose"),
    ),
    Scenario(
        measure_identical,
        Batch.EXCLUSIVE,
        policy={"cache": {"ttl": 300}},
        middleware_options={"cache_ttl": 300},
        unsupported_gateways=(HAPROXY,),
    ),
]
