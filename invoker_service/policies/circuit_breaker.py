"""Applies a circuit breaker to attempts, so that a failing endpoint or tool gets little load."""

from dataclasses import dataclass

from invoker_service.context import CallContext
from invoker_service.policies.breaker import Breaker, Permit
from invoker_service.policies.failure_scope import get_call_source
from invoker_service.stage import Wrapper
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, has_response


@dataclass(slots=True)
class CircuitBreakerPolicy(Wrapper):
    """Acquires a permit from `breaker` before sending, and records the failures in `faults`."""

    upstream: str
    breaker: Breaker
    faults: frozenset[Fault]
    isolates_callers: bool

    async def __call__(self, context: CallContext) -> Outcome:
        if (permit := self.breaker.acquire_permit(context)) is None:
            return self.breaker.build_rejection(self.upstream, context.call.principal)
        outcome = None
        try:
            return (outcome := await self.inner(context))
        finally:
            self._end_attempt(permit, context, outcome)

    def is_synchronous(self, call: Call) -> bool:
        return True

    def run_inline(self, context: CallContext) -> Outcome:
        if (permit := self.breaker.acquire_permit(context)) is None:
            return self.breaker.build_rejection(self.upstream, context.call.principal)
        outcome = None
        try:
            return (outcome := self.inner.run_inline(context))
        finally:
            self._end_attempt(permit, context, outcome)

    def _end_attempt(self, permit: Permit, context: CallContext, outcome: Outcome | None) -> None:
        """`outcome` is None for a cancelled attempt."""
        is_timeout = outcome is None and context.deadline.has_timed_out()
        if is_timeout and Fault.TOOL_FAILED in self.faults:
            self._record_failure(permit, context, None)
        elif has_response(outcome):
            self.breaker.record_success(permit)
        elif (
            isinstance(outcome, Failure)
            and outcome.fault in self.faults
            and not _is_explained(context, outcome)
        ):
            self._record_failure(permit, context, outcome)
        else:
            self.breaker.release_permit(permit)

    def _record_failure(self, permit: Permit, context: CallContext, error: Failure | None) -> None:
        """`error` is None for a timeout."""
        if not (is_retry := self.breaker in context.stats.counted_by):
            context.stats.counted_by += (self.breaker,)
        # A response body or a subprocess's stderr may quote this caller's data.
        is_private = error and error.fault is not Fault.UNREACHABLE
        caller = context.call.principal.id if is_private else None
        is_specific = self.isolates_callers and not (error and error.is_connect_error)
        source = get_call_source(context) if is_specific else None
        message = error.message if error else "The call timed out."
        self.breaker.record_failure(permit, message, caller, source, is_retry=is_retry)


def _is_explained(context: CallContext, failure: Failure) -> bool:
    """Whether excess concurrency, or an input request that was not relayed, caused `failure`."""
    is_refused_input = context.stats.requested_input and not context.continuation
    return context.stats.exceeded_capacity or (
        is_refused_input and failure.fault is Fault.TOOL_FAILED
    )
