"""The backend for one endpoint of an MCP upstream."""

import asyncio
from functools import partial

from msgspec.structs import replace

from invoker_service.backends.base import Backend, BackendContext
from invoker_service.backends.mcp import routing_headers
from invoker_service.backends.mcp.call_runner import CallRunner
from invoker_service.backends.mcp.experimental_task import requires_task
from invoker_service.backends.mcp.list_watcher import ListChangeWatcher
from invoker_service.backends.mcp.manifest import ManifestReader
from invoker_service.backends.mcp.messages import (
    McpRequestError,
)
from invoker_service.backends.mcp.request_sender import BoundTool, RequestSender
from invoker_service.backends.mcp.session_pool import ANONYMOUS_TENANT, SessionPool
from invoker_service.backends.mcp.stdio import StdioTransport
from invoker_service.backends.mcp.supervisor import Supervisor
from invoker_service.context import CallContext, Handler
from mesh_core.errors import UnavailableError
from mesh_core.model.outcome import ENDPOINT_FAULTS, Failure, Fault, Outcome, Reason
from mesh_core.model.tool import ToolSpec
from mesh_core.model.upstream import Manifest
from mesh_core.secrets.redaction import redact_failure, redact_secrets
from mesh_core.settings import read_variable

_PROBE_TIMEOUT_SECONDS = 8.0


class McpBackend(Backend):
    def __init__(self, backend_context: BackendContext) -> None:
        self._upstream = backend_context.upstream
        self._sessions = SessionPool(backend_context)
        self._watcher = ListChangeWatcher(self._sessions, backend_context.on_change)
        self._sender = RequestSender(backend_context, self._sessions)
        self._runner = CallRunner(backend_context, self._sessions, self._sender)
        self._supervisor: Supervisor | None = None
        if self._upstream.supervision and self._upstream.kind in ("stdio", "sse"):
            self._supervisor = Supervisor(self._upstream.name, self._sessions)

    @property
    def stderr(self) -> str:  # type: ignore[override]
        transport = self._sessions.latest_transport
        return str(transport.stderr_buffer) if isinstance(transport, StdioTransport) else ""

    @property
    def is_busy(self) -> bool:
        return self._sessions.is_busy

    def bind(self, tool: ToolSpec) -> Handler:
        lists = [tool.config.get(key) for key in ("required_api_keys", "optional_api_keys")]
        key_names = [name for names in lists if isinstance(names, list) for name in names]
        env_names = [name for name in self._upstream.pass_env if name not in self._upstream.env]
        mappings = tuple(routing_headers.find_header_mappings(tool.schema))
        api_key_names = [name for name in env_names if name in key_names]
        bound_tool = BoundTool(tool, mappings, api_key_names, requires_task(tool))
        return partial(self._attempt_request, bound_tool)

    async def _attempt_request(self, tool: BoundTool, context: CallContext) -> Outcome:
        # Bypasses the supervisor: a server that waits for a response may answer no probe.
        continuation = context.continuation
        if continuation and (outcome := await self._runner.continue_call(context, continuation)):
            return outcome
        if tool.api_key_names:
            self._drain_stale_subprocess(context.tenant, tool.api_key_names)
        try:
            if self._supervisor:
                return await self._supervisor.run_call(
                    tool.spec, context, partial(self._runner.run_call, tool)
                )
            sessions, tenant = self._sessions, context.tenant
            session = sessions.get_active(tenant) or await sessions.open_for_attempt(context)
        except McpRequestError as error:
            self._sender.was_unreachable |= error.failure.fault is Fault.UNREACHABLE
            return error.failure
        return await self._runner.run_call(tool, session, context)

    def _drain_stale_subprocess(self, tenant: str, api_key_names: list[str]) -> None:
        """A subprocess's environment is fixed at start, so a changed API key needs a restart."""
        transport = (session := self._sessions.get_active(tenant)) and session.transport
        if isinstance(transport, StdioTransport) and any(
            transport.env.get(name, "") != read_variable(name) for name in api_key_names
        ):
            self._sessions.drain(tenant)

    async def read_manifest(self, *, retry_if_expired: bool = True) -> Manifest:
        """Reads every list, and starts watching for changes. Raises `UnavailableError`."""
        try:
            session = await self._sessions.open(ANONYMOUS_TENANT, listing=True)
        except McpRequestError as error:
            raise UnavailableError(error.failure.text) from None
        session.has_listed = True
        is_remote, secrets = self._upstream.kind != "stdio", session.transport.secrets
        try:
            if is_remote and session.supports_list_changed:
                await self._watcher.start()
            manifest = await ManifestReader(session, self._upstream).read_manifest()
        except McpRequestError as error:
            failure = await self._sessions.classify_failure(session, error.failure)
            is_recoverable = is_remote or session.transport.input_router.has_caused_exit
            if retry_if_expired and is_recoverable and session.is_broken:
                return await self.read_manifest(retry_if_expired=False)
            raise UnavailableError(redact_secrets(failure.text, secrets)) from None
        self._sender.was_unreachable = False
        return replace(manifest, problems=redact_secrets(manifest.problems, secrets))

    async def probe(self, tenant: str) -> Failure | None:
        failure = await self._send_probe(tenant)
        self._watcher.record_probe(is_down=bool(failure and failure.fault in ENDPOINT_FAULTS))
        return failure

    async def _send_probe(self, tenant: str) -> Failure | None:
        await asyncio.sleep(self._sessions.get_restart_delay(tenant))
        try:
            session = await self._sessions.open(tenant)
        except McpRequestError as error:
            return error.failure
        # A subprocess that is running can take calls, and it may be too busy to respond.
        if self._upstream.kind == "stdio":
            return None
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                failure = await session.ping()
        except TimeoutError:
            message = f"Upstream {self._upstream.name!r} does not respond to a health probe."
            return Failure(Reason.UNAVAILABLE, message, Fault.ENDPOINT_FAILED)
        if failure and failure.fault is Fault.ENDPOINT_FAILED:
            # Replaces an expired session, which some servers reject with a 5xx.
            await self._sessions.classify_failure(session, failure)
        if failure is None:
            self._sender.record_response()
        return failure and redact_failure(failure, session.transport.secrets)

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
        await self._watcher.stop()
        await self._sessions.close()
