"""Draws a scenario from a seed. Each has a few features, as a real upstream does."""

import math
from dataclasses import replace
from random import Random
from statistics import geometric_mean

from benchmarks.simulation.quotas import LIMITERS, SIGNALS
from benchmarks.simulation.scenario import Callers, CapacityChange, Outage, Quota, Scenario, Tool

MIN_CAPACITY, MAX_CAPACITY = 2, 200
MIN_LATENCY, MAX_LATENCY = 0.005, 60.0
MIN_CALLS, MAX_CALLS = 300, 2000
# The minimum duration of a steady load, as a multiple of the latency.
MIN_ROUND_TRIPS = 8
MAX_BURST_SIZE = 1000
# Timeouts that clients commonly set. The last is the mesh's default `timeout`.
COMMON_TIMEOUTS = (2, 5, 10, 30, 60, 120, 300)

_FAULT_COUNT_WEIGHTS = {0: 30, 1: 52, 2: 18}
_FAULT_WEIGHTS = {"quota": 5, "capacity change": 5, "failures": 4, "outage": 3, "replica": 3}
_OVERLOAD_WEIGHTS = {"queue": 35, "thrash": 35, "reject 503": 18, "reject 429": 12}
_TAIL_WEIGHTS = {
    "constant": 10,
    "narrow": 30,
    "exponential": 15,
    "lognormal": 20,
    "pareto": 15,
    "bimodal": 10,
}
_PATTERN_WEIGHTS = {"bursts": 35, "steady": 40, "closed loop": 25}
_REPLICA_FAULT_MODES = ("refused", "503", "500", "401", "404", "isError", "hang", "slow")


def generate_scenario(seed):
    random = Random(f"scenario {seed}")
    faults = {_choose(random, _FAULT_WEIGHTS) for _ in range(_choose(random, _FAULT_COUNT_WEIGHTS))}
    scenario = _generate_upstream(random, seed, faults)
    if "quota" in faults:
        scenario = replace(scenario, quota=_generate_quota(random, scenario))
    outage_duration = _draw_log_uniform(random, 1, 120) if "outage" in faults else 0.0
    callers = _generate_callers(random, scenario, outage_duration)
    scenario = replace(scenario, callers=callers)
    if change := scenario.capacity_change:
        at = random.uniform(0.25, 0.6) * callers.duration
        scenario = replace(scenario, capacity_change=replace(change, at=at))
    if outage_duration:
        return replace(scenario, outage=_generate_outage(random, scenario, outage_duration))
    if "replica" in faults:
        start = random.choice((0, random.uniform(0.1, 0.4))) * callers.duration
        duration = random.choice((math.inf, random.uniform(0.2, 0.5) * callers.duration))
        outage = Outage(random.choice(_REPLICA_FAULT_MODES), 1, start, duration)
        return replace(scenario, outage=outage)
    return scenario


def _generate_upstream(random, seed, faults):
    """Returns a scenario without `callers`, on whose duration the times of events depend."""
    replica_count = _choose(random, {1: 0 if "replica" in faults else 8, 2: 1, 3: 1})
    max_capacity = MAX_CAPACITY // replica_count
    capacity, change = round(_draw_log_uniform(random, MIN_CAPACITY, max_capacity)), None
    if "capacity change" in faults:
        high = max(capacity, 2 * MIN_CAPACITY)
        low = max(MIN_CAPACITY, round(high / random.uniform(2, 5)))
        capacity, later_capacity = random.sample((low, high), 2)
        change = CapacityChange(0.0, later_capacity)
    tools = _generate_tools(random)
    return Scenario(
        seed,
        replica_count,
        capacity,
        overload=_choose(random, _OVERLOAD_WEIGHTS),
        tools=tools,
        callers=None,
        tail=_choose(random, _TAIL_WEIGHTS),
        network_latency=min(_draw_log_uniform(random, 0.001, 0.1), tools[0].latency / 3),
        thrash_exponent=max(0.0, random.uniform(-0.2, 1)),
        ignores_cancellation=random.random() < 0.35,
        failure_rate=_draw_log_uniform(random, 0.02, 0.6) if "failures" in faults else 0.0,
        failure_status=random.choice((500, 502, 503)),
        capacity_change=change,
    )


