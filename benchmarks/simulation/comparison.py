"""The defaults' scores relative to the tuned policies', and the tables that show them."""

import math
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.simulation.generator import generate_scenario
from benchmarks.simulation.runner import Result, run_scenario
from benchmarks.simulation.scenario import Scenario
from benchmarks.simulation.tuning import Baseline, find_baseline
from mesh_core.model.policy import DEFAULT_MAX_CONCURRENCY

MIN_TOTAL_RATIO = 0.95
MIN_SCENARIO_RATIO = 0.8
# The share of scenarios that must reach `MIN_SCENARIO_RATIO`.
MIN_PASSING_SHARE = 0.95


@dataclass(frozen=True)
class Comparison:
    scenario: Scenario
    result: Result  # of the defaults
    baseline: Baseline

    def get_baseline_score(self, capped=False):
        return self.baseline.capped_score if capped else self.baseline.score


def compare_policies(seed, baseline=None):
    """Pass the `baseline` of an earlier comparison to run only the defaults."""
    scenario = generate_scenario(seed)
    return Comparison(scenario, run_scenario(scenario), baseline or find_baseline(scenario))


def get_ratio(comparisons, capped=False):
    baseline_score = sum(comparison.get_baseline_score(capped) for comparison in comparisons)
    score = sum(comparison.result.score for comparison in comparisons)
    return score / baseline_score if baseline_score else 1.0


def get_passing_share(comparisons, capped=False):
    ratios = [get_ratio([comparison], capped) for comparison in comparisons]
    return sum(ratio >= MIN_SCENARIO_RATIO for ratio in ratios) / len(ratios)


def list_missed_targets(comparisons):
    missed = []
    if (ratio := get_ratio(comparisons)) < MIN_TOTAL_RATIO:
        missed.append(f"The total ratio is {_format_share(ratio)}, under {MIN_TOTAL_RATIO:.0%}.")
    if (share := get_passing_share(comparisons)) < MIN_PASSING_SHARE:
        missed.append(
            f"{_format_share(share)} of scenarios reach {MIN_SCENARIO_RATIO:.0%},"
            f" under {MIN_PASSING_SHARE:.0%}."
        )
    if seeds := [c.scenario.seed for c in comparisons if c.result.duplicate_count]:
        missed.append(f"A call that is not repeatable ran twice in seeds {seeds}.")
    return missed


def format_summary(comparisons):
    """Returns a Markdown table with a row for all scenarios, and one for each feature."""
    groups = defaultdict(list)
    for comparison in comparisons:
        for feature in comparison.scenario.list_features():
            groups[feature].append(comparison)
    passing, cap = f"Scenarios at {MIN_SCENARIO_RATIO:.0%} or more", DEFAULT_MAX_CONCURRENCY
    header = ["Scenarios", "Count", "Calls, relative to tuned", passing]
    header += [f"Calls, tuned limit up to {cap}", f"{passing}, tuned limit up to {cap}"]
    rows = [
        [name, str(len(group))]
        + [
            _format_share(get_share(group, capped))
            for capped in (False, True)
            for get_share in (get_ratio, get_passing_share)
        ]
        for name, group in [("**all**", comparisons), *sorted(groups.items())]
    ]
    return _format_table(header, rows)


def format_worst_scenarios(comparisons, count):
    header = ["Seed", "Ratio", "Defaults", "Tuned", f"Tuned limit up to {DEFAULT_MAX_CONCURRENCY}"]
    rows = [
        [
            str(comparison.scenario.seed),
            _format_share(get_ratio([comparison])),
            f"{comparison.result.score:,}",
            f"{comparison.baseline.score:,}",
            f"{comparison.baseline.capped_score:,}",
            comparison.scenario.describe(),
        ]
        for comparison in sorted(comparisons, key=lambda item: get_ratio([item]))[:count]
    ]
    return _format_table([*header, "Scenario"], rows)


def _format_share(share):
    """Rounds down, so that a value just below its target is not shown as equal to it."""
    return f"{math.floor(round(share * 1000, 6)) / 10:.1f}%"


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
