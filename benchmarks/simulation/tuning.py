"""The policies that an operator who knows a scenario's true parameters would try."""

import math
from dataclasses import dataclass

from benchmarks.simulation.runner import run_scenario
from mesh_core.model.policy import DEFAULT_MAX_CONCURRENCY


@dataclass(frozen=True)
class Baseline:
    policy: dict  # the best candidate
    score: int
    # The best score of a candidate whose `max_concurrency` is at most `DEFAULT_MAX_CONCURRENCY`.
    capped_score: int


def find_baseline(scenario):
    """Runs the candidates, lowest limit first, until one completes every call."""
    scored_policies = []
    for policy in sorted(list_candidates(scenario), key=lambda policy: policy["max_concurrency"]):
        result = run_scenario(scenario, policy)
        scored_policies.append((result.score, policy))
        # In a closed loop, a faster policy also gets more calls.
        if result.score == result.call_count and not scenario.callers.worker_count:
            break
    score, policy = max(scored_policies, key=lambda pair: pair[0])
    capped_scores = [
        s for s, p in scored_policies if p["max_concurrency"] <= DEFAULT_MAX_CONCURRENCY
    ]
    return Baseline(policy, score, max(capped_scores))


def list_candidates(scenario):
    low, high = min(scenario.capacities), max(scenario.capacities)
    if low < high:
        limits = [high, low, round(math.sqrt(low * high))]
    elif scenario.quota:
        # The quota is the bottleneck, so a second limit would not change the score.
        limits = [high, high]
    elif scenario.overload.startswith("reject"):
        # An abandoned request that is still running takes capacity, but no permit.
        limits = [high, math.ceil(0.8 * high) if scenario.ignores_cancellation else high]
    else:
        limits = [high, math.ceil(1.3 * high)]
    base_policy = _build_base_policy(scenario)
    variants = _list_variants(scenario)
    policies = [base_policy | variants[0] | {"max_concurrency": limit} for limit in limits]
    policies += [base_policy | variant | {"max_concurrency": high} for variant in variants[1:]]
    if high > DEFAULT_MAX_CONCURRENCY:
        # Replace the last of the limits, to bound the number of candidates.
        policies[len(limits) - 1]["max_concurrency"] = DEFAULT_MAX_CONCURRENCY
    return [policy for index, policy in enumerate(policies) if policy not in policies[:index]]


def _build_base_policy(scenario):
    """Retries and waits for as long as the deadline allows."""
    timeout, outage = scenario.callers.timeout, scenario.outage
    policy = {"retries": 10, "retry_budget": 10, "max_wait": timeout}
    # Where a mechanism has nothing to detect, its false positives must not lower the baseline.
    policy["learn_rate_limits"] = bool(scenario.quota) or scenario.overload == "reject 429"
    policy["outlier_ejection"] = scenario.has_broken_replica
    if outage:
        policy["recovery_timeout"] = timeout + (
            0 if scenario.has_broken_replica else outage.duration
        )
        if not scenario.has_broken_replica:
            policy["breaker"] = {"cooldown": 0.25, "max_cooldown": 0.25}
    else:
        # No failure is persistent, so an open breaker could only lose calls.
        policy["breaker"] = {"failures": 1_000_000}
    return policy


def _list_variants(scenario):
    """Returns alternative values for the keys other than `max_concurrency`, likeliest first."""
    variants = [{}]
    if quota := scenario.quota:
        bursts = (quota.limit, 1) if quota.algorithm == "token bucket" else (1, quota.limit)
        variants = [{"rate_limit": {"per_second": quota.rate, "burst": burst}} for burst in bursts]
    if scenario.outage and scenario.outage.mode in ("hang", "slow"):
        attempt_timeout = min(4 * scenario.tools[-1].latency, scenario.callers.timeout / 2)
        variants = [variants[0] | {"attempt_timeout": attempt_timeout}, variants[0]]
    elif scenario.has_broken_replica:
        # After a short fault, an ejection only withholds the replica's capacity.
        variants.append(variants[0] | {"outlier_ejection": False})
    elif scenario.outage:
        # A short cooldown resumes sooner, but each failed trial call may be lost.
        variants.append(variants[0] | {"breaker": {}})
    return variants
