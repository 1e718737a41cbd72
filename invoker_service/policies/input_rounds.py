"""Waits for the caller's responses to input requests, and then continues the call.

The wait is between attempts, so it holds no permit and is part of no latency sample.
"""

import asyncio
import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from invoker_service.context import CallContext, Clock
from invoker_service.stage import Wrapper
from invoker_service.suspension import InputRound, Suspended
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason

# Bounds a call to an upstream that never stops asking.
MAX_INPUT_ROUNDS = 100


@dataclass(slots=True)
class InputRounds(Wrapper):
    upstream: str
    # In seconds, for each round.
    timeout: float
    clock: Clock

    async def __call__(self, context: CallContext) -> Outcome:
        outcome = await self.inner(context)
        if isinstance(outcome, Suspended):
            return await self._run_rounds(context, outcome)
        return outcome

    async def _run_rounds(self, context: CallContext, outcome: Outcome) -> Outcome:
        # A rejection for a full queue or a rate limit would discard the caller's responses.
        call = dataclasses.replace(context.call, waits_until_deadline=True)
        continuation, round_count = None, 0
        try:
            while isinstance(outcome, Suspended):
                outcome.claim_timer.cancel()
                continuation = outcome.continuation
                if (round_count := round_count + 1) > MAX_INPUT_ROUNDS:
                    return self._build_round_limit_failure()
                if not await self._wait_for_responses(context, outcome):
                    return self._build_timeout_failure(context)
                outcome = await self.inner(replace(context, call=call, continuation=continuation))
        finally:
            if continuation:
                continuation.abandon()
        if isinstance(outcome, Failure) and outcome.never_ran and not context.repeatable:
            return _mark_interrupted(outcome)
        return outcome

    async def _wait_for_responses(self, context: CallContext, suspended: Suspended) -> bool:
        """Returns False if `timeout` expired."""
        continuation, started_at = suspended.continuation, self.clock()
        input_round = InputRound(suspended.requests, self.timeout)
        context.publish_input_round(input_round)
        if continuation.withdrawal:
            continuation.withdrawal.add_done_callback(lambda _: input_round.close())
        try:
            done, _ = await asyncio.wait([input_round.completion], timeout=self.timeout)
        finally:
            input_round.close()
            context.stats.input_seconds += self.clock() - started_at
        continuation.responses = input_round.responses
        return bool(done)

    def _build_timeout_failure(self, context: CallContext) -> Failure:
        return Failure(
            Reason.DEADLINE_EXCEEDED,
            f"Upstream {self.upstream!r} requested input, and the caller did not respond within "
            f"`input_timeout` ({self.timeout:g} s). The tool ran up to its request.",
            next_steps=("Call it again, and respond to the request.",),
            retriable=context.repeatable,
            details={"input_timeout": self.timeout},
        )

    def _build_round_limit_failure(self) -> Failure:
        message = f"Upstream {self.upstream!r} requested input more than {MAX_INPUT_ROUNDS} times."
        return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, ("Read the upstream's log.",))


def _mark_interrupted(failure: Failure) -> Failure:
    """`failure` concerns the last attempt only, and an earlier one has run the tool."""
    message = f"The tool ran up to its input request, but could not continue. {failure.message}"
    next_steps = ("Check its effect before calling it again.",)
    return Failure(Reason.OUTCOME_UNKNOWN, message, Fault.ENDPOINT_FAILED, next_steps)
