"""The server side of `Invoker.Exchange`: one client's stream, which multiplexes many calls."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_suggestions import find_undiscovered_upstreams
from invoker_service.service import InvokerService
from mesh_core.errors import ConfigError, MeshError
from mesh_core.interfaces.keyed_calls import KeyedCalls
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report
from mesh_core.model.principal import Principal
from mesh_core.rpc import invoker_messages as messages
from mesh_core.rpc.chunking import CHUNK_BYTES
from mesh_core.rpc.server import Context, begin_stream
from mesh_core.runtime.asyncio_tasks import run_until_first_completes
from mesh_core.runtime.batch_writer import FRAME_BYTES, BatchWriter
from toolmesh.v1 import invoker_pb2 as pb

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
# How long a drained stream waits for its client to close it. Closing first could reset the
# connection before the client has read all responses.
_LINGER_SECONDS = 2.0
_stream_ids = itertools.count()

_INTERNAL_FAILURE = Failure(
    Reason.OUTCOME_UNKNOWN,
    "The invoker failed during this call, and the tool may have run.",
    Fault.ENDPOINT_FAILED,
    ("See the invoker's log.",),
    report=Report(),
)


def is_authorized(recheck: Callable[[], object]) -> bool:
    try:
        recheck()
    except MeshError:
        return False
    return True


@dataclass
class CallStreamHandler:
    invoker: InvokerService
    keyed_calls: KeyedCalls
    # Raises once the stream is no longer authorized.
    recheck: Callable[[], object]
    # Returns the `Principal` for an API key's name.
    resolve_caller: Callable[[str], Principal]

    def __post_init__(self) -> None:
        self._writer = BatchWriter(pb.InvokerFrame)
        self._call_tasks: dict[int, asyncio.Task[None]] = {}
        self._stream_id = next(_stream_ids)
        self._last_number = 0
        self._is_draining = False
        self._chunk_lock = asyncio.Lock()

    async def serve(self, context: Context, drain_event: asyncio.Event) -> None:
        """Serves the stream, and cancels its calls when it ends. Keyed calls survive that."""
        await begin_stream(context)
        self._writer.reserve_frame().invoker_id = self.invoker.snapshot.instance_id
        try:
            await run_until_first_completes(
                self._send_heartbeats(),
                self._read_frames(context),
                self._writer.send(context.write),
                self._drain(drain_event),
            )
        finally:
            for task in self._call_tasks.values():
                task.cancel()

    async def _send_heartbeats(self) -> None:
        """Empty frames show that the event loop is responsive, which gRPC's pings do not."""
        while True:
            self._writer.reserve_frame()
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            self.recheck()

    async def _read_frames(self, context: Context) -> None:
        while isinstance(frame := await context.read(), pb.CallerFrame):
            if not self._is_draining:
                for numbered_call in frame.calls:
                    self._start_call(numbered_call)
            for number in frame.cancels:
                if task := self._call_tasks.pop(number, None):
                    task.cancel()
            if self._writer.is_full:
                await self._writer.wait_flushed()
        await self._wait_for_calls()

    async def _drain(self, drain_event: asyncio.Event) -> None:
        await drain_event.wait()
        self._is_draining = True
        self._writer.reserve_frame().draining_after = self._last_number
        await self._wait_for_calls()
        await asyncio.sleep(_LINGER_SECONDS)

    async def _wait_for_calls(self) -> None:
        if self._call_tasks:
            await asyncio.wait(self._call_tasks.values())
        await self._writer.wait_flushed()

    def _start_call(self, numbered_call: pb.NumberedCall) -> None:
        number, request = numbered_call.number, numbered_call.request
        if number <= self._last_number:
            raise ConfigError(f"`number` must exceed {self._last_number}, but is {number}.")
        self._last_number = number
        listener = partial(self._send_notification, number) if numbered_call.notices else None
        try:
            call = messages.read_call(request, self.resolve_caller(request.principal), listener)
        except MeshError as error:
            self._send_outcome(number, messages.build_rejection_failure(error))
            return
        tool = self.invoker.snapshot.find_tool(call.tool)
        # Do not reveal whether a tool that the caller may not use is repeatable or stateful.
        if tool and not call.principal.can_use(tool.spec):
            tool = None
        repeatable, caller_id = bool(tool and tool.repeatable), call.principal.id
        call.may_have_run |= numbered_call.resent
        # A batch's call may wait for a restarted invoker's discovery, after which this is decided.
        is_undecided = tool is None and call.waits_until_deadline
        if numbered_call.resent and not (repeatable or call.idempotency_key or is_undecided):
            self._add_event(number).refusal = pb.REFUSAL_NOT_REPEATABLE
        elif numbered_call.unpinned and self._requires_affinity(call, tool):
            self._add_event(number).refusal = pb.REFUSAL_STATEFUL
        else:
            if tool and tool.spec.upstream in numbered_call.moved_upstreams:
                state_id = numbered_call.moved_upstreams[tool.spec.upstream]
                tool.upstream.caller_state.record_move(caller_id, state_id, self._stream_id)
            # Start eagerly, so that the upstream request is sent before the next read is set up.
            asyncio.create_task(self._run_call(number, call, tool), eager_start=True)  # noqa: RUF006

    def _requires_affinity(self, call: Call, tool: Tool | None) -> bool:
        caller_id = call.principal.id
        if tool:
            return tool.upstream.requires_affinity(caller_id)
        # The call will wait for the discovery of these upstreams, and may then run here.
        upstreams = find_undiscovered_upstreams(self.invoker.snapshot, call.tool, call.principal)
        return any(u.discovery_error is None and u.requires_affinity(caller_id) for u in upstreams)

    async def _run_call(self, number: int, call: Call, tool: Tool | None) -> None:
        repeatable = bool(tool and tool.repeatable)
        self._call_tasks[number] = cast(asyncio.Task[None], asyncio.current_task())
        try:
            invoke = partial(self._invoke_keyed, number) if call.idempotency_key else None
            outcome = messages.enforce_size_limit(await (invoke or self.invoker.invoke)(call))
            result = messages.get_result_json(outcome)
            if len(result) > FRAME_BYTES:
                result = await self._send_chunks(number, result)
            event = self._send_outcome(number, outcome, result, repeatable=repeatable)
            # `tool` is None for the first call after startup, which precedes discovery.
            tool = tool or self.invoker.snapshot.find_tool(call.tool)
            if tool and tool.upstream.caller_state.is_tracked(call.principal.id):
                event.state_upstream = tool.spec.upstream
                event.state_id = tool.upstream.caller_state.get_state_id(call.principal.id)
        except asyncio.CancelledError:
            if call.idempotency_key:
                self._add_event(number).cancelled = True
            raise
        except Exception:  # error boundary: the caller would otherwise wait indefinitely
            log.exception("The call to %r failed unexpectedly.", call.tool)
            self._send_outcome(number, _INTERNAL_FAILURE, repeatable=repeatable)
        finally:
            self._call_tasks.pop(number, None)

    def _invoke_keyed(self, number: int, call: Call) -> Awaitable[Outcome]:
        # A `cancels` entry removes the number before it cancels the task.
        call.is_disconnected = lambda: number in self._call_tasks and is_authorized(self.recheck)
        return self.keyed_calls.run(self.invoker.invoke, call)

    async def _send_chunks(self, number: int, result: bytes) -> bytes:
        """Returns the last chunk. `_chunk_lock` limits the stream to one queued chunk."""
        # Larger chunks are faster, but the client and server each buffer several copies.
        start, size = 0, min(max(FRAME_BYTES, len(result) // 10), CHUNK_BYTES)
        while len(result) - start > size:
            async with self._chunk_lock:
                event = self._add_event(number, size)
                event.piece, event.result_size = result[start : start + size], len(result)
                await self._writer.wait_flushed()
            start += size
        return result[start:]

    def _send_outcome(
        self, number: int, outcome: Outcome, result: bytes = b"", *, repeatable: bool = False
    ) -> pb.CallEvent:
        frame = self._writer.reserve_frame(messages.get_outcome_size(outcome))
        event = frame.events.add(number=number, repeatable=repeatable)
        messages.write_outcome(event.outcome, outcome, result)
        return event

    def _send_notification(self, number: int, notification: Notice) -> None:
        if number in self._call_tasks and not self._writer.is_full:
            message = messages.build_notification_message(notification)
            self._add_event(number, len(message.params)).notice.CopyFrom(message)

    def _add_event(self, number: int, size: int = 0) -> pb.CallEvent:
        return self._writer.reserve_frame(size).events.add(number=number)
