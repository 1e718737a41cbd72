"""Sends a call in another kind of session if its input requests cannot work in the default one.

A server with both protocol generations may run a tool's input requests in only one, and a server
may use a fallback only for a client without a capability. No tool definition shows either, so both
are learned from a failed call. That call has run up to its request, so only a repeatable one is
retried.
"""

import math
import re
from dataclasses import replace as replace_fields
from functools import partial
from time import monotonic
from typing import Literal

from msgspec.structs import replace

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp.backend import McpBackend
from invoker_service.backends.mcp.capabilities import (
    ELICITATION_STEP,
    get_required_capabilities,
)
from invoker_service.backends.mcp.input_refusals import (
    allow_retry,
    apply_refusal,
    build_capability_refusal,
)
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.session import Session
from invoker_service.context import CallContext, Handler
from invoker_service.suspension import Suspended
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.outcome import Failure, Fault, Outcome, add_warning
from mesh_core.model.tool import ToolSpec

type Generation = Literal["handshake", "stateless"]

# FastMCP and the Python SDK have no error code for these, so their text is matched.
_GENERATION_ERRORS: dict[Generation, re.Pattern[str]] = {
    "handshake": re.compile(r"(?:elicitation via|no back-channel for) server-initiated requests"),
    "stateless": re.compile(r"returned an InputRequiredResult to request client input"),
}
# The variant whose handshake declares no input capability.
_NO_INPUT = "no_input"
# How long a server that has rejected the other generation is not offered it again. The first
# delay is short, since the rejection may be transient.
_INITIAL_BACKOFF_SECONDS = 5.0
_MAX_BACKOFF_SECONDS = 600.0


