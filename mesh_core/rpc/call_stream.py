"""The client side of `Invoker.Exchange`: one stream to one invoker, multiplexing many calls."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from enum import Enum, auto

from grpc import aio

from mesh_core.errors import MeshError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Outcome
from mesh_core.rpc.errors import build_unreachable_error, convert_rpc_error
from mesh_core.rpc.invoker_messages import read_notification, read_outcome
from mesh_core.rpc.replica_set import Replica
from mesh_core.rpc.state_locations import StateLocations
from mesh_core.runtime.asyncio_tasks import run_until_first_completes
from mesh_core.runtime.batch_writer import BatchWriter
from mesh_core.runtime.message_buffer import MessageBuffer
from toolmesh.v1 import invoker_pb2 as pb
from toolmesh.v1.invoker_pb2_grpc import InvokerStub

log = logging.getLogger(__name__)

# An invoker sends a frame every second. After this long without one, it receives new calls only if
# no other invoker is available.
_UNRESPONSIVE_SECONDS = 3
# After this long without a frame, its pending calls fail with `DeliveryFailure.LOST`.
_IDLE_TIMEOUT_SECONDS = 20
_UNRESPONSIVE_PENALTY = 1_000_000
_CANCEL_TIMEOUT_SECONDS = 1.0
# A cancellation takes one or two event loop iterations for each nested task to reach its call.
_MAX_CANCEL_ITERATIONS = 32


class DeliveryFailure(Enum):
    """Why a call on a stream ended without an outcome."""

    NOT_STARTED = auto()  # it was never sent, or a draining invoker rejected it
    LOST = auto()  # the stream failed, and the call may have run
    NOT_REPEATABLE = auto()
    STATEFUL = auto()


_FAILURES_BY_REFUSAL = {
    pb.REFUSAL_NOT_REPEATABLE: DeliveryFailure.NOT_REPEATABLE,
    pb.REFUSAL_STATEFUL: DeliveryFailure.STATEFUL,
}


@dataclass(slots=True)
class _PendingCall:
    call: Call
    future: asyncio.Future[Outcome | DeliveryFailure]
    chunks: MessageBuffer | None = None
    # `future` is waiting for the invoker to acknowledge the cancellation.
    is_cancelled: bool = False


class CallStream:
    """Starts connecting on construction. Once closed to new calls, it never reopens.

    Each response updates `repeatable_tools`, the tools that are safe to retry, and
    `state_locations`, the invokers that have each caller's state.
    """

    def __init__(
        self, replica: Replica, repeatable_tools: set[str], state_locations: StateLocations
    ) -> None:
        self.replica = replica
        self.is_open = False
        # Done once the invoker has accepted or rejected this stream.
        self.handshake: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Why the stream accepts no calls.
        self.error: MeshError = build_unreachable_error(replica.label, "it is stopping")
        self._repeatable_tools = repeatable_tools
        self._state_locations = state_locations
        self.invoker_id = ""
        self._writer = BatchWriter(pb.CallerFrame)
        self._calls: dict[int, _PendingCall] = {}
        self._last_number = 0
        self._last_written_number = 0
        self._idle_seconds = 0
        self._rpc = InvokerStub(replica.channel).Exchange(metadata=replica.metadata)
        self.task = asyncio.create_task(self._run())

    @property
    def is_closed(self) -> bool:
        return self.handshake.done() and not self.is_open

    @property
    def load(self) -> int:
        is_unresponsive = self._idle_seconds >= _UNRESPONSIVE_SECONDS
        return len(self._calls) + _UNRESPONSIVE_PENALTY * is_unresponsive

    async def send_call(
        self, call: Call, request: pb.InvokeRequest, size: int, *, resent: bool, unpinned: bool
    ) -> Outcome | DeliveryFailure:
        """Cancelling this coroutine cancels the remote call."""
        if not self.is_open:
            return DeliveryFailure.NOT_STARTED
        number = self._last_number = self._last_number + 1
        if call.deadline is not None:
            request.timeout = call.deadline - time.monotonic()
        find_moved = self._state_locations.find_moved_upstreams
        self._writer.reserve_frame(size).calls.add(
            number=number,
            request=request,
            notices=call.listener is not None,
            resent=resent,
            unpinned=unpinned,
            moved_upstreams=None if unpinned else find_moved(call.principal, self.invoker_id),
        )
        future = self.handshake.get_loop().create_future()
        pending_call = self._calls[number] = _PendingCall(call, future)
        try:
            return await pending_call.future
        except asyncio.CancelledError:
            if call.idempotency_key and number in self._calls:
                await self._cancel_keyed_call(number, pending_call)
            raise
        finally:
            if self._calls.pop(number, None):
                self._writer.reserve_frame().cancels.append(number)
            if not self.is_open:
                self.drain()

    async def _cancel_keyed_call(self, number: int, pending_call: _PendingCall) -> None:
        """Waits for the acknowledgement, since the call would survive closing the stream first."""
        remaining_seconds = (pending_call.call.deadline or math.inf) - time.monotonic()
        self._writer.reserve_frame().cancels.append(number)
        pending_call.future = asyncio.get_running_loop().create_future()
        pending_call.is_cancelled = True
        timeout = min(_CANCEL_TIMEOUT_SECONDS, remaining_seconds)
        await asyncio.wait([pending_call.future], timeout=timeout)

    async def flush_cancellations(self) -> None:
        """Await this before closing the channel, which a keyed call would survive."""
        if not any(each.call.idempotency_key for each in self._calls.values()):
            return
        for _ in range(_MAX_CANCEL_ITERATIONS):
            await asyncio.sleep(0)
        if futures := [each.future for each in self._calls.values() if each.is_cancelled]:
            await asyncio.wait(futures, timeout=_CANCEL_TIMEOUT_SECONDS)

    def drain(self) -> None:
        """Stops accepting calls, and closes the stream once the pending calls have ended."""
        self.is_open = False
        if not self.handshake.done():
            self.handshake.set_result(None)
        if not self._calls:
            self._rpc.cancel()

    async def _run(self) -> None:
        try:
            write_loop = self._writer.send(self._write_frame)
            await run_until_first_completes(self._read_frames(), write_loop, self._watch_liveness())
        except aio.AioRpcError as status:
            self.error = convert_rpc_error(status, self.replica.label)
        finally:
            for number in list(self._calls):
                was_sent = number <= self._last_written_number
                failure = DeliveryFailure.LOST if was_sent else DeliveryFailure.NOT_STARTED
                self._complete_call(number, failure)
            self.drain()

    async def _write_frame(self, frame: pb.CallerFrame) -> None:
        if calls := frame.calls:
            self._last_written_number = calls[-1].number
        try:
            await self._rpc.write(frame)
        except aio.AioRpcError, asyncio.InvalidStateError:
            # `_read_frames` may still have responses to deliver, and will receive the status.
            await asyncio.Event().wait()

    async def _read_frames(self) -> None:
        while isinstance(frame := await self._rpc.read(), pb.InvokerFrame):
            self._handle_frame(frame)
            del frame  # frees the frame while waiting for the next one

    def _handle_frame(self, frame: pb.InvokerFrame) -> None:
        self._idle_seconds = 0
        if not self.handshake.done():
            self.is_open, self.invoker_id = True, frame.invoker_id
            self.handshake.set_result(None)
        for event in frame.events:
            self._handle_event(event)
        if frame.HasField("draining_after"):
            for number in [n for n in self._calls if n > frame.draining_after]:
                self._complete_call(number, DeliveryFailure.NOT_STARTED)
            self.drain()

    def _handle_event(self, event: pb.CallEvent) -> None:
        number = event.number
        if (entry := self._calls.get(number)) is None:
            return
        match event.WhichOneof("event"):
            case "outcome":
                if event.repeatable:
                    self._repeatable_tools.add(entry.call.tool)
                else:
                    self._repeatable_tools.discard(entry.call.tool)
                if upstream := event.state_upstream:
                    caller = entry.call.principal
                    self._state_locations.record(caller, upstream, self.invoker_id, event.state_id)
                self._complete_call(number, read_outcome(event.outcome, entry.chunks))
            case "piece":
                entry.chunks = entry.chunks or MessageBuffer(event.result_size)
                entry.chunks.add(event.piece)
            case "refusal":
                self._complete_call(number, _FAILURES_BY_REFUSAL[event.refusal])
            case "cancelled":
                self._complete_call(number, DeliveryFailure.LOST)
            case "notice" if entry.call.listener:
                try:
                    entry.call.listener(read_notification(event.notice))
                except Exception:  # error boundary: one listener must not fail the shared stream
                    log.exception("A listener for %r failed.", entry.call.tool)

    def _complete_call(self, number: int, result: Outcome | DeliveryFailure) -> None:
        future = self._calls.pop(number).future
        if not future.cancelled():
            future.set_result(result)

    async def _watch_liveness(self) -> None:
        """Counts iterations, so that a stall of this process does not count as a timeout."""
        while self._idle_seconds < _IDLE_TIMEOUT_SECONDS:
            await asyncio.sleep(1)
            self._idle_seconds += 1
            if self.replica.is_removed:
                self.drain()
        cause = f"it sent no frame for {_IDLE_TIMEOUT_SECONDS} s"
        self.error = build_unreachable_error(self.replica.label, cause)
