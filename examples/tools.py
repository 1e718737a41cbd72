"""Tools that need no network. Serve them with `tu up examples/tools.py`."""

import difflib
import statistics
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from tooluniverse import remote_tool

COMPLEMENTS = str.maketrans("ACGTN", "TGCAN")


@remote_tool(test_examples=[{"sequence": "ATGGCCATTGTA"}])
def analyse_dna(sequence: str) -> dict[str, object]:
    """Return the length, GC content and reverse complement of a DNA sequence."""
    bases = "".join(sequence.split()).upper()
    if not bases or set(bases) - set("ACGTN"):
        raise ValueError("sequence must consist of one or more of the letters A, C, G, T and N.")
    return {
        "length": len(bases),
        "gc_percent": round(100 * sum(map(bases.count, "GC")) / len(bases), 1),
        "reverse_complement": bases.translate(COMPLEMENTS)[::-1],
    }


@remote_tool(test_examples=[{"numbers": [2, 4, 4, 5, 9]}])
def describe_numbers(numbers: list[float]) -> dict[str, float]:
    """Summarise two or more numbers: range, mean, median and sample standard deviation."""
    if len(numbers) < 2:
        raise ValueError("numbers must contain at least two values.")
    return {
        "min": min(numbers),
        "max": max(numbers),
        "mean": statistics.fmean(numbers),
        "median": statistics.median(numbers),
        "stdev": statistics.stdev(numbers),
    }


@remote_tool(test_examples=[{"time": "2027-03-01 09:00", "source": "UTC", "target": "Asia/Tokyo"}])
def convert_time(time: str, source: str, target: str) -> dict[str, str]:
    """Convert an ISO 8601 time between time zones, such as Europe/Paris and Asia/Tokyo."""
    if unknown_zones := {source, target} - available_timezones():
        raise ValueError(
            f"Unknown time zone {min(unknown_zones)!r}. Use a name such as Europe/Paris."
        )
    timestamp = datetime.fromisoformat(time)
    timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or ZoneInfo(source)).astimezone(
        ZoneInfo(target)
    )
    return {"time": timestamp.isoformat(), "weekday": f"{timestamp:%A}"}


@remote_tool(test_examples=[{"before": "one\ntwo", "after": "one\nthree"}])
def diff_texts(before: str, after: str) -> dict[str, str]:
    """Show the lines that differ between two texts, as a unified diff."""
    lines = difflib.unified_diff(
        before.splitlines(), after.splitlines(), "before", "after", lineterm=""
    )
    return {"diff": "\n".join(lines)}
