"""One attempt on one endpoint: counted, timed, and cancelled after `attempt_timeout`."""

import asyncio
from dataclasses import dataclass
from typing import cast

from invoker_service.context import CallContext, CallStats, Clock, Handler
from invoker_service.observer import Observer
from invoker_service.policies.latency import Quantiles
from invoker_service.stage import Stage
from mesh_core.errors import MeshError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Success
from mesh_core.model.tool import ToolSpec


@dataclass(slots=True)
class Attempt(Stage):
    backend: Handler
    tool: ToolSpec
    endpoint: str
    latency: Quantiles
    observer: Observer
    clock: Clock

    async def __call__(self, context: CallContext) -> Outcome:
        if recorder := context.hooks or context.call.send_recorder:
            try:
                await recorder.before_send()
            except MeshError as error:
                return Failure(Reason.UNAVAILABLE, f"The call was not sent. {error}")
        started_at, outcome = self._record_start(context.stats), None
        with self.observer.open_attempt_scope(self.tool, self.endpoint):
            try:
                return (outcome := await self.backend(context))
            finally:
                self._record_end(context, outcome, started_at)

    def can_run_inline(self, call: Call) -> bool:
        return isinstance(self.backend, Stage) and self.backend.can_run_inline(call)

    def run_inline(self, context: CallContext) -> Outcome:
        started_at, outcome = self._record_start(context.stats), None
        with self.observer.open_attempt_scope(self.tool, self.endpoint):
            try:
                return (outcome := cast(Stage, self.backend).run_inline(context))
            finally:
                self._record_end(context, outcome, started_at)

    def _record_start(self, stats: CallStats) -> float:
        stats.attempts += 1
        stats.possible_executions += 1
        stats.endpoint = self.endpoint
        return self.clock()

    def _record_end(self, context: CallContext, outcome: Outcome | None, started_at: float) -> None:
        self.observer.on_attempt_end(self.tool, outcome)
        if outcome is None:
            return
        stats = context.stats
        # With hedged attempts, report the endpoint of the one that completes.
        stats.endpoint = self.endpoint
        if isinstance(outcome, Success):
            self.latency.add(self.clock() - started_at)
        elif outcome.never_ran:
            stats.possible_executions -= 1
            if recorder := context.hooks or context.call.send_recorder:
                recorder.on_attempt_not_run()


@dataclass(slots=True)
class AttemptTimeout:
    inner: Handler
    upstream: str
    seconds: float
    # The tool runs on a thread, which keeps running after the timeout.
    is_uncancellable: bool

    async def __call__(self, context: CallContext) -> Outcome:
        try:
            async with asyncio.timeout(self.seconds):
                return await self.inner(context)
        except TimeoutError:
            message = f"Upstream {self.upstream!r}: an attempt timed out after {self.seconds:g} s."
            fault = Fault.STILL_RUNNING if self.is_uncancellable else Fault.TOOL_FAILED
            next_steps = ("Try again, or increase `attempt_timeout`.",)
            return Failure(Reason.DEADLINE_EXCEEDED, message, fault, next_steps)
