"""The invoker service. The same object runs embedded, in `tu up`, and behind gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from random import Random
from typing import Any

from invoker_service import status
from invoker_service.backends import open_backend
from invoker_service.backends.base import ALL_INPUT_CAPABILITIES, Backend, BackendContext
from invoker_service.catalog.backend_pool import BackendPool
from invoker_service.catalog.discovery import Discovery
from invoker_service.catalog.search import SearchIndex
from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_suggestions import find_undiscovered_upstreams
from invoker_service.catalog.upstream import Endpoint
from invoker_service.context import Clock
from invoker_service.detached.held_calls import HeldCalls
from invoker_service.observer import Observer
from invoker_service.pipeline.executor import CallExecutor
from invoker_service.pipeline.shared_resources import PipelineResources
from invoker_service.state import CacheStore, PolicyStores
from invoker_service.state.local import create_local_stores
from invoker_service.suspension import CallHooks, Continuation
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError
from mesh_core.interfaces.invoker import INSTRUCTIONS_METHOD, SearchResult, ToolList
from mesh_core.interfaces.registry import Registry
from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput, InputResponses
from mesh_core.model.outcome import McpResult, Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.resource_links import may_contain_link
from mesh_core.model.status import Status
from mesh_core.model.task import NO_TASK_STORE_FAILURE, TaskInfo, TaskMode
from mesh_core.runtime.thread_pool import run_on_thread
lazy from invoker_service.detached.tasks import TaskService, is_valid_submission
lazy from invoker_service.resources.handler import ResourceRouter

# Starts the type of an embedded resource, and the key `resourceUri`.
_RESOURCE_MARKER = b'"resource'
# Shorter than a bridge's timeout for the instructions request.
_FIRST_DISCOVERY_WAIT_SECONDS = 2.0


class InvokerService:
    def __init__(
        self,
        registry: Registry | None = None,
        stores: PolicyStores[CacheStore] | None = None,
        observer: Observer | None = None,
        service_key: str = "",
        default_ttl: float | None = 300.0,
        *,
        input_capabilities: JsonObject = ALL_INPUT_CAPABILITIES,
        backend_factory: Callable[[BackendContext], Backend] = open_backend,
        clock: Clock = time.monotonic,
        wall_clock: Clock = time.time,
        random: Random | None = None,
    ) -> None:
        """
        Args:
            registry: Stores the discovered manifests. To watch it, pass its changes to `apply`.
            service_key: Authenticates to the bridges' tunnels to tunnel agents.
            default_ttl: TTL in seconds, for `use_cache` on a tool with no cache policy.
            input_capabilities: The MCP client capabilities to declare in upstreams' handshakes.
        """
        self.registry = registry
        self.stores = stores or create_local_stores(clock=clock)
        self._backend_pool = BackendPool(
            backend_factory,
            service_key,
            input_capabilities,
            lambda u: self._discovery.request_refresh(u),
        )
        self.snapshot = ConfigSnapshot(self._backend_pool.open, self._on_snapshot_change, clock)
        self.apply, self.update_overlay = self.snapshot.apply, self.snapshot.update_overlay
        observer, random = observer or Observer(), random or Random()
        self.observer = observer
        self._resources = PipelineResources(
            self.stores, observer, default_ttl, self.snapshot, clock, wall_clock, random
        )
        self._discovery: Discovery = Discovery(self.snapshot, lambda: self.registry)
        self._executor = CallExecutor(self.snapshot, self._resources)
        self.held_calls = HeldCalls(self.snapshot.instance_id)
        # Set in a mesh, by `app.start_tasks`.
        self.tasks: TaskService | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_watching = False
        self._change_event = asyncio.Event()

    def start(self) -> None:
        """Starts server mode, in which background tasks keep the manifests current."""
        self._loop = asyncio.get_running_loop()
        self._is_watching = True
        self.stores.start()
        # Left to the first failure, this import would stall every call for over 100 ms.
        run_on_thread(partial(import_module, "invoker_service.policies.breaker_states"))
        self._discovery.sync_watchers()

    async def discover(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """Discovers upstreams' tools once. Returns each one's error message, or an empty string."""
        self._loop = asyncio.get_running_loop()
        upstreams = self.snapshot.upstreams
        if names is None:
            names = [n for n, u in upstreams.items() if u.should_discover]
        names = [name for name in names if name in upstreams]
        errors = await asyncio.gather(*(self._discovery.discover(upstreams[n]) for n in names))
        return dict(zip(names, errors, strict=True))

    async def invoke(self, call: Call) -> Outcome:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
        if not (call.input and call.input.state):
            if call.task_mode is TaskMode.ALWAYS:
                return await self._submit_task(call)
            can_become_task = call.task_mode is TaskMode.IF_SLOW and self.tasks
            if not (can_become_task or (call.input and self._can_request_input(call.tool))):
                return await self.run_call(call)
        return await self.held_calls.run(call, self.run_call)

    def _can_request_input(self, tool_name: str) -> bool:
        tool = self.snapshot.find_tool(tool_name)
        return tool is None or tool.upstream.spec.is_mcp

    async def _submit_task(self, call: Call) -> Outcome:
        if self.tasks is None:
            return NO_TASK_STORE_FAILURE
        tool = self.snapshot.find_tool(call.tool) or await self._wait_for_tool(call)
        if tool and call.principal.can_use(tool.spec) and await is_valid_submission(call, tool):
            return await self.tasks.submit_call(call, tool)
        # The executor repeats the failed check, and records the rejection.
        return await self._executor.run(call, tool)

    async def run_call(
        self, call: Call, hooks: CallHooks | None = None, continuation: Continuation | None = None
    ) -> Outcome:
        """Runs `call` to its end. `hooks` receive its input requests."""
        tool = self.snapshot.find_tool(call.tool) or await self._wait_for_tool(call)
        outcome = await self._executor.run(call, tool, None, hooks, continuation)
        if tool and isinstance(result := outcome.result, McpResult) and self._has_uris(result.json):
            return self._resource_router.route_links(outcome, tool, call.principal)
        return outcome

    def _has_uris(self, result: bytes) -> bool:
        """Whether a result can contain a link, or another resource URI that may collide."""
        if may_contain_link(result):
            return True
        return self.snapshot.tool_index.resource_index.can_collide and _RESOURCE_MARKER in result

    def invoke_inline(self, call: Call) -> Outcome | None:
        """Runs the call on this thread, or returns None if it may have to wait."""
        return self._executor.run_inline(call, self.snapshot.find_tool(call.tool))

    async def _wait_for_tool(self, call: Call) -> Tool | None:
        """Waits for the first discovery, for a call just after a start or a `tu connect`."""
        upstreams = find_undiscovered_upstreams(self.snapshot, call.tool, call.principal)
        tasks = [
            asyncio.ensure_future(self._discovery.discover(upstream))
            for upstream in upstreams
            # In server mode, the watcher retries a failed discovery with its own back-off.
            if upstream.discovery_error is None
            or (upstream.spec.tool_prefix and not self._is_watching)
        ]
        timeout = None if call.deadline is None else call.deadline - self._resources.clock()
        try:
            with suppress(TimeoutError):
                for completed_task in asyncio.as_completed(tasks, timeout=timeout):
                    await completed_task
                    if tool := self.snapshot.find_tool(call.tool):
                        return tool
            return None
        finally:
            for task in tasks:
                task.cancel()

    async def forward(
        self,
        method: str,
        params: JsonObject,
        principal: Principal,
        caller_input: CallerInput | None = None,
    ) -> Outcome:
        if method == INSTRUCTIONS_METHOD:
            await self._wait_for_first_discovery()
        request = Call(method, params, principal, validate=False, input=caller_input)
        if caller_input:
            return await self.held_calls.run(request, self._resource_router.forward)
        return await self._resource_router.forward(request)

    async def answer_input(
        self, state: str, responses: InputResponses, principal: Principal
    ) -> None:
        self.held_calls.answer_input(state, responses, principal)

    async def get_task(self, task_id: str, principal: Principal, *, wait: float = 0) -> TaskInfo:
        return await self._get_tasks().get_task(task_id, principal, wait=wait)

    async def list_tasks(self, principal: Principal) -> Sequence[TaskInfo]:
        return await self._get_tasks().list_tasks(principal)

    async def update_task(
        self, task_id: str, responses: InputResponses, principal: Principal
    ) -> None:
        await self._get_tasks().update_task(task_id, responses, principal)

    async def cancel_task(self, task_id: str, principal: Principal) -> None:
        await self._get_tasks().cancel_task(task_id, principal)

    def _get_tasks(self) -> TaskService:
        if self.tasks is None:
            raise NotFoundError(NO_TASK_STORE_FAILURE.text)
        return self.tasks

    async def _wait_for_first_discovery(self) -> None:
        """A client gets instructions only once, often just after it has started this process."""
        upstreams = [u for u in self.snapshot.upstreams.values() if not u.spec.owner]
        targets = [u for u in upstreams if u.needs_discovery and u.discovery_error is None]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_DISCOVERY_WAIT_SECONDS):
                await asyncio.gather(*map(self._discovery.discover, targets))

    def get_tool_list(self, principal: Principal) -> ToolList:
        index = self.snapshot.tool_index
        tools = index.list_allowed_tools(principal)
        return ToolList(index.version, index.get_configs(tools, principal))

    async def list(self, principal: Principal) -> ToolList:
        return self.get_tool_list(principal)

    def find_matches(self, query: str, principal: Principal, **options: Any) -> SearchResult:
        """The blocking form of `search`, with the same `options`."""
        return self._search_index.search(self.snapshot.tool_index, query, principal, **options)

    async def search(
        self,
        query: str,
        principal: Principal,
        *,
        limit: int = 10,
        offset: int = 0,
        categories: Sequence[str] = (),
    ) -> SearchResult:
        return await asyncio.to_thread(
            self.find_matches, query, principal, limit=limit, offset=offset, categories=categories
        )

    def get_status_snapshot(self, principal: Principal) -> Status:
        failures, health = tuple(self._executor.failures), self._executor.health
        rate_limits = self._resources.rate_limits
        return status.build_status(self.snapshot, failures, health, rate_limits, principal)

    async def get_status(self, principal: Principal) -> Status:
        return self.get_status_snapshot(principal)

    async def watch_versions(self) -> AsyncIterator[str]:
        self._loop = asyncio.get_running_loop()
        last_version = None
        while True:
            change_event = self._change_event
            if (version := self.snapshot.tool_index.version) != last_version:
                yield (last_version := version)
            await change_event.wait()

    async def close(self) -> None:
        self._is_watching = False
        for upstream in self.snapshot.list_upstreams():
            upstream.recovery_queue.is_closed = True
        if self.tasks:
            await self.tasks.runner.close()
        await self.held_calls.close()
        await self._discovery.close()
        await self._resources.single_flight.drain()
        upstreams = self.snapshot.list_upstreams()
        await self._backend_pool.close(each for u in upstreams for each in u.endpoints)
        if "_search_index" in vars(self):
            self._search_index.close()
        await self.stores.close()

    @cached_property
    def _resource_router(self) -> ResourceRouter:
        return ResourceRouter(self.snapshot, self._executor)

    @cached_property
    def _search_index(self) -> SearchIndex:
        return SearchIndex()

    def _on_snapshot_change(self, removed_endpoints: Sequence[Endpoint]) -> None:
        # Without an event loop, no backend is open and there are no listeners.
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._apply_snapshot_change, removed_endpoints)

    def _apply_snapshot_change(self, removed_endpoints: Sequence[Endpoint]) -> None:
        self._backend_pool.drain(removed_endpoints)
        self._resources.rate_limits.update_group_limits()
        if self._is_watching:
            self._discovery.sync_watchers()
        self._change_event.set()
        self._change_event = asyncio.Event()
