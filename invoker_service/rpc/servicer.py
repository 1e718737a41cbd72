"""Serves the invoker over gRPC, and resolves the principal of each request."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from invoker_service.rpc.call_stream import CallStreamHandler, is_authorized
from invoker_service.service import InvokerService
from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator
from mesh_core.encoding import jsonio
from mesh_core.errors import ForbiddenError
from mesh_core.model.call import Notice
from mesh_core.model.outcome import Failure, Reason, Report
from mesh_core.model.principal import Principal, Role
from mesh_core.model.resource_links import RECORD_LINKS_METHOD
from mesh_core.model.task import TaskMode
from mesh_core.rpc import invoker_messages as messages
from mesh_core.rpc.chunking import split_into_chunks
from mesh_core.rpc.server import Context, RpcServer, begin_stream, wrap_rpc_method
from mesh_core.runtime.asyncio_tasks import poll_checks, run_until_first_completes
from toolmesh.v1 import invoker_pb2 as pb
from toolmesh.v1.invoker_pb2_grpc import add_InvokerServicer_to_server
from toolmesh.v1.status_pb2 import StatusRequest, StatusResponse

# A service key may list tools and open a stream, but calls only on behalf of a principal.
_READER_ROLES = (*CALLER_ROLES, Role.SERVICE)
_DEFAULT_SEARCH_LIMIT = 10
_MAX_QUEUED_NOTIFICATIONS = 1024
# An upstream's queue limit does not bound calls that wait elsewhere, such as in single-flight.
MAX_CONCURRENT_RPC_CALLS = 16_384

type _Listener = Callable[[Notice], None] | None

_OVERLOADED_FAILURE = Failure(
    Reason.OVERLOADED,
    f"The invoker is overloaded: {MAX_CONCURRENT_RPC_CALLS:,} calls are already running or waiting."
    " This call was not sent.",
    next_steps=("Try again later, or send fewer calls at once.",),
    report=Report(),
)


def add_invoker(server: RpcServer, invoker: InvokerService, authenticator: Authenticator) -> None:
    name = pb.DESCRIPTOR.services_by_name["Invoker"].full_name
    servicer = _InvokerServicer(server, invoker, authenticator)
    server.add_service(name, add_InvokerServicer_to_server, servicer)


class _InvokerServicer:
    def __init__(self, server: RpcServer, invoker: InvokerService, auth: Authenticator) -> None:
        self._server, self._invoker, self._authenticator = server, invoker, auth
        self._tracked_invoker = server.calls.track(invoker)

    @wrap_rpc_method()
    async def Invoke(self, request: pb.InvokeRequest, context: Context) -> pb.Outcome:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        return await self._invoke(request, context, principal, None, lambda: True)

    @wrap_rpc_method()
    async def InvokeWithNotices(self, request: pb.InvokeRequest, context: Context) -> None:
        events: asyncio.Queue[pb.CallEvent] = asyncio.Queue()

        def queue_notification(notification: Notice) -> None:
            if events.qsize() < _MAX_QUEUED_NOTIFICATIONS:
                message = messages.build_notification_message(notification)
                events.put_nowait(pb.CallEvent(notice=message))

        async def run_call() -> None:
            # Revoking the API key also ends the RPC, and must cancel the call.
            is_disconnected = partial(is_authorized, recheck)
            outcome = await self._invoke(
                request, context, recheck(), queue_notification, is_disconnected
            )
            events.put_nowait(pb.CallEvent(outcome=outcome))
            await events.join()

        async def send_events() -> None:
            while True:
                await context.write(await events.get())
                events.task_done()

        recheck = await self._authenticate_stream(context, CALLER_ROLES, request.principal)
        await begin_stream(context)
        await run_until_first_completes(run_call(), send_events(), poll_checks(recheck))

    @wrap_rpc_method()
    async def Exchange(self, _frames: object, context: Context) -> None:
        self._server.reject_if_draining()
        recheck = await self._authenticate_stream(context, _READER_ROLES)
        credentials = self._server.get_credentials(context)
        resolve_caller = partial(self._authenticator.reauthenticate, credentials, CALLER_ROLES)
        handler = CallStreamHandler(
            self._invoker, self._server.calls.keyed_calls, recheck, resolve_caller
        )
        serve_coroutine = handler.serve(context, self._server.drain_event)
        await run_until_first_completes(serve_coroutine, self._server.raise_on_abort())

    @wrap_rpc_method()
    async def Forward(self, request: pb.ForwardRequest, context: Context) -> pb.Outcome:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        if request.method == RECORD_LINKS_METHOD and not request.principal:
            raise ForbiddenError(f"Only a service key may send {RECORD_LINKS_METHOD}.")
        params = messages.read_json_object(request.params or b"{}", "params")
        caller_input = messages.read_input(request)
        outcome = await self._tracked_invoker.forward(
            request.method, params, principal, caller_input
        )
        if self._server.abort_event.is_set():
            await self._server.raise_on_abort()
        return messages.build_outcome_message(outcome)

    @wrap_rpc_method()
    async def AnswerInput(
        self, request: pb.AnswerInputRequest, context: Context
    ) -> pb.AnswerInputResponse:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        responses = messages.read_responses(request.responses)
        await self._invoker.answer_input(request.state, responses, principal)
        return pb.AnswerInputResponse()

    @wrap_rpc_method()
    async def GetTask(self, request: pb.GetTaskRequest, context: Context) -> pb.Task:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        task = await self._invoker.get_task(request.id, principal, wait=request.wait)
        return messages.build_task_message(task)

    @wrap_rpc_method()
    async def ListTasks(
        self, request: pb.ListTasksRequest, context: Context
    ) -> pb.ListTasksResponse:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        tasks = await self._invoker.list_tasks(principal)
        return pb.ListTasksResponse(tasks=map(messages.build_task_message, tasks))

    @wrap_rpc_method()
    async def UpdateTask(
        self, request: pb.UpdateTaskRequest, context: Context
    ) -> pb.UpdateTaskResponse:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        responses = messages.read_responses(request.responses)
        await self._invoker.update_task(request.id, responses, principal)
        return pb.UpdateTaskResponse()

    @wrap_rpc_method()
    async def CancelTask(
        self, request: pb.CancelTaskRequest, context: Context
    ) -> pb.CancelTaskResponse:
        principal = await self._authenticate(context, CALLER_ROLES, request.principal)
        await self._invoker.cancel_task(request.id, principal)
        return pb.CancelTaskResponse()

    @wrap_rpc_method()
    async def List(self, request: pb.ListToolsRequest, context: Context) -> None:
        principal = await self._authenticate(context, _READER_ROLES, request.principal)
        tool_list = await self._invoker.list(principal)
        for tools in split_into_chunks(map(jsonio.encode, tool_list.tools), len):
            await context.write(pb.ListToolsResponse(version=tool_list.version, tools=tools))

    @wrap_rpc_method()
    async def Search(self, request: pb.SearchRequest, context: Context) -> pb.SearchResponse:
        principal = await self._authenticate(context, _READER_ROLES, request.principal)
        limit = request.limit if request.HasField("limit") else _DEFAULT_SEARCH_LIMIT
        categories = tuple(request.categories)
        result = await self._invoker.search(
            request.query, principal, limit=limit, offset=request.offset, categories=categories
        )
        return pb.SearchResponse(total=result.total, tools=map(jsonio.encode, result.tools))

    @wrap_rpc_method()
    async def Status(self, request: StatusRequest, context: Context) -> StatusResponse:
        principal = await self._authenticate(context, _READER_ROLES, request.principal)
        return messages.build_status_message(await self._invoker.get_status(principal))

    @wrap_rpc_method()
    async def WatchVersions(self, _request: pb.WatchVersionsRequest, context: Context) -> None:
        async def send_versions() -> None:
            async for version in self._invoker.watch_versions():
                await context.write(pb.WatchVersionsResponse(version=version))

        recheck = await self._authenticate_stream(context, _READER_ROLES)
        await begin_stream(context)
        checks = poll_checks(self._server.reject_if_draining, recheck)
        await run_until_first_completes(send_versions(), checks)

    async def _authenticate(self, context: Context, roles: Sequence[Role], name: str) -> Principal:
        credentials = self._server.get_credentials(context)
        return await self._authenticator.authenticate(credentials, roles, name)

    async def _authenticate_stream(
        self, context: Context, roles: Sequence[Role], name: str = ""
    ) -> Callable[[], Principal]:
        """Returns a function that reauthenticates the same credentials."""
        credentials = self._server.get_credentials(context)
        await self._authenticator.authenticate(credentials, roles, name)
        return partial(self._authenticator.reauthenticate, credentials, roles, name)

    async def _invoke(
        self,
        request: pb.InvokeRequest,
        context: Context,
        caller: Principal,
        listener: _Listener,
        is_disconnected: Callable[[], bool],
    ) -> pb.Outcome:
        if len(self._server.calls) >= MAX_CONCURRENT_RPC_CALLS:
            return messages.build_outcome_message(_OVERLOADED_FAILURE)
        call = messages.read_call(request, caller, listener)
        call.is_disconnected = is_disconnected
        # gRPC would cancel the call at its own deadline anyway, but the policies need the value.
        # For a task, the RPC's deadline bounds only the submission.
        if call.task_mode is TaskMode.NEVER and (timeout := context.time_remaining()) is not None:
            call.deadline = min(time.monotonic() + timeout, call.deadline or float("inf"))
        return messages.build_outcome_message(await self._tracked_invoker.invoke(call))
