"""Lets an invoker detect that a caller had upstream state on another invoker, for any client.

The state id is stored in the cache store, which invokers share through Redis.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from invoker_service.context import CallContext
from invoker_service.policies.state_tracker import StateTracker
from invoker_service.stage import Wrapper
from invoker_service.state import CacheStore
from mesh_core.model.outcome import Outcome

_RETENTION_SECONDS = 24 * 3600
# The `stream_id` passed to `StateTracker.record_move` for an id read from the store.
_STORE_STREAM_ID = -1


@dataclass(slots=True)
class SharedStateId(Wrapper):
    """Reads the store on a caller's first call, and writes it when the caller's id changes."""

    upstream: str
    tracker: StateTracker
    requires_affinity: Callable[[str], bool]
    store: CacheStore

    def __call__(self, context: CallContext) -> Awaitable[Outcome]:
        # An in-process caller has no id, and its state ends with the process.
        caller = context.call.principal.id
        if not caller or self.tracker.is_published(caller) or not self.requires_affinity(caller):
            return self.inner(context)
        return self._run_and_sync_state_id(context, caller)

    async def _run_and_sync_state_id(self, context: CallContext, caller: str) -> Outcome:
        tracker = self.tracker
        key = f"::state:{hashlib.sha256(f'{caller} {self.upstream}'.encode()).hexdigest()}"
        if caller not in tracker.published_ids:
            stored_id = await self.store.get(key)
            if stored_id and not tracker.is_tracked(caller):
                tracker.record_move(caller, stored_id.decode(), _STORE_STREAM_ID)
            tracker.published_ids.setdefault(caller, "")
        outcome = await self.inner(context)
        if tracker.is_tracked(caller):
            state_id = tracker.published_ids[caller] = tracker.get_state_id(caller)
            await self.store.put(key, state_id.encode(), _RETENTION_SECONDS)
        return outcome