class AdaptiveMcpBackend(McpBackend):
    """A variant is a `Generation` or `_NO_INPUT`. An empty one stands for the default session."""

    def __init__(self, backend_context: BackendContext) -> None:
        super().__init__(backend_context)
        self._context = backend_context
        self._backends: dict[str, McpBackend] = {}
        # Both are keyed by `_get_tool_key`.
        self._generations: dict[tuple[str, str], Generation] = {}
        # The capabilities that a tool has requested. Empty if it has no fallback without them.
        self._optional_capabilities: dict[tuple[str, str], JsonObject] = {}
        # The tools that have succeeded in a `_NO_INPUT` session.
        self._fallback_tools: set[tuple[str, str]] = set()
        self._next_switch_at, self._backoff_seconds = -math.inf, _INITIAL_BACKOFF_SECONDS
        # A stateful upstream has exactly one session for each caller.
        self._has_variants = not self._upstream.stateful
        self._can_switch_generation = self._has_variants and self._upstream.protocol == "auto"

    @property
    def is_busy(self) -> bool:
        return super().is_busy or any(backend.is_busy for backend in self._backends.values())

    def bind(self, tool: ToolSpec) -> Handler:
        return partial(self._route_attempt, tool, super().bind(tool))

    async def close(self) -> None:
        self._has_variants = self._can_switch_generation = False
        await super().close()
        for backend in list(self._backends.values()):
            await backend.close()

    async def _route_attempt(
        self, tool: ToolSpec, default: Handler, context: CallContext
    ) -> Outcome:
        variant = ""
        if context.continuation:
            variant = context.continuation.session_variant
        elif self._has_variants and (context.call.input or self._optional_capabilities):
            try:
                variant = await self._select_variant(tool, context)
            except McpRequestError as error:
                self._sender.was_unreachable |= error.failure.fault is Fault.UNREACHABLE
                return error.failure
        if variant:
            return await self._attempt_variant(variant, tool, context)
        outcome = await default(context)
        if isinstance(outcome, Failure) and outcome.fault is Fault.ANSWERED:
            return self._record_failure(self, tool, context, outcome)
        return outcome

    async def _select_variant(self, tool: ToolSpec, context: CallContext) -> str:
        """Raises `McpRequestError` if the default session cannot be opened."""
        key, caller_input = _get_tool_key(tool), context.call.input
        names = self._upstream.input_capability_names
        declared = caller_input.capabilities.keys() & names if caller_input else set()
        if self._optional_capabilities.get(key, {}).keys() - declared:
            return _NO_INPUT if await self._try_open_session(_NO_INPUT, context) else ""
        if not (caller_input and declared and self._can_switch_generation):
            return ""
        generation = self._generations.get(key)
        if generation is None or _has_generation_specific_output(tool):
            return ""
        sessions = self._sessions
        session = sessions.get_active(context.tenant) or await sessions.open_for_attempt(context)
        if session.is_stateless == (generation == "stateless"):
            return ""
        other_session = await self._try_open_session(generation, context)
        # Without a session id, the server cannot match a response to its request.
        if other_session and (other_session.is_stateless or other_session.transport.has_session):
            return generation
        # A second failure shows an outage, which says nothing about the server's generations.
        if other_session or await session.ping() is None:
            self._generations.pop(key, None)
            self._record_rejection()
        return ""

    def _record_rejection(self) -> None:
        # Concurrent calls share one rejected handshake.
        if (now := monotonic()) >= self._next_switch_at:
            self._next_switch_at = now + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def _try_open_session(self, variant: str, context: CallContext) -> Session | None:
        try:
            return await self._get_backend(variant)._sessions.open(context.tenant)
        except McpRequestError:
            return None

    def _get_backend(self, variant: str) -> McpBackend:
        if variant not in self._backends:
            # Only the default session lists tools and reports a state reset.
            context = replace_fields(
                self._context, on_change=lambda: None, check_state=lambda _context, _id: None
            )
            if variant == _NO_INPUT:
                context = replace_fields(context, input_capabilities={})
            else:
                upstream = replace(self._upstream, protocol=variant)
                context = replace_fields(context, upstream=upstream)
            self._backends[variant] = McpBackend(context)
        return self._backends[variant]

    async def _attempt_variant(self, variant: str, tool: ToolSpec, context: CallContext) -> Outcome:
        backend = self._get_backend(variant)
        outcome = await backend.bind(tool)(context)
        if isinstance(outcome, Suspended):
            outcome.continuation.session_variant = variant
            return outcome
        if variant == _NO_INPUT and not isinstance(outcome, Failure):
            self._fallback_tools.add(_get_tool_key(tool))
        elif isinstance(outcome, Failure) and outcome.fault is Fault.ANSWERED:
            if variant == _NO_INPUT and _get_tool_key(tool) not in self._fallback_tools:
                return self._record_missing_fallback(tool, context, outcome)
            if (outcome.details or {}).get("status_code") == 404:
                # The session has not expired, so a load balancer has chosen another replica.
                self._next_switch_at = math.inf
                self._generations.clear()
            outcome = self._record_failure(backend, tool, context, outcome)
        session = self._sessions.get_active(context.tenant)
        if session and session.transport.has_session:
            return add_warning(outcome, _build_separation_warning(self._upstream.name, variant))
        return outcome

    def _record_failure(
        self, backend: McpBackend, tool: ToolSpec, context: CallContext, failure: Failure
    ) -> Failure:
        """`failure` is the response to a call in a session of `backend`."""
        if (session := backend._sessions.get_active(context.tenant)) is None:
            return failure
        key = _get_tool_key(tool)
        generation: Generation = "handshake" if session.is_stateless else "stateless"
        if _GENERATION_ERRORS[generation].search(failure.message):
            return self._record_generation(generation, tool, context, failure)
        if backend is not self or session.is_stateless or not self._has_variants:
            return failure
        declared = session.transport.input_router.capabilities
        required = {k: v for k, v in get_required_capabilities(failure).items() if k in declared}
        caller_input = context.call.input
        is_missing = required.keys() - (caller_input.capabilities if caller_input else {}).keys()
        if not is_missing or key in self._optional_capabilities:
            return failure
        self._optional_capabilities[key] = required
        return allow_retry(failure, context)

    def _record_generation(
        self, generation: Generation, tool: ToolSpec, context: CallContext, failure: Failure
    ) -> Failure:
        """Records that `tool` requests input only in `generation`, and adds the next steps."""
        context.stats.requested_input = True
        message = f"{failure.message} The tool ran up to its input request."
        # Without `result`, an MCP client also gets the next steps.
        failure = replace(failure, message=message, result=None, details=None, error_type="")
        config_step = f"set `protocol: {generation}` on the upstream."
        can_switch = self._can_switch_generation and not _has_generation_specific_output(tool)
        can_switch &= monotonic() >= self._next_switch_at
        if can_switch:
            self._generations[_get_tool_key(tool)] = generation
        if not (context.call.input and context.call.input.capabilities):
            return replace(failure, next_steps=(ELICITATION_STEP,))
        if not can_switch:
            return replace(failure, next_steps=(config_step.capitalize(),))
        step = (
            f"Call it again: until it restarts, the mesh uses the {generation} protocol for this"
            f" tool. To use it from the first call, {config_step}"
        )
        return allow_retry(replace(failure, next_steps=(step,)), context)

    def _record_missing_fallback(
        self, tool: ToolSpec, context: CallContext, failure: Failure
    ) -> Failure:
        """Later calls use the default session again, whose error names the capability."""
        if not self._fallback_tools:
            self._backends[_NO_INPUT]._sessions.drain(context.tenant)
        key = _get_tool_key(tool)
        required, self._optional_capabilities[key] = self._optional_capabilities.get(key), {}
        if not required:
            return failure
        refusal = build_capability_refusal(self._upstream, required)
        if get_required_capabilities(failure):
            return replace(failure, next_steps=refusal.next_steps)
        return apply_refusal(failure, refusal)


def _get_tool_key(tool: ToolSpec) -> tuple[str, str]:
    return tool.method, tool.upstream_name


def _has_generation_specific_output(tool: ToolSpec) -> bool:
    """A handshake-based session wraps other output in an object, unlike the listed schema."""
    schema = (tool.config.get("mcp") or {}).get("outputSchema")
    return isinstance(schema, dict) and schema.get("type") != "object"


def _build_separation_warning(upstream: str, variant: str) -> str:
    change = "narrow its `input_requests`" if variant == _NO_INPUT else f"set `protocol: {variant}`"
    return (
        f"This call ran in a second session of upstream {upstream!r}, without the state of earlier"
        f" calls. To use one session, {change}."
    )
