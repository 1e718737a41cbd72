"""Executes one request: authorizes it, runs its policy chain, and records the outcome."""

import asyncio
import logging
from collections import deque
from functools import partial

from msgspec.structs import replace

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_suggestions import build_lookup_failure
from invoker_service.context import CallContext
from invoker_service.health.monitor import HealthMonitor
from invoker_service.pipeline.builder import PolicyChain
from invoker_service.pipeline.shared_resources import PipelineResources
from invoker_service.policies.idempotency import preserve_unknown_outcome
from invoker_service.schemas.arguments import parse_arguments
from invoker_service.stage import Stage
from invoker_service.suspension import CallHooks, Continuation
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason
from mesh_core.model.status import FailedCall
from mesh_core.runtime.thread_pool import run_on_thread

log = logging.getLogger(__name__)

_MAX_RECENT_FAILURES = 50
_MAX_ON_LOOP_BYTES = 64 * 1024


class CallExecutor:
    def __init__(self, snapshot: ConfigSnapshot, resources: PipelineResources) -> None:
        self._snapshot = snapshot
        self._resources = resources
        # Each thread competes with the event loop for the interpreter lock.
        self._validation_semaphore = asyncio.Semaphore(2)
        # Newest first, each with its caller's id.
        self.failures: deque[tuple[str, FailedCall]] = deque(maxlen=_MAX_RECENT_FAILURES)
        self.health = HealthMonitor(resources.clock)

    async def run(
        self,
        call: Call,
        tool: Tool | None,
        rejection: Failure | None = None,
        hooks: CallHooks | None = None,
        continuation: Continuation | None = None,
    ) -> Outcome:
        """Without a `tool`, records and returns `rejection`, by default `unknown_tool`."""
        context = self._create_context(call, tool)
        if hooks:
            context = replace(context, hooks=hooks, continuation=continuation)
        outcome: Outcome | None = None
        with self._resources.observer.open_call_scope(call):
            try:
                if not tool or not _is_authorized(call, tool):
                    outcome = rejection or self._build_rejection(call, tool)
                elif isinstance(arguments := await self._validate(call, tool), Failure):
                    outcome = arguments
                else:
                    context = replace(context, arguments=arguments)
                    outcome = await (tool.chain or self._build_chain(tool))(context)
            except Exception as error:  # noqa: BLE001 - an error must not affect other calls
                outcome = _build_exception_failure(context, error)
            finally:
                self._record_outcome(context, tool, outcome)
        return _annotate_outcome(context, tool, outcome)

    def run_inline(self, call: Call, tool: Tool | None) -> Outcome | None:
        """Runs the call on this thread, or returns None if it needs the event loop."""
        if not (tool and tool.blocking and _is_authorized(call, tool)):
            return None
        try:
            chain = tool.chain or self._build_chain(tool)
        except ConfigError:
            return None  # `run` reports it.
        if not chain.can_run_inline(call):
            return None
        context = self._create_context(call, tool)
        outcome: Outcome | None = None
        with self._resources.observer.open_call_scope(call):
            try:
                if isinstance(arguments := _validate_arguments(call, tool), Failure):
                    outcome = arguments
                else:
                    context = replace(context, arguments=arguments)
                    outcome = chain.run_inline(context)
            except Exception as error:  # noqa: BLE001 - as in `run`
                outcome = _build_exception_failure(context, error)
            finally:
                self._record_outcome(context, tool, outcome)
        return _annotate_outcome(context, tool, outcome)

    def _create_context(self, call: Call, tool: Tool | None) -> CallContext:
        tenant = tool.upstream.spec.get_tenant(call.principal) if tool else ""
        repeatable = tool is not None and tool.repeatable
        return CallContext(call, {}, tenant, repeatable, self._resources.clock())

    def _build_rejection(self, call: Call, tool: Tool | None) -> Failure:
        # Do not reveal that a private tool exists.
        if tool is None or tool.spec.private_prefix:
            return build_lookup_failure(self._snapshot, call.tool, call.principal)
        return Failure(
            Reason.FORBIDDEN,
            f"The API key {call.principal.name!r} may not use {tool.spec.name!r}.",
            next_steps=("Request an API key that allows this tool from an admin.",),
        )

    def _build_chain(self, tool: Tool) -> Stage:
        tool.chain = PolicyChain(tool, self._resources).build()
        return tool.chain

    async def _validate(self, call: Call, tool: Tool) -> JsonObject | Failure:
        if not isinstance(call.arguments, bytes) or len(call.arguments) <= _MAX_ON_LOOP_BYTES:
            return _validate_arguments(call, tool)
        # Coercion and error reports walk the arguments in Python, which would block the loop.
        timeout = None if call.deadline is None else call.deadline - self._resources.clock()
        try:
            async with asyncio.timeout(timeout), self._validation_semaphore:
                validate = partial(_validate_arguments, call, tool)
                return await asyncio.wrap_future(run_on_thread(validate))
        except TimeoutError:
            message = f"The deadline expired while validating the arguments for {call.tool!r}."
            return Failure(Reason.DEADLINE_EXCEEDED, message, next_steps=("Increase the timeout.",))

    def _record_outcome(
        self, context: CallContext, tool: Tool | None, outcome: Outcome | None
    ) -> None:
        now = self._resources.clock()
        seconds = now - context.started_at - context.stats.input_seconds
        self._resources.observer.on_call_end(context, tool.spec if tool else None, outcome, seconds)
        # A successful resource read does not show that tools work, nor a failed one the opposite.
        if tool and tool.is_tool_call:
            self.health.record_call(tool.upstream, context, outcome, now)
        if tool is None or outcome is None:
            return
        spec, principal = tool.spec, context.call.principal
        tool.upstream.record_call(seconds, failed=isinstance(outcome, Failure))
        # Callers can read their own failures, so those of tools hidden from them are omitted.
        if isinstance(outcome, Failure) and _is_authorized(context.call, tool):
            timestamp, message = self._resources.wall_clock(), outcome.message[:500]
            failed_call = FailedCall(timestamp, spec.name, spec.upstream, outcome.reason, message)
            self.failures.appendleft((principal.id, failed_call))


