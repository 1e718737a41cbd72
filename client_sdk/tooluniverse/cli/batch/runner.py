"""Runs the unfinished rows of a batch, and records each row before and after its call."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError, TooLargeError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason, Report
from mesh_core.model.principal import LOCAL
from mesh_core.runtime.thread_pool import run_on_thread
from tooluniverse.cli.batch.flow_control import OutageDetector, compute_window_change, was_not_sent
from tooluniverse.cli.batch.output_file import OutputFile, RowStatus
from tooluniverse.cli.batch.reporting import ProgressReporter
from tooluniverse.cli.batch.row_recorder import RowRecorder
from tooluniverse.cli.batch.rows import Row
from tooluniverse.cli.batch.state_file import RowState, StateFile
from tooluniverse.results import convert_outcome
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.batch import BatchScheduler, iter_results_async
from tooluniverse.runtime.dispatch import Dispatcher

_REFRESH_INTERVAL_SECONDS = 0.2
_OUTPUT_SYNC_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    tool: str
    max_workers: int
    # Per row, in seconds.
    timeout: float | None
    use_cache: bool
    requests_progress: bool
    # False if a mesh may run the tool.
    is_in_process: bool


@dataclass
class BatchRunner:
    dispatcher: Dispatcher
    options: BatchOptions
    rows: Iterable[Row]
    output: OutputFile
    state: StateFile
    reporter: ProgressReporter

    def __post_init__(self) -> None:
        # No further row starts once this is set.
        self.is_stopping = False
        tool, max_workers = self.options.tool, self.options.max_workers
        self._scheduler = BatchScheduler(self._iter_unfinished_rows(), lambda _: tool, max_workers)
        self._outage_detector = OutageDetector(max_workers, time.monotonic())
        self._cancel_scopes: dict[RowRecorder, asyncio.Timeout] = {}

    async def run(self) -> None:
        """Returns when every started row has ended. Cancellation abandons the rows in flight."""
        limits = await self.dispatcher.get_batch_limits([self.options.tool])
        self._max_window = min([self.options.max_workers, *limits.values()])
        self._scheduler.max_workers = self._max_window
        results = iter_results_async(
            self._scheduler, self._run_row, self.dispatcher.get_batch_limits
        )
        timers = [
            asyncio.create_task(self._refresh_periodically()),
            asyncio.create_task(self._sync_output()),
        ]
        try:
            async with aclosing(results):
                async for _ in results:
                    pass
        finally:
            for timer in timers:
                timer.cancel()

    def _iter_unfinished_rows(self) -> Iterator[Row]:
        """Failed rows are last, so that rows that always fail cannot hold up the others."""
        initial_statuses = bytes(self.output.statuses)
        for status in (RowStatus.MISSING, RowStatus.FAILED):
            last_index = initial_statuses.rfind(status)
            for row in self.rows:
                if self.is_stopping or row.index > last_index:
                    break
                if initial_statuses[row.index] == status:
                    yield row

    async def _run_row(self, row: Row) -> None:
        if row.error:
            failure = Failure(Reason.INVALID_ARGUMENTS, row.error)
            self._write_outcome(row, failure, failure)
            return
        previous_state = self.state.get_state(row.index)
        has_line = self.output.statuses[row.index] != RowStatus.MISSING
        may_have_run = previous_state is not RowState.NOT_RUN
        sent_state = RowState.OUTDATED_LINE if has_line else RowState.MAY_HAVE_RUN
        recorder = RowRecorder(
            self.state, row.index, None if may_have_run else sent_state, lambda: self.is_stopping
        )
        call = self._build_call(row, recorder, may_have_run=may_have_run)
        outcome = await self._send_call(call, recorder)
        if recorder.write_error:
            raise recorder.write_error
        if outcome is None:
            return
        # A row that failed before may always fail, so its own failure is no evidence of an outage.
        if was_not_sent(outcome) or not (has_line or _is_refusal(outcome)):
            self._detect_outage(outcome)
        # The line then has the error of a call that ran, which a refusal must not replace.
        keeps_line = has_line and previous_state is RowState.MAY_HAVE_RUN
        if keeps_line and _is_refusal(outcome):
            self.reporter.record_kept_failure()
        elif isinstance(outcome, Failure) and was_not_sent(outcome):
            if keeps_line:
                self.reporter.record_result(row, False, outcome.to_dict())
                return
            state = RowState.OUTDATED_LINE if may_have_run else RowState.NOT_RUN
            self.state.set_state(row.index, state)
            self._write_outcome(row, call, outcome)
        else:
            if not recorder.possible_executions:
                # A cached result needs no attempt, but its line needs a marked row.
                await event_loop.run_in_background(recorder.mark_row())
            self._write_outcome(row, call, outcome)
            if not self.output.write_error:
                self.state.set_state(row.index, RowState.MAY_HAVE_RUN)

    def _build_call(self, row: Row, recorder: RowRecorder, *, may_have_run: bool) -> Call:
        options = self.options
        return Call(
            options.tool,
            row.arguments,
            LOCAL,
            deadline=time.monotonic() + options.timeout if options.timeout else None,
            use_cache=options.use_cache,
            explain=True,
            waits_until_deadline=True,
            may_have_run=may_have_run,
            send_recorder=recorder if options.is_in_process else None,
        )

    async def _send_call(self, call: Call, recorder: RowRecorder) -> Outcome | None:
        """Returns None if the batch stopped before the call was sent."""
        if not call.send_recorder:
            # A mesh does not report when it sends a call, so the row counts as sent from now on.
            try:
                await recorder.before_send()
            except MeshError:
                return None
        stream = self.reporter.record_tool_progress if self.options.requests_progress else None
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(None) as self._cancel_scopes[recorder]:
                outcome = await self.dispatcher.run_call_async(call, stream)
        except TimeoutError:
            return None
        finally:
            del self._cancel_scopes[recorder]
        change = compute_window_change(outcome, time.monotonic() - started_at)
        window = self._scheduler.max_workers + change
        self._scheduler.max_workers = min(max(1, window), self._max_window)
        return None if self.is_stopping and was_not_sent(outcome) else outcome

    def _cancel_unsent_calls(self) -> None:
        """Ends their waits for a rate limit or a recovery. A resume runs their rows."""
        for recorder, scope in self._cancel_scopes.items():
            if not recorder.possible_executions and scope.when() is None:
                scope.reschedule(0)

    def _detect_outage(self, outcome: Outcome) -> None:
        if self._outage_detector.record_outcome(outcome, time.monotonic()) and not self.is_stopping:
            self.is_stopping = True
            count = self._outage_detector.failure_count
            message = f"Stopping: {self.options.tool} was unavailable for the last {count:,} rows."
            self.reporter.print_message(message)

    def _write_outcome(self, row: Row, call: Call | Failure, outcome: Outcome) -> None:
        if isinstance(outcome, Failure) and outcome.reason is Reason.INVALID_ARGUMENTS:
            message = f"Input line {row.line_number}: {outcome.message}"
            details = (outcome.details or {}) | {"line_number": row.line_number}
            outcome = replace(outcome, message=message, details=details)
        response = convert_outcome(outcome, call, self.options.tool, explain=True)
        try:
            result_json, changes = jsonio.encode_value(response.result)
        except (TypeError, ValueError, TooLargeError) as error:
            message = f"The tool ran, but its result cannot be encoded as JSON: {error}."
            self._write_outcome(row, call, Failure(Reason.TOOL_ERROR, message))
            return
        self.output.append_result(row.index, response.ok, result_json)
        self.is_stopping |= self.output.write_error is not None
        self.reporter.record_result(row, response.ok, response.result)
        for warning in (*response.warnings, *(f"In the output, {c}." for c in changes)):
            self.reporter.record_warning(row, warning)
        if response.report.cache == "stale":
            age = f"{response.report.age:.0f} s"
            self.reporter.record_warning(row, f"The tool failed, so this result is {age} old.")

    async def _refresh_periodically(self) -> None:
        while True:
            self.reporter.refresh()
            if self.is_stopping:
                self._cancel_unsent_calls()
            await asyncio.sleep(_REFRESH_INTERVAL_SECONDS)

    async def _sync_output(self) -> None:
        """Bounds the results that a power failure loses. Their rows remain marked as started."""
        while True:
            await asyncio.sleep(_OUTPUT_SYNC_INTERVAL_SECONDS)
            await asyncio.wrap_future(run_on_thread(self.output.sync))


def _is_refusal(outcome: Outcome) -> bool:
    """Whether the invoker declined to repeat a call that may have run."""
    is_unknown = isinstance(outcome, Failure) and outcome.reason is Reason.OUTCOME_UNKNOWN
    return is_unknown and not (outcome.report or Report()).attempts
