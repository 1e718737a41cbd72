"""A request to a handshake-based upstream that stays open while its caller is asked for input."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.input_channel import InputChannel
from invoker_service.backends.mcp.input_refusals import allow_retry, apply_refusal
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.results import mark_as_started, reject_interim_result
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.supervisor import wait_before_send
from invoker_service.context import CallContext
from invoker_service.suspension import Continuation, suspend_request
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.outcome import Failure, Fault, Outcome
from mesh_core.runtime.backoff import compute_backoff
from mesh_core.secrets.redaction import redact_failure

# After its input request is rejected, a tool has this long to end before it is cancelled. Only its
# response shows that it has ended, and a server sends none for a cancelled call.
_GRACE_PERIOD_SECONDS = 1.0
# Each restart asks the caller again.
_MAX_RESTARTS = 2
_MAX_SEND_ATTEMPTS = 5
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 1.0

# Must send its requests with the channel's `context`.
type SendRequest = Callable[[InputChannel], Awaitable[Outcome]]


class HeldRequest:
    def __init__(self, session: Session, context: CallContext) -> None:
        self._session, self._router = session, session.transport.input_router
        # A copy, since the router identifies a call by its context, which hedged attempts share.
        self._channel = InputChannel(replace(context, continuation=None))
        previous = context.continuation and context.continuation.state
        self._restart_count: int = (
            previous._restart_count + 1 if isinstance(previous, HeldRequest) else 0
        )
        # True once an attempt has returned its outcome or was cancelled, so none can continue it.
        self.has_ended = False
        self._was_ambiguous = False

    async def start(self, send_request: SendRequest, *, is_new_call: bool = True) -> Outcome:
        session, channel = self._session, self._channel
        with session.mark_busy():
            if is_new_call and channel.context.call.input:
                await self._wait_until_attributable()
            was_isolated = self._router.isolation.applies_to(channel)
            self._router.add_channel(channel)
            self._task = asyncio.create_task(self._run_request(send_request), eager_start=True)
        outcome = await self._wait_for_outcome({})
        # The refusal has shown that the tool requests input, so its next attempt runs alone.
        can_retry = self._was_ambiguous and is_new_call and not (was_isolated or channel.task_id)
        if can_retry and isinstance(outcome, Failure) and outcome.fault is Fault.ANSWERED:
            return allow_retry(outcome, channel.context)
        return outcome

    async def resume(self, responses: InputResponses) -> Outcome:
        outcome = await self._wait_for_outcome(responses)
        if not isinstance(outcome, Failure):
            return outcome
        if self._restart_count >= _MAX_RESTARTS and outcome.fault is not Fault.ANSWERED:
            return replace(outcome, fault=Fault.STILL_RUNNING)
        return mark_as_started(outcome)

    def abandon(self) -> None:
        channel, self.has_ended = self._channel, True
        if self._task.done() or channel.is_abandoned:
            return
        channel.is_abandoned = True
        self._task.add_done_callback(_release_traceback)
        if channel.is_waiting and self._router.isolation.applies_to(channel):
            self._task.get_loop().call_later(_GRACE_PERIOD_SECONDS, self._task.cancel)
            self._router.reject_requests(channel)
        else:
            self._task.cancel()

    async def _wait_until_attributable(self) -> None:
        router, channel, context = self._router, self._channel, self._channel.context
        caller_capabilities = context.call.input.capabilities if context.call.input else {}
        has_roots = "roots" in caller_capabilities and "roots" in router.capabilities
        if not router.startup.has_ended(has_roots=has_roots):
            ping = partial(self._session.ping, is_counted=False)
            await wait_before_send(context, router.startup.wait_for_end(ping, has_roots=has_roots))
        if router.isolation.has_conflict(channel):
            await wait_before_send(context, router.isolation.wait_until_isolated(channel))

    async def _run_request(self, send_request: SendRequest) -> Outcome:
        channel = self._channel
        try:
            with self._session.mark_busy():
                outcome = await send_request(channel)
        finally:
            refusal = self._router.refusals.pop(id(channel.context), None)
            self._router.remove_channel(channel)
            channel.end_round()
            channel.change_event.set()
        if refusal and not refusal.details:
            self._was_ambiguous = self._router.isolation.applies_to(channel)
        upstream = self._session.transport.upstream
        return apply_refusal(reject_interim_result(upstream, outcome), refusal)

    async def _wait_for_outcome(self, responses: InputResponses) -> Outcome:
        """Sends `responses`, and waits for the result or for more input requests."""
        channel = self._channel
        try:
            if responses and (failure := await self._send_responses(responses)):
                self.abandon()
                # A retry would send the call again, although its task may still be running.
                failure = (
                    replace(failure, fault=Fault.STILL_RUNNING) if channel.task_id else failure
                )
                return redact_failure(failure, self._session.transport.secrets)
            while not (self._task.done() or channel.is_waiting):
                channel.change_event.clear()
                await channel.change_event.wait()
        except asyncio.CancelledError:
            self.abandon()
            raise
        if self._task.done():
            self.has_ended = True
            return self._task.result()
        address = self._session.transport.backend_context.address
        continuation = Continuation(
            address, channel.task_id, self, withdrawal=channel.start_round(), abandon=self.abandon
        )
        return suspend_request({k: each.body for k, each in channel.requests.items()}, continuation)

    async def _send_responses(self, responses: InputResponses) -> Failure | None:
        channel, bodies = self._channel, []
        if self._router.isolation.has_conflict(channel):
            await self._router.isolation.wait_until_isolated(channel)
        for key, response in responses.items():
            # The upstream may have withdrawn the request.
            if request := channel.requests.pop(key, None):
                error = messages.find_input_error(response)
                payload = {"error": error} if error else {"result": response}
                bodies.append(messages.encode_response(request.id, payload))
        for body in bodies:
            if failure := await self._send_response(body):
                return failure
        return None

    async def _send_response(self, body: bytes) -> Failure | None:
        """A resend is safe: a server ignores a second response to one request."""
        retry_index = 0
        while not self._task.done():
            try:
                await self._session.transport.send(body)
                break
            except McpRequestError as error:
                if retry_index + 1 >= _MAX_SEND_ATTEMPTS:
                    return replace(error.failure, fault=Fault.ENDPOINT_FAILED)
            delay = compute_backoff(retry_index, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            await asyncio.wait([self._task], timeout=delay)
            retry_index += 1
        return None


def _release_traceback(task: asyncio.Task[Outcome]) -> None:
    """A cancelled task keeps its exception until it is read, which forms a cycle with its frames.

    The cycle would keep the call's arguments and requests until a full garbage collection.
    """
    with contextlib.suppress(asyncio.CancelledError):
        task.result()
