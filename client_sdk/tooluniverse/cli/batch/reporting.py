"""Reports a batch on stderr: its progress, each row's problems, and the final summary."""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from mesh_core.model.outcome import Reason
from tooluniverse.cli.batch.output_file import OutputFile, RowStatus
from tooluniverse.cli.batch.rows import Row
from tooluniverse.cli.run import get_error_message
from tooluniverse.cli.terminal import format_count, format_one_line, format_rate, print_stderr

_BAR_WIDTH = 16
_RATE_WINDOW_SECONDS = 30.0
# The output file has every failure, so the terminal needs only examples.
_MAX_REPORTS_PER_REASON = 20
_MAX_MESSAGE_LENGTH = 400
# A wait is reported after this long without a result, and again each time its duration doubles.
_FIRST_STALL_REPORT_SECONDS = 10.0


class ProgressReporter:
    """`show_status` overwrites a terminal's status line, and is None without a terminal."""

    def __init__(
        self, row_count: int, done_count: int, show_status: Callable[[object], None] | None
    ) -> None:
        self.warning_count = 0
        self._row_count, self._done_count = row_count, done_count
        self._show_status = show_status
        self._failure_counts = Counter[str]()
        self._last_result_at = time.monotonic()
        self._samples = deque([(self._last_result_at, done_count)])
        self._stall_report_seconds = _FIRST_STALL_REPORT_SECONDS
        self._tool_progress = ""

    @property
    def has_invalid_rows(self) -> bool:
        return Reason.INVALID_ARGUMENTS in self._failure_counts

    def print_message(self, text: str) -> None:
        # A closed terminal or pipe must not abort the rows in flight.
        with suppress(OSError):
            if self._show_status:
                self._show_status("")
            print_stderr(text)

    def record_tool_progress(self, message: object) -> None:
        self._tool_progress = _shorten_message(message)

    def record_warning(self, row: Row, message: str) -> None:
        """Prints every warning, because the output has no field for them."""
        self.warning_count += 1
        self.print_message(f"Warning: {_format_position(row)}: {format_one_line(message)}")

    def record_kept_failure(self) -> None:
        self._record_row_end()
        self._failure_counts[""] += 1

    def record_result(self, row: Row, ok: bool, result: object) -> None:
        self._record_row_end()
        if ok:
            return
        self._failure_counts[reason := _get_reason(result)] += 1
        if self._failure_counts[reason] <= _MAX_REPORTS_PER_REASON:
            message = _shorten_message(get_error_message(result))
            message = message.removeprefix(f"Input line {row.line_number}: ")
            self.print_message(f"Error: {_format_position(row)}: {message}")
        elif self._failure_counts[reason] == _MAX_REPORTS_PER_REASON + 1:
            self.print_message(f"Further {reason} failures are only written to the output.")

    def refresh(self) -> None:
        now = time.monotonic()
        if (stall_seconds := now - self._last_result_at) >= self._stall_report_seconds:
            self._stall_report_seconds *= 2
            if self._tool_progress or not self._show_status:
                message = f"No row has ended for {format_duration(stall_seconds)}."
                self.print_message(f"{message} {self._tool_progress}".rstrip())
        if self._show_status:
            with suppress(OSError):
                self._show_status(self._format_status(self._measure_rate(now)))

    def _record_row_end(self) -> None:
        self._done_count += 1
        self._last_result_at, self._tool_progress = time.monotonic(), ""
        self._stall_report_seconds = _FIRST_STALL_REPORT_SECONDS

    def _measure_rate(self, now: float) -> float:
        """Returns the recent rows per second. The window extends back to include one result."""
        samples = self._samples
        if samples[-1][1] != self._done_count:
            samples.append((now, self._done_count))
        while len(samples) > 2 and samples[1][0] <= now - _RATE_WINDOW_SECONDS:
            samples.popleft()
        started_at, done_count = samples[0]
        return (self._done_count - done_count) / (now - started_at) if now > started_at else 0

    def _format_status(self, rate: float) -> str:
        fraction = self._done_count / self._row_count if self._row_count else 1
        bar = ("#" * int(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        parts = [f"[{bar}] {int(fraction * 100)}% {self._done_count:,}/{self._row_count:,}"]
        if rate:
            seconds_left = (self._row_count - self._done_count) / rate
            parts += (format_rate(rate), f"{format_duration(seconds_left)} left")
        if failure_count := self._failure_counts.total():
            parts.append(f"{failure_count:,} failed")
        return ", ".join(parts)


def format_summary(output: OutputFile, warning_count: int) -> str:
    """Describes the whole output, including the results of earlier runs."""
    success_count = output.statuses.count(RowStatus.SUCCEEDED)
    failure_count = output.statuses.count(RowStatus.FAILED)
    counts = f"{success_count:,} succeeded, {failure_count:,} failed"
    if missing_count := output.statuses.count(RowStatus.MISSING):
        counts += f", {missing_count:,} remaining"
    if warning_count:
        counts += f", {format_count(warning_count, 'warning')}"
    lines = [f"{format_count(len(output.statuses), 'row')}: {counts}. Results: {output.path}"]
    reason_counts, examples = Counter[str](), dict[str, str]()
    for _, line in output.iter_current_lines() if failure_count else ():
        if not line.ok:
            result = msgspec.json.Decoder(float_hook=str).decode(line.result)
            reason_counts[reason := _get_reason(result)] += 1
            if reason not in examples:
                message = _shorten_message(get_error_message(result))
                examples[reason] = f"such as index {line.index}: {message}"
    lines += (f"  {r}: {count:,}, {examples[r]}" for r, count in reason_counts.most_common())
    return "\n".join(lines)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _format_position(row: Row) -> str:
    return f"line {row.line_number} (index {row.index})"


def _get_reason(result: object) -> str:
    """A tool's own error may have any format."""
    match result:
        case {"error_details": {"details": {"reason": str(reason)}}} if reason in Reason:
            return reason
    return Reason.TOOL_ERROR.value


def _shorten_message(message: object) -> str:
    text = format_one_line(message)
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:_MAX_MESSAGE_LENGTH]}..."
