"""The invoker's gRPC client, which fails calls over between invokers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from grpc import aio
from msgspec.structs import replace

from mesh_core.auth.authenticator import get_principal_id
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError, UnavailableError
from mesh_core.interfaces.invoker import SearchResult, ToolList
from mesh_core.model.call import Call
from mesh_core.model.input_requests import (
    CallerInput,
    InputResponses,
    get_invoker_id,
    is_unknown_state,
)
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report
from mesh_core.model.policy import DEFAULT_TIMEOUT
from mesh_core.model.principal import LOCAL, Principal
from mesh_core.model.resource_links import RESOURCE_NOT_FOUND
from mesh_core.model.status import Status
from mesh_core.model.task import TaskInfo
from mesh_core.rpc import invoker_messages as messages
from mesh_core.rpc.call_stream import CallStream, DeliveryFailure
from mesh_core.rpc.errors import UnreachableError, convert_rpc_error
from mesh_core.rpc.replica_set import (
    RETRY_INTERVAL_SECONDS,
    TIMEOUT_SECONDS,
    Replica,
    ReplicaSet,
    Resolver,
    resolve_host,
)
from mesh_core.rpc.stream_pool import StreamPool
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.batch_writer import FRAME_BYTES
from toolmesh.v1 import invoker_pb2 as pb
from toolmesh.v1.invoker_pb2_grpc import InvokerStub
from toolmesh.v1.status_pb2 import StatusRequest

# Time after a deadline to wait for the invoker's own failure, which has timing details.
_DEADLINE_GRACE_SECONDS = 0.1
_MAX_UINT32 = 2**32 - 1


class InvokerClient:
    """Implements `Invoker`. `address` is a comma-separated list of `host:port`.

    With a service key, each request runs as its `principal`. Otherwise pass `LOCAL`, which means
    the owner of `token`.

    The client needs no tool list. It marks a call as `resent` or `unpinned`, and the invoker
    rejects the call if the tool is not repeatable or is stateful, respectively.
    """

    def __init__(
        self,
        address: str,
        token: str = "",
        tls: TlsConfig | None = None,
        *,
        resolver: Resolver = resolve_host,
    ) -> None:
        self._replicas = ReplicaSet("invoker", address, token, tls, resolver)
        self._own_principal_id = get_principal_id(token)
        self._streams = StreamPool(self._replicas)
        self._stateful_tools: set[str] = set()

    async def invoke(self, call: Call) -> Outcome:
        if call.deadline is None:
            return await self._invoke(call)
        try:
            async with asyncio.timeout(call.deadline - time.monotonic() + _DEADLINE_GRACE_SECONDS):
                return await self._invoke(call)
        except TimeoutError:
            reason, fault = Reason.DEADLINE_EXCEEDED, Fault.ENDPOINT_FAILED
            message = f"The invoker did not respond to the call to {call.tool!r} by its deadline."
            hint = "The tool may have run. Check the invoker's health, or increase the timeout."
            return Failure(reason, message, fault, (hint,), report=Report())

    async def forward(
        self,
        method: str,
        params: JsonObject,
        principal: Principal,
        caller_input: CallerInput | None = None,
    ) -> Outcome:
        request = pb.ForwardRequest(
            method=method,
            params=jsonio.encode(params),
            principal=messages.get_principal_field(principal),
            input=messages.build_input_message(caller_input),
        )
        tried_replicas: list[Replica] = []

        async def send_request(replica: Replica) -> Outcome:
            tried_replicas.append(replica)
            stub = InvokerStub(replica.channel)
            return messages.read_outcome(await stub.Forward(request, metadata=replica.metadata))

        try:
            # These requests are read-only. They are pinned, since the upstream may be stateful.
            affinity_key = self._get_affinity_key(principal)
            outcome = await self._replicas.send_request(send_request, affinity_key)
        except MeshError as error:
            return messages.build_rejection_failure(error)
        # Only the invoker that ran a call can continue it, or route the links in its result.
        for replica in list(self._replicas.members):
            if (
                _has_no_route(outcome) or is_unknown_state(outcome)
            ) and replica not in tried_replicas:
                with contextlib.suppress(aio.AioRpcError):
                    outcome = await send_request(replica)
        return outcome

    async def answer_input(
        self, state: str, responses: InputResponses, principal: Principal
    ) -> None:
        name, data = messages.get_principal_field(principal), jsonio.encode(responses)
        state = messages.replace_surrogates(state)
        request = pb.AnswerInputRequest(state=state, responses=data, principal=name)
        replica = (await self._streams.wait_for_invoker(get_invoker_id(state), None)).replica
        try:
            stub = InvokerStub(replica.channel)
            await stub.AnswerInput(request, metadata=replica.metadata, timeout=TIMEOUT_SECONDS)
        except aio.AioRpcError as status:
            raise convert_rpc_error(status, replica.label) from None

    async def get_task(self, task_id: str, principal: Principal, *, wait: float = 0) -> TaskInfo:
        wait = min(wait, TIMEOUT_SECONDS / 2)
        request = pb.GetTaskRequest(**_identify_task(task_id, principal), wait=wait)
        response = await self._replicas.call_unary(lambda c: InvokerStub(c).GetTask, request)
        return messages.read_task(response)

    async def list_tasks(self, principal: Principal) -> Sequence[TaskInfo]:
        request = pb.ListTasksRequest(principal=messages.get_principal_field(principal))
        response = await self._replicas.call_unary(lambda c: InvokerStub(c).ListTasks, request)
        return [messages.read_task(task) for task in response.tasks]

    async def update_task(
        self, task_id: str, responses: InputResponses, principal: Principal
    ) -> None:
        data = jsonio.encode(responses)
        request = pb.UpdateTaskRequest(**_identify_task(task_id, principal), responses=data)
        await self._replicas.call_unary(lambda c: InvokerStub(c).UpdateTask, request)

    async def cancel_task(self, task_id: str, principal: Principal) -> None:
        request = pb.CancelTaskRequest(**_identify_task(task_id, principal))
        await self._replicas.call_unary(lambda c: InvokerStub(c).CancelTask, request)

    async def list(self, principal: Principal) -> ToolList:
        request = pb.ListToolsRequest(principal=messages.get_principal_field(principal))

        async def read_tools(replica: Replica) -> ToolList:
            stub = InvokerStub(replica.channel)
            chunks = stub.List(request, metadata=replica.metadata, timeout=TIMEOUT_SECONDS)
            version, tools = "", []
            async for chunk in chunks:
                version = chunk.version
                tools += [msgspec.json.decode(tool) for tool in chunk.tools]
            return ToolList(version, tools)

        return await self._replicas.send_request(read_tools)

    async def search(
        self,
        query: str,
        principal: Principal,
        *,
        limit: int = 10,
        offset: int = 0,
        categories: Sequence[str] = (),
    ) -> SearchResult:
        request = pb.SearchRequest(
            query=messages.replace_surrogates(query),
            principal=messages.get_principal_field(principal),
            limit=min(max(limit, 0), _MAX_UINT32),
            offset=min(max(offset, 0), _MAX_UINT32),
            categories=map(messages.replace_surrogates, categories),
        )
        response = await self._replicas.call_unary(lambda c: InvokerStub(c).Search, request)
        return SearchResult(response.total, [msgspec.json.decode(tool) for tool in response.tools])

    async def get_status(self, principal: Principal) -> Status:
        request = StatusRequest(principal=messages.get_principal_field(principal))
        response = await self._replicas.call_unary(lambda c: InvokerStub(c).Status, request)
        return messages.read_status(response)

    async def watch_versions(self) -> AsyncIterator[str]:
        """Raises `MeshError` when the invoker disconnects. A new call selects another replica."""
        request = pb.WatchVersionsRequest()
        responses = self._replicas.stream_responses(
            lambda r: InvokerStub(r.channel).WatchVersions(request, metadata=r.metadata)
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                yield response.version

    async def close(self) -> None:
        await self._streams.flush_cancellations()
        await self._replicas.close()
        await self._streams.close()

    async def _invoke(self, call: Call) -> Outcome:
        """Sends `call` at most twice. The retry sets `resent` if the first may have run."""
        failed_stream: CallStream | None = None
        try:
            request, size = messages.build_request_message(call)
            for _ in range(2):
                resent = failed_stream is not None
                stream, result = await self._send_call(call, request, size, resent=resent)
                if not isinstance(result, DeliveryFailure):
                    return result
                if result is DeliveryFailure.NOT_REPEATABLE:
                    self._streams.repeatable_tools.discard(call.tool)
                    break
                if result is DeliveryFailure.LOST:
                    failed_stream = stream
            last_error = stream.error
        except MeshError as error:
            last_error = error
        if failed_stream:
            return self._build_lost_call_failure(call, failed_stream)
        return messages.build_rejection_failure(last_error)

    async def _send_call(
        self, call: Call, request: pb.InvokeRequest, size: int, *, resent: bool
    ) -> tuple[CallStream, Outcome | DeliveryFailure]:
        is_stateful = call.tool in self._stateful_tools
        affinity_key = self._get_affinity_key(call.principal) if is_stateful else ""
        if call.input and (state := call.input.state):
            stream = await self._streams.wait_for_invoker(get_invoker_id(state), call.deadline)
            unpinned = False
        else:
            # Only the invoker that runs a keyed call can pass its input requests to a repeat.
            routing_key = affinity_key or (call.idempotency_key if call.input else "")
            idle_stream = None if routing_key else self._streams.select_least_loaded()
            stream = idle_stream or await self._wait_for_stream(call, routing_key)
            unpinned = not affinity_key and len(self._replicas.members) > 1
        if size <= FRAME_BYTES:
            result = await stream.send_call(call, request, size, resent=resent, unpinned=unpinned)
        else:
            # A dedicated HTTP/2 stream keeps a large request from blocking other calls.
            shared_stream, stream = stream, self._streams.open_stream(stream.replica)
            try:
                await asyncio.wait([stream.handshake])
                result = await stream.send_call(
                    call, request, size, resent=resent, unpinned=unpinned
                )
                if stream.is_closed:
                    # The invoker is draining, which the shared stream may not have detected yet.
                    shared_stream.drain()
            finally:
                stream.drain()
        if result is DeliveryFailure.STATEFUL:
            self._stateful_tools.add(call.tool)
            return await self._send_call(call, request, size, resent=resent)
        return stream, result

    async def _wait_for_stream(self, call: Call, affinity_key: str) -> CallStream:
        """With `waits_until_deadline`, waits for invokers that were reachable to recover."""
        if not call.waits_until_deadline:
            return await self._streams.wait_for_stream(affinity_key, call.deadline)
        # Ends before `invoke` times out, so that the failure shows that nothing was sent.
        expiry = (call.deadline or time.monotonic() + DEFAULT_TIMEOUT) - 2 * RETRY_INTERVAL_SECONDS
        while True:
            try:
                return await self._streams.wait_for_stream(affinity_key, expiry)
            except UnavailableError:
                if not self._replicas.was_reached or time.monotonic() >= expiry:
                    raise
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def _get_affinity_key(self, principal: Principal) -> str:
        """Returns the same key for a caller, whether it connects directly or via a bridge."""
        return self._own_principal_id if principal == LOCAL else principal.id or principal.name

    def _build_lost_call_failure(self, call: Call, stream: CallStream) -> Failure:
        if not isinstance(stream.error, UnavailableError):
            failure = messages.build_rejection_failure(stream.error)
            next_steps = ("The call was aborted, and may have run.",)
            return replace(failure, fault=Fault.ENDPOINT_FAILED, next_steps=next_steps)
        message = f"The connection to {stream.replica.label} was lost during {call.tool!r}."
        if not isinstance(stream.error, UnreachableError):
            message += f" {stream.error}"
        reason = Reason.OUTCOME_UNKNOWN
        if call.tool in self._streams.repeatable_tools:
            reason, next_step = Reason.UNAVAILABLE, "No other invoker is available. Try again."
        elif call.idempotency_key:
            next_step = "It may have run. Call again with the same idempotency key for its outcome."
        else:
            next_step = "It may have run, so it was not retried. Check its effect before retrying."
        return Failure(reason, message, Fault.ENDPOINT_FAILED, (next_step,), report=Report(1))


def _identify_task(task_id: str, principal: Principal) -> dict[str, Any]:
    name = messages.get_principal_field(principal)
    return {"id": messages.replace_surrogates(task_id), "principal": name}


def _has_no_route(outcome: Outcome) -> bool:
    """Whether the invoker, rather than an upstream, reported that a resource does not exist."""
    if not isinstance(outcome, Failure) or outcome.fault is not Fault.REFUSED:
        return False
    return (outcome.details or {}).get("code") == RESOURCE_NOT_FOUND
