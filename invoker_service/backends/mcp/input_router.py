"""Attributes a handshake-based upstream's input request to the call that raised it, or refuses it.

A request identifies its call only by the HTTP response stream that carries it, or by a task id. Any
other is relayed only if a single call can have raised it.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import capabilities, messages
from invoker_service.backends.mcp.call_isolation import CallIsolation
from invoker_service.backends.mcp.input_channel import (
    InputChannel,
    PendingRequest,
    RequestId,
    is_one_caller,
)
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.input_refusals import build_ambiguity_failure, check_capabilities
from invoker_service.backends.mcp.messages import Message
from invoker_service.backends.mcp.session_startup import ROOTS_METHOD, SessionStartup
from invoker_service.context import CallContext
from mesh_core.model.input_requests import CAPABILITY_BY_METHOD
from mesh_core.model.outcome import Failure

# A server need not respond to a cancelled call, or stop it. Without a response, it counts as
# running for this long: for a call of the same principal, and for a call of another one.
_OWN_CANCELLATION_SECONDS = 30.0
_OTHER_CANCELLATION_SECONDS = 600.0
_CRASH_WINDOW_SECONDS = 0.5
_MAX_CANCELLATIONS = 4096
_MAX_REQUESTS_PER_CALL = 64
# How long an ambiguous request waits for all but one of its caller's calls to end.
_MAX_DEFERRAL_SECONDS = 5.0
_ABANDONED_MESSAGE = "The call that raised this request has ended."
_UNSOLICITED_MESSAGE = "This client is a gateway, and relays only a request that a call has raised."


class _Deferral(NamedTuple):
    request: PendingRequest
    call_ids: set[int]
    timer: asyncio.TimerHandle


class _Cancellation(NamedTuple):
    caller: str
    tool: str
    time: float


class InputRouter:
    """One per session. `calls` is `Transport.calls`, and `send` must not block."""

    def __init__(
        self,
        backend_context: BackendContext,
        history: InputHistory,
        calls: Mapping[int, CallContext],
        send: Callable[[bytes], None],
    ) -> None:
        self._upstream, self._history = backend_context.upstream, history
        self._calls, self._send = calls, send
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        selected = capabilities.select_session_capabilities(backend_context).items()
        self.capabilities = {k: v for k, v in selected if k not in history.fatal_capabilities}
        # The capability and time of the latest refused request that no call had raised.
        self._unsolicited_request = "", -math.inf
        self.has_caused_exit = False
        self.startup = SessionStartup(history)
        # Both are keyed by the `id` of a value of `calls`.
        self._channels: dict[int, InputChannel] = {}
        self.refusals: dict[int, Failure] = {}
        # By request id, oldest first.
        self._cancellations: dict[object, _Cancellation] = {}
        # By the id of the upstream's request.
        self._deferrals: dict[object, _Deferral] = {}
        self.isolation = CallIsolation(history.requesting_tools, self._channels.values())

    def add_channel(self, channel: InputChannel) -> None:
        self._channels[id(channel.context)] = channel

    def has_channel(self, channel: InputChannel) -> bool:
        return id(channel.context) in self._channels

    def remove_channel(self, channel: InputChannel) -> None:
        del self._channels[id(channel.context)]
        self.reject_requests(channel)
        self.isolation.wake_waiters()

    def reject_requests(self, channel: InputChannel) -> None:
        while channel.requests:
            self._send_error(channel.requests.popitem()[1].id, _ABANDONED_MESSAGE)

    def withdraw_request(self, request_id: object) -> None:
        if not isinstance(request_id, int | str):
            return
        if deferral := self._deferrals.pop(request_id, None):
            deferral.timer.cancel()
        for channel in self._channels.values():
            channel.withdraw_request(request_id)

    def record_cancellation(self, request_id: int, context: CallContext) -> None:
        """Records a call that has ended here, but may still be running on the upstream."""
        if len(self._cancellations) >= _MAX_CANCELLATIONS:
            del self._cancellations[next(iter(self._cancellations))]
        call = context.call
        self._cancellations[request_id] = _Cancellation(call.principal.id, call.tool, self._now())

    def record_call_end(self) -> None:
        """Must be called after a call is removed from `calls`."""
        if self._deferrals:
            for request_id, deferral in list(self._deferrals.items()):
                if len(deferral.call_ids & self._calls.keys()) <= 1:
                    self._end_deferral(request_id)

    def record_late_response(self, request_id: object) -> None:
        self._cancellations.pop(request_id, None)

    def record_crash(self) -> None:
        """A Node.js server exits if it does not handle the refusal of its start-up request."""
        name, refused_at = self._unsolicited_request
        if self._now() - refused_at < _CRASH_WINDOW_SECONDS:
            self.has_caused_exit = True
            self._history.fatal_capabilities.add(name)

    def route_request(self, message: Message, context: CallContext | None) -> None:
        """`context` is the call whose response stream carried `message`."""
        assert message.id is not None
        params = dict(message.params or {})
        meta = params.pop("_meta", None)
        meta = dict(meta) if isinstance(meta, dict) else {}
        # These identifiers are valid only in this session.
        meta.pop("progressToken", None)
        related_task = meta.pop(messages.RELATED_TASK_KEY, None)
        body = {"method": message.method, "params": params | ({"_meta": meta} if meta else {})}
        if isinstance(related_task, dict) and (task_id := related_task.get("taskId")):
            owners = (each.context for each in self._channels.values() if each.task_id == task_id)
            if (context := next(owners, context)) is None:
                return self._send_error(message.id, _ABANDONED_MESSAGE)
        request = PendingRequest(message.id, body)
        if context:
            return self._relay_request(request, context)
        return self._route_unidentified_request(request)

    def _route_unidentified_request(self, request: PendingRequest) -> None:
        calls, method = self._calls, request.body["method"]
        is_startup = method == ROOTS_METHOD and self.startup.record_roots_request(bool(calls))
        if is_startup or not calls:
            # One of them may have raised it after all.
            for context in calls.values():
                context.stats.requested_input = True
            self._unsolicited_request = CAPABILITY_BY_METHOD[method], self._now()
            return self._send_error(request.id, _UNSOLICITED_MESSAGE)
        call_ids = set(calls)
        has_one_caller = is_one_caller(calls.values())
        has_one_caller &= not self._get_cancellation_seconds([*calls.values()])
        if has_one_caller:
            # A call that waits for input rarely sends more, and a mistake stays with its caller.
            waiting_ids = {key for key, channel in self._channels.items() if channel.is_waiting}
            call_ids = {key for key in calls if id(calls[key]) not in waiting_ids} or call_ids
        if has_one_caller and len(self._deferrals) + 1 < len(call_ids):
            timer = self._loop.call_later(_MAX_DEFERRAL_SECONDS, self._end_deferral, request.id)
            self._deferrals[request.id] = _Deferral(request, call_ids, timer)
            return None
        self._resolve_request(request, call_ids)
        if len(call_ids) > 1:
            # As many requests as calls: probably every call is blocked, so none will end.
            for request_id in list(self._deferrals):
                self._end_deferral(request_id)
        return None

    def _end_deferral(self, request_id: object) -> None:
        if deferral := self._deferrals.pop(request_id, None):
            deferral.timer.cancel()
            self._resolve_request(deferral.request, deferral.call_ids)

    def _resolve_request(self, request: PendingRequest, call_ids: set[int]) -> None:
        """`call_ids` are the request ids of the calls that may have raised `request`."""
        if not (candidates := [self._calls[key] for key in call_ids if key in self._calls]):
            return self._send_error(request.id, _ABANDONED_MESSAGE)
        cancellation_seconds = self._get_cancellation_seconds(candidates)
        if not cancellation_seconds and len(tools := {each.call.tool for each in candidates}) == 1:
            self._history.requesting_tools |= tools
        if len(candidates) == 1 and not cancellation_seconds:
            return self._relay_request(request, candidates[0])
        failure = build_ambiguity_failure(
            self._upstream, request.body["method"], cancellation_seconds
        )
        return self._refuse_request(request, candidates, failure)

    def _get_cancellation_seconds(self, candidates: list[CallContext]) -> float:
        """Returns how much longer a cancelled call counts as a candidate, or 0 if none does."""
        caller, tools = candidates[0].call.principal.id, self._history.requesting_tools
        is_expected = is_one_caller(candidates) and any(c.call.tool in tools for c in candidates)
        now, seconds = self._now(), 0.0
        for each in self._cancellations.values():
            if each.caller != caller:
                seconds = max(seconds, each.time + _OTHER_CANCELLATION_SECONDS - now)
            # If only a running tool has ever requested input, a mistake is unlikely, and it stays
            # with its caller.
            elif each.tool in tools or not is_expected:
                seconds = max(seconds, each.time + _OWN_CANCELLATION_SECONDS - now)
        return seconds

    def _relay_request(self, request: PendingRequest, context: CallContext) -> None:
        channel = self._channels.get(id(context))
        if failure := check_capabilities(self._upstream, self.capabilities, request.body, context):
            self._refuse_request(request, [context], failure)
        elif channel is None or channel.is_abandoned:
            self._send_error(request.id, _ABANDONED_MESSAGE)
        elif len(channel.requests) >= _MAX_REQUESTS_PER_CALL:
            self._send_error(request.id, f"{_MAX_REQUESTS_PER_CALL} requests are unanswered.")
        else:
            context.stats.requested_input = True
            channel.add_request(request)
            self.isolation.wake_waiters()

    def _refuse_request(
        self, request: PendingRequest, calls: list[CallContext], failure: Failure
    ) -> None:
        for context in calls:
            context.stats.requested_input = True
            self.refusals[id(context)] = failure
        self._send_error(request.id, failure.message)

    def _send_error(self, request_id: RequestId, message: str) -> None:
        error = {"code": messages.METHOD_NOT_FOUND, "message": message}
        self._send(messages.encode_response(request_id, {"error": error}))
