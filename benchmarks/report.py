"""Measurements, their targets, and the Markdown tables that show them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

ROUNDS = 5


@dataclass
class Row:
    """One sample per round. Higher is better for calls/s, and lower for every other unit."""

    name: str
    unit: str
    mesh_samples: Sequence[float]
    peer: str = ""
    peer_samples: Sequence[float] = ()
    min_ratio: float | None = None  # the target: the minimum `ratio` to the peer
    upper_bound: float | None = None  # alternatively, an exclusive bound on the median
    column: str = ""  # if set, the rows are laid out as a grid

    @property
    def ratio(self):
        mesh_median, peer_median = median(self.mesh_samples), median(self.peer_samples)
        return mesh_median / peer_median if self.unit == "calls/s" else peer_median / mesh_median

    @property
    def misses_target(self):
        if self.min_ratio is not None:
            return self.ratio < self.min_ratio
        return self.upper_bound is not None and median(self.mesh_samples) >= self.upper_bound

    @property
    def target(self):
        if self.min_ratio is not None:
            target = f"{self.min_ratio:g}x"
        elif self.upper_bound is not None:
            target = f"under {self.upper_bound:g} {self.unit}".strip()
        else:
            return ""
        return f"{target}: {'**missed**' if self.misses_target else 'met'}"


def measure_interleaved(measurements, rounds=ROUNDS):
    """Runs each function once per round, so that machine noise affects all of them equally."""
    samples = {name: [] for name in measurements}
    for _ in range(rounds):
        for name, measure in measurements.items():
            samples[name].append(measure())
    return samples


def format_number(value):
    """Formats an integer in full, and a float to three significant digits."""
    if isinstance(value, int):
        return f"{value:,}"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def format_samples(samples, unit):
    """Formats the median, followed by the range."""
    range_text = (
        f" ({format_number(min(samples))} to {format_number(max(samples))})"
        if len(samples) > 1
        else ""
    )
    return f"{format_number(median(samples))} {unit}{range_text}".strip()


def format_table(rows, include_targets=True):
    if rows[0].column:
        return _format_grid(rows)
    lines = [("", "Mesh", "Baseline", "Ratio", "Target")]
    for row in rows:
        peer_cell = (
            f"{row.peer}: {format_samples(row.peer_samples, row.unit)}" if row.peer_samples else ""
        )
        ratio = _format_ratio(row.ratio) if row.peer_samples else ""
        lines.append(
            (row.name, format_samples(row.mesh_samples, row.unit), peer_cell, ratio, row.target)
        )
    return _format_markdown(lines if include_targets else [cells[:-1] for cells in lines])


def update_page(page, name, text):
    """Replaces the content of `page` between `<!-- name -->` and `<!-- end -->`."""
    block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(block.sub(lambda _: f"{text}\n", page.read_text(), count=1))


def _format_ratio(ratio):
    """Rounds down, so that a ratio just below its target is not shown as equal to it."""
    scale = 100 if ratio < 1 else 10 if ratio < 10 else 1
    return f"{math.floor(ratio * scale) / scale:,g}x"


def _format_grid(rows):
    cells = {(row.name, row.column): format_samples(row.mesh_samples, row.unit) for row in rows}
    names, columns = (dict.fromkeys(keys) for keys in zip(*cells, strict=True))
    body = [(name, *(cells.get((name, column), "") for column in columns)) for name in names]
    return _format_markdown([("", *columns), *body])


def _format_markdown(lines):
    nonempty_columns = [cells for cells in zip(*lines, strict=True) if any(cells[1:])]
    header, *body = (f"| {' | '.join(cells)} |" for cells in zip(*nonempty_columns, strict=True))
    return "\n".join([header, "|---" * len(nonempty_columns) + "|", *body])