def _generate_tools(random):
    """Returns the tools, fastest first. Only `write` is not repeatable."""
    tool_sets = {
        ("read",): 65,
        ("write",): 7,
        ("read", "other"): 18,
        ("read", "other", "write"): 10,
    }
    names = _choose(random, tool_sets)
    slowest = _draw_log_uniform(random, MIN_LATENCY, MAX_LATENCY)
    latencies = [max(MIN_LATENCY, slowest / _draw_log_uniform(random, 1, 30)) for _ in names[1:]]
    weights = [random.uniform(1, 5) for _ in names]
    rows = zip(
        random.sample(names, len(names)), weights, [*sorted(latencies), slowest], strict=True
    )
    return tuple(Tool(name, weight / sum(weights), latency) for name, weight, latency in rows)


def _generate_quota(random, scenario):
    """Returns a quota below the upstream's throughput, or None if that is under 3 per minute."""
    max_rate = 0.7 * _get_throughput(scenario)
    if not (windows := [window for window in (1, 1, 1, 10, 60, 60) if max_rate * window >= 3]):
        return None
    window = random.choice(windows)
    limit = int(_draw_log_uniform(random, 3, min(150, max_rate * window)))
    return Quota(random.choice(list(LIMITERS)), limit, window, random.choice(SIGNALS))


def _generate_outage(random, scenario, duration):
    callers = scenario.callers
    start = random.uniform(0.2, 0.5) * callers.duration
    if callers.pattern == "bursts":
        # An outage between two bursts would affect no call.
        burst_time = random.choice(callers.burst_times[1:])
        start = burst_time - random.uniform(-0.2, 0.8) * min(duration, callers.burst_times[1])
    return Outage(
        random.choice(("refused", "refused", "503")), scenario.replica_count, start, duration
    )


def _generate_callers(random, scenario, outage_duration):
    pattern, quota, latency = _choose(random, _PATTERN_WEIGHTS), scenario.quota, scenario.latency
    timeout = _generate_timeout(random, scenario, is_common=bool(quota or outage_duration))
    throughput = quota.rate if quota else _get_throughput(scenario)
    callers = Callers(pattern, 0.0, 0.0, timeout, _choose(random, {1: 6, 2: 2, 3: 1, 8: 1}))
    min_duration = max(
        MIN_ROUND_TRIPS * latency, 3 * outage_duration, 4 * quota.window if quota else 0
    )
    if pattern == "bursts":
        return _generate_bursts(random, scenario, callers, throughput, 3 * outage_duration)
    # Where `min_duration` would need more than `MAX_CALLS`, the rate is reduced.
    rate = min(random.uniform(0.3, 3) * throughput, MAX_CALLS / min_duration)
    duration = max(min_duration, 3 * timeout, _draw_log_uniform(random, 20, 100) * latency)
    duration = _clamp(duration, MIN_CALLS / rate, MAX_CALLS / rate)
    callers = replace(callers, load=rate / throughput, duration=duration)
    if pattern == "steady":
        return replace(callers, rate=rate)
    worker_count = math.ceil(rate * latency)
    if quota or outage_duration:
        worker_count = max(worker_count, round(_draw_log_uniform(random, 4, 64)))
    return replace(callers, worker_count=worker_count, think_time=worker_count / rate - latency)


def _generate_bursts(random, scenario, callers, throughput, min_duration):
    """A burst needs 0.2 to 1.5 timeouts of the upstream's time, unless a size bound applies."""
    size = _draw_log_uniform(random, 0.2, 1.5) * throughput * callers.timeout
    max_size = _draw_log_uniform(random, 200, MAX_BURST_SIZE)
    size = round(_clamp(size, 20, max_size))
    has_event = min_duration or scenario.capacity_change
    count = max(math.ceil(MIN_CALLS / size), random.randint(2 if has_event else 1, 5))
    count = min(count, MAX_CALLS // size)
    drain_time = size / throughput + scenario.latency
    interval = max(drain_time * _draw_log_uniform(random, 1, 10), min_duration / count)
    times = (0.0, *((index + random.uniform(-0.2, 0.2)) * interval for index in range(1, count)))
    load = size / interval / throughput
    return replace(
        callers, load=load, duration=count * interval, burst_size=size, burst_times=times
    )


def _generate_timeout(random, scenario, is_common):
    """Returns a multiple of the slowest tool's latency, or a common timeout that allows for it."""
    latency = scenario.tools[-1].latency
    if is_common or random.random() < 0.25:
        return random.choice([timeout for timeout in COMMON_TIMEOUTS if timeout >= 4 * latency][:4])
    return _clamp(latency * _draw_log_uniform(random, 4, 40), 0.25, COMMON_TIMEOUTS[-1])


def _get_throughput(scenario):
    return scenario.replica_count * geometric_mean(scenario.capacities) / scenario.latency


def _choose(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def _draw_log_uniform(random, low, high):
    return low * (high / low) ** random.random()


def _clamp(value, low, high):
    return max(low, min(value, high))
