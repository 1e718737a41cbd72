"""Sends one request of a call, and classifies its response."""

import contextlib
from dataclasses import dataclass
from functools import partial

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp import routing_headers
from invoker_service.backends.mcp.capabilities import add_capability_steps, build_call_capabilities
from invoker_service.backends.mcp.manifest import ManifestReader
from invoker_service.backends.mcp.messages import (
    HEADER_MISMATCH,
    MISSING_CAPABILITY,
    McpRequestError,
    get_error_code,
)
from invoker_service.backends.mcp.results import build_outcome
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.session_expiry import confirm_throttling
from invoker_service.backends.mcp.session_pool import SessionPool
from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.outcome import Failure, Fault, Outcome
from mesh_core.model.task import TaskMode
from mesh_core.model.tool import CALL_METHOD, ToolSpec
from mesh_core.secrets.redaction import redact_failure


@dataclass(slots=True)
class BoundTool:
    spec: ToolSpec
    # Replaced when the upstream reports that they are stale.
    mappings: routing_headers.Mappings
    # The `pass_env` variables that the tool declares as API keys.
    api_key_names: list[str]
    # Whether a handshake-based upstream runs it only as a task.
    requires_task: bool


class RequestSender:
    def __init__(self, backend_context: BackendContext, sessions: SessionPool) -> None:
        self._context, self._sessions = backend_context, sessions
        self._upstream = backend_context.upstream
        self.was_unreachable = False

    def record_response(self) -> None:
        """An upstream that was unreachable may have restarted with other tools."""
        if self.was_unreachable:
            self.was_unreachable = False
            self._context.on_change()

    async def send_request(
        self, tool: BoundTool, session: Session, context: CallContext, extra_params: JsonObject
    ) -> Outcome:
        """May return an `InterimResult`."""
        if tool.spec.method == CALL_METHOD:
            params = {
                "name": tool.spec.upstream_name,
                "arguments": context.arguments,
                **extra_params,
            }
        else:
            params = context.arguments | extra_params
        sent_mappings = tool.mappings
        outcome = await self._send_once(tool, session, context, params)
        if not isinstance(outcome, Failure):
            self.record_response()
            return outcome
        is_mismatch = get_error_code(outcome) == HEADER_MISMATCH
        if is_mismatch and session.is_routed and tool.spec.method == CALL_METHOD:
            build_headers = partial(routing_headers.build_routing_headers, CALL_METHOD, params)
            await self._update_header_mappings(session, tool)
            # Only changed headers confirm that they were stale and the tool did not run.
            if build_headers(tool.mappings) != build_headers(sent_mappings):
                outcome = await self._send_once(tool, session, context, params)
        if isinstance(outcome, Failure) and outcome.fault is Fault.UNREACHABLE:
            self.was_unreachable = True
        else:
            self.record_response()
        if isinstance(outcome, Failure):
            return redact_failure(outcome, session.transport.secrets)
        return outcome

    async def _send_once(
        self, tool: BoundTool, session: Session, context: CallContext, params: JsonObject
    ) -> Outcome:
        spec = tool.spec
        allows_task = spec.awaits_tasks or context.call.task_mode is not TaskMode.NEVER
        allows_task &= spec.method == CALL_METHOD
        declared = build_call_capabilities(self._upstream, context, allows_task=allows_task)
        try:
            response = await session.request(
                spec.method, params, context, tool.mappings, capabilities=declared
            )
            outcome = build_outcome(self._upstream.name, response)
        except McpRequestError as error:
            outcome = error.failure
        if not isinstance(outcome, Failure):
            return outcome
        if get_error_code(outcome) == MISSING_CAPABILITY:
            context.stats.requested_input = True
            return add_capability_steps(self._upstream, outcome)
        if outcome.fault is Fault.THROTTLED and not context.repeatable:
            return await confirm_throttling(session, outcome)
        return await self._sessions.classify_failure(session, outcome)

    async def _update_header_mappings(self, session: Session, tool: BoundTool) -> None:
        """Lists the tools again, as the protocol prescribes after a header mismatch."""
        self._context.on_change()
        with contextlib.suppress(McpRequestError):
            for definition in await ManifestReader(session, self._upstream).read_tools():
                if definition.get("name") == tool.spec.upstream_name:
                    schema = definition.get("inputSchema")
                    tool.mappings = tuple(routing_headers.find_header_mappings(schema))
                    return
