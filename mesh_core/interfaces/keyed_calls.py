"""Keeps a call with an idempotency key running after its caller has disconnected.

The idempotency policy records the outcome, and gives it to a repeat of the call. This module only
prevents the cancellation, in whichever server process saw the disconnect.
"""

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from mesh_core.limits import MAX_QUEUED_CALLS
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Outcome
from mesh_core.runtime.asyncio_tasks import cancel_tasks

type _Invoke = Callable[[Call], Coroutine[Any, Any, Outcome]]

# Beyond these, a disconnect cancels the call.
MAX_ORPHANS_PER_CALLER = MAX_QUEUED_CALLS
MAX_ORPHANS = 16 * MAX_QUEUED_CALLS


class KeyedCalls:
    """An orphan is a call that is still running although its caller has disconnected."""

    def __init__(self) -> None:
        # By caller, and then by tool and idempotency key.
        self._orphans: dict[str, dict[tuple[str, str], asyncio.Task[Outcome]]] = {}
        # Includes the calls whose caller is still connected.
        self._tasks: set[asyncio.Task[Outcome]] = set()
        self.orphan_count = 0

    async def run(self, invoke: _Invoke, call: Call) -> Outcome:
        """Cancelling this coroutine cancels the call, unless `call.is_disconnected` is true."""
        listener = call.listener

        def forward_notice(notice: Notice) -> None:
            if listener:
                listener(notice)

        own_call = dataclasses.replace(call, listener=listener and forward_notice)
        task = asyncio.create_task(invoke(own_call), eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            listener = None
            if not (call.is_disconnected and call.is_disconnected()):
                # An orphan that this call repeats would keep their shared execution running.
                await cancel_tasks(filter(None, (task, self._find_orphan(call))))
            elif not self._try_add_orphan(call, task):
                task.cancel()
            raise

    async def wait_for_calls(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def cancel_calls(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _find_orphan(self, call: Call) -> asyncio.Task[Outcome] | None:
        return self._orphans.get(call.principal.id, {}).get((call.tool, call.idempotency_key))

    def _try_add_orphan(self, call: Call, task: asyncio.Task[Outcome]) -> bool:
        """One orphan per idempotency key is enough to keep the execution running."""
        caller, key = call.principal.id, (call.tool, call.idempotency_key)
        orphans = self._orphans.get(caller, {})
        is_full = len(orphans) >= MAX_ORPHANS_PER_CALLER or self.orphan_count >= MAX_ORPHANS
        if is_full or key in orphans:
            return False
        orphans[key], self._orphans[caller] = task, orphans
        self.orphan_count += 1
        task.add_done_callback(partial(self._remove_orphan, caller, key))
        return True

    def _remove_orphan(self, caller: str, key: tuple[str, str], _: object) -> None:
        del self._orphans[caller][key]
        self.orphan_count -= 1
        if not self._orphans[caller]:
            del self._orphans[caller]
