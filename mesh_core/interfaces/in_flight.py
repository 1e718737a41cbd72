"""Tracks a server's in-flight calls, so that it can wait for them or abort them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.keyed_calls import KeyedCalls
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report
from mesh_core.runtime.cancel_scope import CancelScope

ABORT_CAUSE = "a signal or its drain timeout aborted the running calls"

_POLL_INTERVAL_SECONDS = 0.02
# The time allowed for a finished call's task to write its response.
_RESPONSE_TIMEOUT_SECONDS = 5.0
_NOT_SENT_FAILURE = Failure(
    Reason.UNAVAILABLE,
    "The server is stopping, so this call was not sent.",
    next_steps=("Try again once it has restarted.",),
    report=Report(),
)


class InFlightCalls:
    def __init__(self) -> None:
        self._scopes: set[CancelScope] = set()
        self.is_accepting = True
        self.keyed_calls = KeyedCalls()

    def __len__(self) -> int:
        return len(self._scopes)

    def track(self, invoker: Invoker) -> Invoker:
        """Returns a proxy for `invoker` whose calls and forwarded requests are tracked."""
        return cast(Invoker, _TrackedInvoker(invoker, self))

    async def run(self, name: str, start: Callable[..., Awaitable[Outcome]], *args: Any) -> Outcome:
        if not self.is_accepting:
            return _NOT_SENT_FAILURE
        with CancelScope() as scope:
            self._scopes.add(scope)
            try:
                return await start(*args)
            finally:
                self._scopes.remove(scope)
        return Failure(
            Reason.OUTCOME_UNKNOWN,
            f"The server stopped during the call to {name[:200]!r}: {ABORT_CAUSE}.",
            Fault.ENDPOINT_FAILED,
            ("The tool may have run: check its effect before calling it again.",),
            report=Report(1),
        )

    async def wait_for_calls(self) -> None:
        """Waits until the current in-flight calls have responded, and keyed calls have ended."""
        tasks = {scope: scope.task for scope in self._scopes if scope.task}
        while not self._scopes.isdisjoint(tasks):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if tasks:
            await asyncio.wait(tasks.values(), timeout=_RESPONSE_TIMEOUT_SECONDS)
        await self.keyed_calls.wait_for_calls()

    def abort(self) -> None:
        """Cancels each running call, which then returns `outcome_unknown`, and rejects new ones."""
        self.is_accepting = False
        for cancel in self._scopes:
            # Deferred, so that a call whose result has already arrived returns it.
            asyncio.get_running_loop().call_soon(cancel)
        asyncio.get_running_loop().call_soon(self.keyed_calls.cancel_calls)


class _TrackedInvoker:
    def __init__(self, invoker: Invoker, calls: InFlightCalls) -> None:
        self._invoker = invoker
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._invoker, name)

    def invoke(self, call: Call) -> Awaitable[Outcome]:
        calls = self._calls
        if call.idempotency_key:
            return calls.run(call.tool, calls.keyed_calls.run, self._invoker.invoke, call)
        return calls.run(call.tool, self._invoker.invoke, call)

    def forward(self, method: str, *args: Any) -> Awaitable[Outcome]:
        return self._calls.run(method, self._invoker.forward, method, *args)
