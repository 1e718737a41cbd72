"""Reads an upstream's manifest from its replicas. A tunnel agent's replicas may differ."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from invoker_service.catalog.upstream import Endpoint, Upstream
from invoker_service.context import CallContext, Handler
from mesh_core.errors import MeshError, UnavailableError
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason
from mesh_core.model.tool import ToolSpec, convert_mcp_to_config
from mesh_core.model.upstream import Manifest
from mesh_core.runtime.asyncio_tasks import cancel_tasks
from mesh_core.sharing.publication import extract_definition
lazy from invoker_service.backends.mcp import McpBackend

# Timeout for a tunnel agent's other replicas, after the first one has responded.
_LATE_REPLICA_TIMEOUT_SECONDS = 5.0
_REPLICA_MISMATCH_MESSAGE = "The replicas expose different tools. Stop the outdated replicas."


async def read_manifest(upstream: Upstream) -> Manifest:
    """Raises `MeshError` if no replica responds."""
    tasks = {each: asyncio.create_task(_read_replica(each)) for each in upstream.endpoints}
    try:
        first_manifest = await _wait_for_manifest(upstream, list(tasks.values()))
        if not upstream.spec.owner:
            return first_manifest
        done, _ = await asyncio.wait(tasks.values(), timeout=_LATE_REPLICA_TIMEOUT_SECONDS)
        manifests = {e: t.result() for e, t in tasks.items() if t in done and not t.exception()}
        return _select_manifest(manifests, upstream.manifest or Manifest())
    finally:
        await cancel_tasks(tasks.values())


async def _read_replica(endpoint: Endpoint) -> Manifest:
    manifest = await cast("McpBackend", endpoint.backend).read_manifest()
    endpoint.probe.is_reached = True
    endpoint.tool_definitions = {str(tool.get("name")): tool for tool in reversed(manifest.tools)}
    return manifest


async def _wait_for_manifest(upstream: Upstream, tasks: list[asyncio.Task[Manifest]]) -> Manifest:
    error: MeshError = UnavailableError(f"Upstream {upstream.spec.name!r} is offline.")
    for read_task in asyncio.as_completed(tasks):
        try:
            return await read_task
        except MeshError as read_error:
            error = read_error
    raise error


def _select_manifest(manifests: dict[Endpoint, Manifest], current: Manifest) -> Manifest:
    """Prefers a replica with every tool of `current`, so invokers converge on one manifest."""

    def has_current_tools(endpoint: Endpoint) -> bool:
        definitions = endpoint.tool_definitions or {}
        return all(definitions.get(tool.get("name", "")) == tool for tool in current.tools)

    best_replica = max(manifests, key=has_current_tools)
    manifest = manifests[best_replica]
    if all(each.tool_definitions == best_replica.tool_definitions for each in manifests):
        return manifest
    return replace(manifest, problems=[_REPLICA_MISMATCH_MESSAGE, *manifest.problems])


def can_run_tool(endpoint: Endpoint, tool_spec: ToolSpec) -> bool:
    """Returns False if `endpoint` is known to lack the tested definition of `tool_spec`."""
    if endpoint.tool_definitions is None:
        return True
    definition = endpoint.tool_definitions.get(tool_spec.upstream_name)
    config = definition and convert_mcp_to_config(definition, "", "")
    return bool(config and extract_definition(config) == extract_definition(tool_spec.config))


@dataclass(slots=True)
class DefinitionCheck:
    """Sends a published tool's call only to a replica that lists the tested definition."""

    inner: Handler
    endpoint: Endpoint
    tool_spec: ToolSpec
    upstream: Upstream

    async def __call__(self, context: CallContext) -> Outcome:
        if not self._is_verified():
            # Waiting for discovery would fail the calls that follow a restart or a relay failover.
            with suppress(MeshError):
                await _read_replica(self.endpoint)
            if not self._is_verified():
                message = f"Tool {self.tool_spec.name!r} has changed or its provider is offline."
                # If every replica has changed, neither failover nor a recovery wait can help.
                can_run = any(can_run_tool(e, self.tool_spec) for e in self.upstream.endpoints)
                fault = Fault.UNREACHABLE if can_run else Fault.REFUSED
                return Failure(Reason.UNAVAILABLE, message, fault, ("Retry later.",))
        return await self.inner(context)

    def _is_verified(self) -> bool:
        is_listed = self.endpoint.tool_definitions is not None
        return is_listed and can_run_tool(self.endpoint, self.tool_spec)
