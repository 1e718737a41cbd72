"""The types with which a call waits for its caller's input, outside the policies that hold permits.

A backend ends its attempt with `Suspended`. `policies.input_rounds` publishes an `InputRound`, and
starts another attempt with the `Continuation` once the round is answered.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from mesh_core.model.input_requests import InputRequests, InputResponses
from mesh_core.model.outcome import Pending

# An attempt's outcome reaches `InputRounds` at once, unless a race has discarded it.
_CLAIM_TIMEOUT_SECONDS = 5.0


@dataclass(slots=True)
class Continuation:
    """What a backend needs to continue a request that an earlier attempt sent."""

    # `BackendContext.address`. The next attempt uses the same endpoint.
    address: str
    # Set if the upstream runs the request as a task. With `address`, it is enough to poll it.
    task_id: str = ""
    # Private to the backend.
    state: object = None
    responses: InputResponses = field(default_factory=dict)
    # Done if the upstream no longer waits for the responses. The call then continues without them.
    withdrawal: asyncio.Future[None] | None = None
    # Frees what the request holds. Called for a call's last continuation, so it must be idempotent.
    abandon: Callable[[], None] = lambda: None
    # The kind of session that the request was sent in, if the backend has several.
    session_variant: str = ""


class Suspended(Pending, frozen=True, kw_only=True):
    """Create it with `suspend_request`."""

    requests: InputRequests
    continuation: Continuation
    # Abandons `continuation` unless it is cancelled.
    claim_timer: asyncio.TimerHandle


def suspend_request(requests: InputRequests, continuation: Continuation) -> Suspended:
    """The backend must also set `CallStats.requested_input`."""
    timer = asyncio.get_running_loop().call_later(_CLAIM_TIMEOUT_SECONDS, continuation.abandon)
    return Suspended(requests=requests, continuation=continuation, claim_timer=timer)


class InputRound:
    """Input requests that are answered together."""

    def __init__(self, requests: InputRequests, timeout: float) -> None:
        self.unanswered = dict(requests)
        self.responses: InputResponses = {}
        self.timeout = timeout
        # Done once all requests are answered, or the round has ended without the responses.
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add_responses(self, responses: InputResponses) -> None:
        """Ignores a response whose key is unknown or already answered."""
        if self.completion.done():
            return
        for key in responses.keys() & self.unanswered.keys():
            self.responses[key] = responses[key]
            del self.unanswered[key]
        if not self.unanswered:
            self.close()

    def close(self) -> None:
        if not self.completion.done():
            self.completion.set_result(None)


class CallHooks:
    """Observes a call that can outlive its request. This base class does nothing."""

    # A task has no default timeout.
    is_task = False
    # Another invoker will poll the upstream's task, so cancelling the call must not cancel it.
    is_handed_over = False
    # An earlier run of this task claimed its idempotency key, so this run may take the claim over.
    owns_idempotency_key = False

    def on_input_round(self, input_round: InputRound) -> None: ...

    async def before_send(self) -> None:
        """Awaited before each attempt. Raising `MeshError` fails the attempt without sending it."""

    async def wait_unsent[T](self, condition: Awaitable[T]) -> T:
        """Counts an attempt as unsent while it awaits `condition`. May raise like `before_send`."""
        self.on_attempt_not_run()
        try:
            result = await condition
            await self.before_send()
        except Exception:
            # The attempt now fails, which is reported with `on_attempt_not_run` again.
            self.on_attempt_resumed()
            raise
        return result

    def on_attempt_not_run(self) -> None:
        """Called after an attempt that passed `before_send` and did not run the tool."""

    def on_attempt_resumed(self) -> None:
        """Reverts `on_attempt_not_run`."""

    async def on_key_claimed(self) -> None:
        """Awaited once the call has claimed its idempotency key. Never raises `MeshError`."""

    async def on_upstream_task(self, address: str, task_id: str) -> None:
        """Awaited once the upstream has made the call a task. See `Continuation.task_id`."""
