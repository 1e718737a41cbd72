"""The invoker that runs tools in this process. Import it lazily: a mesh client may not need it."""

import asyncio
from collections.abc import Iterator, Sequence

import invoker_service
from invoker_service import InvokerService, LocalTool, Telemetry, caller_loop
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import to_plain_value
from mesh_core.model.tool import ToolConfig
from mesh_core.model.upstream import UpstreamSpec
from tooluniverse.runtime.environment import CacheSettings
lazy from mesh_config import has_local_registry, open_local_registry
lazy from registry_service import RegistryService


class EmbeddedInvoker:
    def __init__(self, settings: CacheSettings, input_capabilities: JsonObject) -> None:
        stores = invoker_service.create_local_stores(settings.path, settings.max_entries)
        self.cache = stores.cache
        # The service reads this dict at each handshake.
        self._input_capabilities = dict(input_capabilities)
        self.service = InvokerService(
            stores=stores,
            observer=Telemetry(),
            default_ttl=settings.ttl,
            input_capabilities=self._input_capabilities,
        )
        self.snapshot, self.answer_input = self.service.snapshot, self.service.answer_input
        self._registry: RegistryService | None = None
        self._revision, self._store_id = 0, ""

    async def invoke(self, call: Call, loop: asyncio.AbstractEventLoop | None = None) -> Outcome:
        """`loop` is the event loop of a caller that awaits the call. An async tool runs on it."""
        with caller_loop.set(loop):
            return await self.service.invoke(call)

    def declare_all_capabilities(self) -> None:
        """For a server, whose clients may answer any input request. Open sessions are unchanged."""
        self._input_capabilities.update(invoker_service.ALL_INPUT_CAPABILITIES)

    def apply_overlay(
        self, tools: Sequence[ToolConfig | LocalTool], upstreams: Sequence[UpstreamSpec]
    ) -> None:
        self.service.update_overlay(
            tools=[tool for tool in tools if not isinstance(tool, LocalTool)],
            local=[tool for tool in tools if isinstance(tool, LocalTool)],
            upstreams=upstreams,
        )

    def sync_registry(self) -> str:
        """Applies the local registry's changes. Returns an error message, or an empty string."""
        try:
            if self._registry is None:
                if not has_local_registry():
                    return ""
                self._registry = self.service.registry = open_local_registry()
            changes = self._registry.get_changes_since(self._revision, self._store_id)
        except MeshError as error:
            return f"The saved connections cannot be read. {error}"
        self.service.apply(changes)
        self._revision, self._store_id = changes.revision, changes.store_id
        return ""

    def find_upstreams_to_discover(self, tool_name: str) -> list[str]:
        """Returns the upstreams to query for `tool_name`. A query may start a subprocess."""
        names = []
        for upstream in invoker_service.find_candidate_upstreams(self.snapshot, tool_name, LOCAL):
            if upstream.spec.tool_prefix:
                should_discover = upstream.needs_discovery or not upstream.spec.command
            else:
                # Without a prefix it matches every misspelled name, so it is queried only once.
                should_discover = upstream.needs_discovery and upstream.discovery_error is None
            if should_discover:
                names.append(upstream.spec.name)
        return names

    def mark_reached(self, tool_name: str) -> None:
        """For a tool that responded to an earlier process: its calls then wait out an outage."""
        if tool := self.snapshot.find_tool(tool_name):
            tool.upstream.mark_reached()

    def build_lookup_failure(self, tool_name: str) -> Failure:
        return invoker_service.build_lookup_failure(self.snapshot, tool_name, LOCAL)

    def dump_cache(self, namespace: str | None) -> Iterator[JsonObject]:
        for key, data in self.cache.get_entries().items():
            tool = key.rpartition("::")[0]
            if namespace not in (None, tool):
                continue
            entry = invoker_service.deserialize_outcome(data, native=True)
            if entry and isinstance(entry.outcome, Success):
                value = to_plain_value(entry.outcome.result)
                yield {"cache_key": key, "namespace": tool, "created_at": entry.at, "value": value}

    async def close(self) -> None:
        await self.service.close()
        if self._registry:
            await self._registry.close()