def _is_authorized(call: Call, tool: Tool) -> bool:
    # Other requests are authorized while their URI or prompt name is resolved.
    return not tool.is_tool_call or call.principal.can_use(tool.spec)


def _validate_arguments(call: Call, tool: Tool) -> JsonObject | Failure:
    arguments = parse_arguments(tool.spec.name, call.arguments, as_json=tool.local is None)
    if call.validate and not isinstance(arguments, Failure):
        return tool.argument_validator(arguments)
    return arguments


def _annotate_outcome(context: CallContext, tool: Tool | None, outcome: Outcome) -> Outcome:
    if context.call.may_have_run and isinstance(outcome, Failure):
        can_run = tool and tool.repeatable and _is_authorized(context.call, tool)
        if not can_run:
            outcome = preserve_unknown_outcome(context, outcome)
    if tool and (tracker := tool.upstream.caller_state).resets and tool.is_tool_call:
        outcome = tracker.annotate_outcome(context, outcome, stateful=tool.stateful)
    if isinstance(outcome, Failure) or context.call.explain or context.stats.cache == "stale":
        return replace(outcome, report=context.stats.to_report())
    return outcome


def _build_exception_failure(context: CallContext, error: Exception) -> Failure:
    tool = context.call.tool
    if isinstance(error, ConfigError):
        return Failure(
            Reason.TOOL_ERROR,
            f"Tool {tool!r} cannot be called. {error}",
            next_steps=("Correct the tool's config.",),
            error_type="ToolConfigError",
        )
    log.error("A call to %r failed with an internal error.", tool, exc_info=error)
    return Failure(
        Reason.OUTCOME_UNKNOWN if context.stats.possible_executions else Reason.UNAVAILABLE,
        f"The call to {tool!r} failed with an internal error ({type(error).__name__}).",
        next_steps=("See the invoker's log.",),
    )
