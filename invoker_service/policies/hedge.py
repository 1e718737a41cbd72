"""Races a second attempt against a slow one, to reduce tail latency."""

import asyncio
from dataclasses import dataclass, field

from invoker_service.context import CallContext, Clock
from invoker_service.policies.latency import Quantiles
from invoker_service.policies.retry_budget import RetryBudget
from invoker_service.stage import Wrapper
from mesh_core.model.outcome import Outcome, Success, has_response

_MIN_SAMPLES = 20


@dataclass(slots=True)
class Hedge(Wrapper):
    # None uses the observed 95th percentile of latency.
    delay: float | None
    budget: RetryBudget
    clock: Clock
    _latency: Quantiles = field(default_factory=Quantiles)

    async def __call__(self, context: CallContext) -> Outcome:
        if context.continuation:
            return await self.inner(context)
        started_at, delay = self.clock(), self.delay
        if delay is None and len(self._latency) >= _MIN_SAMPLES:
            delay = self._latency.get_quantile(0.95)
        outcome = await (self.inner(context) if delay is None else self._race(context, delay))
        if isinstance(outcome, Success):
            self._latency.add(self.clock() - started_at)
        return outcome

    async def _race(self, context: CallContext, delay: float) -> Outcome:
        attempt_count = context.stats.attempts
        tasks = [asyncio.ensure_future(self.inner(context))]
        try:
            done, _ = await asyncio.wait(tasks, timeout=delay)
            # Hedging does not help an attempt that is still queued for lack of capacity.
            if not done and context.stats.attempts > attempt_count and self.budget.try_withdraw():
                tasks.append(asyncio.ensure_future(self.inner(context)))
            for completed_task in asyncio.as_completed(tasks):
                outcome = await completed_task
                if has_response(outcome):
                    break
            return outcome
        finally:
            for task in tasks:
                task.cancel()
