"""Runs a call in a session, through its input requests and any task that the upstream creates."""

from functools import partial

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import experimental_task
from invoker_service.backends.mcp.extension_task import (
    TASK_RESULT_TYPE,
    ExtensionTask,
    decode_creation,
)
from invoker_service.backends.mcp.held_request import HeldRequest
from invoker_service.backends.mcp.input_channel import InputChannel
from invoker_service.backends.mcp.input_refusals import apply_refusal
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.request_sender import BoundTool, RequestSender
from invoker_service.backends.mcp.results import InterimResult, reject_interim_result
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.session_pool import SessionPool
from invoker_service.backends.mcp.stateless_input import build_input_params, follow_input_required
from invoker_service.backends.mcp.task_client import TaskClient
from invoker_service.context import CallContext
from invoker_service.suspension import Continuation
from mesh_core.model.outcome import Failure, Outcome
from mesh_core.model.tool import CALL_METHOD


class CallRunner:
    def __init__(
        self, backend_context: BackendContext, sessions: SessionPool, sender: RequestSender
    ) -> None:
        self._context, self._sessions, self._sender = backend_context, sessions, sender
        self._upstream = backend_context.upstream

    async def run_call(self, tool: BoundTool, session: Session, context: CallContext) -> Outcome:
        """Sends the call's request, for the first time or with a stateless round's responses."""
        if tool.spec.method == CALL_METHOD:
            session_id = session.id if session.transport.has_session else ""
            if rejection := self._context.check_state(context, session_id):
                return rejection
            session.is_used = True
        if session.is_stateless:
            return await self._run_stateless_call(tool, session, context)
        router, caller_input = session.transport.input_router, context.call.input
        if tool.requires_task or (
            caller_input and caller_input.capabilities and router.capabilities
        ):
            send_request = partial(self._run_held_call, tool, session)
            return await HeldRequest(session, context).start(send_request)
        try:
            outcome = await self._sender.send_request(tool, session, context, {})
        finally:
            refusal = router.refusals.pop(id(context), None)
        return apply_refusal(reject_interim_result(self._upstream.name, outcome), refusal)

    async def continue_call(
        self, context: CallContext, continuation: Continuation
    ) -> Outcome | None:
        """Continues an open request or a task. Returns None if the request must be sent again."""
        match continuation.state:
            case HeldRequest(has_ended=False) as held_request:
                return await held_request.resume(continuation.responses)
            case ExtensionTask(client=client) as task if not client.is_closed:
                # A config change replaces the backend.
                client.sessions = self._sessions
                return await task.run(context, responses=continuation.responses)
            case None if continuation.task_id:
                return await self._resume_task(context, continuation.task_id)
        return None

    async def _run_held_call(
        self, tool: BoundTool, session: Session, channel: InputChannel
    ) -> Outcome:
        extra_params: dict[str, object] = {"task": {}} if tool.requires_task else {}
        outcome = await self._sender.send_request(tool, session, channel.context, extra_params)
        if tool.requires_task and (creation := experimental_task.find_creation(outcome)):
            client = TaskClient(self._context, self._sessions, channel.context, creation.task_id)
            client.use_session(session)
            outcome = await experimental_task.wait_for_result(client, channel, creation)
        return outcome

    async def _run_stateless_call(
        self, tool: BoundTool, session: Session, context: CallContext
    ) -> Outcome:
        upstream = self._upstream
        if isinstance(input_params := build_input_params(upstream.name, context), Failure):
            return input_params
        outcome = await self._sender.send_request(tool, session, context, input_params)
        if not isinstance(outcome, InterimResult):
            return outcome
        resend = partial(self._sender.send_request, tool, session, context)
        with session.mark_busy():
            address = self._context.address
            outcome = await follow_input_required(upstream, address, outcome, context, resend)
        is_call = tool.spec.method == CALL_METHOD
        if (
            is_call
            and isinstance(outcome, InterimResult)
            and outcome.result_type == TASK_RESULT_TYPE
        ):
            if isinstance(creation := decode_creation(upstream.name, outcome.json), Failure):
                return creation
            client = TaskClient(self._context, self._sessions, context, creation.task_id)
            client.use_session(session)
            return await ExtensionTask(client).run(context, creation=creation)
        return reject_interim_result(upstream.name, outcome)

    async def _resume_task(self, context: CallContext, task_id: str) -> Outcome:
        """Polls a task that another invoker process has started."""
        client = TaskClient(self._context, self._sessions, context, task_id)
        try:
            session = await client.open_session()
        except BaseException as error:
            client.close()
            if isinstance(error, McpRequestError):
                return error.failure
            raise
        if session.is_stateless:
            return await ExtensionTask(client).run(context)
        wait_for_result = partial(experimental_task.wait_for_result, client, creation=None)
        return await HeldRequest(session, context).start(wait_for_result, is_new_call=False)
