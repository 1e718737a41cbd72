"""Compares the default policy with tuned ones on generated scenarios, on a fake clock.

Exits with 1 if the defaults miss a target.
"""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.report import update_page
from benchmarks.simulation.comparison import (
    compare_policies,
    format_summary,
    format_worst_scenarios,
    list_missed_targets,
)
from benchmarks.simulation.generator import generate_scenario
from benchmarks.simulation.runner import run_scenario
from benchmarks.simulation.timeline import format_outcomes, format_timeline
from benchmarks.simulation.tuning import list_candidates
from tests.support.processes import ROOT


def print_details(seed):
    scenario = generate_scenario(seed)
    print(f"Seed {seed}: {scenario.describe()}\n")
    policies = [{}, *list_candidates(scenario)]
    results = [run_scenario(scenario, policy) for policy in policies]
    for policy, result in zip(policies, results, strict=True):
        print(policy or "Defaults")
        print(f"    {format_outcomes(result.outcomes)}; {result.request_count} requests")
    best_policy = policies[max(range(1, len(policies)), key=lambda index: results[index].score)]
    print(f"\nDefaults\n{format_timeline(scenario)}")
    print(f"\n{best_policy}\n{format_timeline(scenario, best_policy)}")


def compare_seeds(seeds, job_count):
    if job_count == 1:
        return list(map(compare_policies, seeds))
    with ProcessPoolExecutor(
        job_count, initializer=logging.disable, initargs=(logging.WARNING,)
    ) as pool:
        return list(pool.map(compare_policies, seeds))


def parse_options(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=40, help="the number of scenarios")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--worst", type=int, default=10, help="the number of scenarios to list")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--detail", type=int, metavar="SEED", help="print one scenario's timeline")
    output.add_argument("--write", action="store_true", help="write the tables to docs/faults.md")
    options = parser.parse_args(arguments)
    for name in ("seeds", "jobs", "worst"):
        if (value := getattr(options, name)) < 1:
            parser.error(f"--{name} must be at least 1, but is {value}")
    return options


def main(arguments=None):
    options = parse_options(arguments)
    if options.detail is not None:
        print_details(options.detail)
        return 0
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    comparisons = compare_seeds(seeds, options.jobs)
    report = (
        f"Seeds {seeds[0]} to {seeds[-1]}:\n\n{format_summary(comparisons)}\n\n"
        f"The scenarios with the lowest ratios, in completed calls:\n\n"
        f"{format_worst_scenarios(comparisons, options.worst)}"
    )
    print(report)
    if options.write:
        update_page(ROOT / "docs/faults.md", "simulation", report)
    missed_targets = list_missed_targets(comparisons)
    print("", *(missed_targets or ["The targets are met."]), sep="\n")
    return 1 if missed_targets else 0


if __name__ == "__main__":
    # The invoker logs a warning for each simulated outage.
    logging.disable(logging.WARNING)
    sys.exit(main())
