"""Opens the backends of endpoints, and closes a removed one after its in-flight calls end."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from invoker_service.backends.base import Backend, BackendContext
from invoker_service.backends.subprocess_limit import SubprocessLimit
from invoker_service.catalog.upstream import Endpoint, Upstream
from mesh_core.auth.bootstrap_keys import read_service_token
from mesh_core.encoding.jsonio import JsonObject
lazy from mesh_core.runtime.http_client import HttpPool

OpenBackend = Callable[[BackendContext], Backend]


class BackendPool:
    def __init__(
        self,
        open_backend: OpenBackend,
        service_key: str,
        input_capabilities: JsonObject,
        on_change: Callable[[Upstream], None],
    ) -> None:
        self._open_backend, self._on_change = open_backend, on_change
        self._service_key, self._input_capabilities = service_key, input_capabilities
        self._http_pool: HttpPool | None = None
        self._subprocess_limit = SubprocessLimit()
        self._drain_tasks: dict[Endpoint, asyncio.Task[None]] = {}

    def open(self, upstream: Upstream, address: str) -> Backend:
        backend_context = BackendContext(
            upstream.spec,
            address,
            get_http_pool=self._get_http_pool,
            on_change=lambda: self._on_change(upstream),
            # The SDK has no service key, but its registry, and therefore its tunnels, are local.
            service_key=(self._service_key or read_service_token()) if upstream.spec.owner else "",
            check_state=partial(upstream.check_state, address),
            subprocess_limit=self._subprocess_limit,
            input_capabilities=self._input_capabilities,
        )
        return self._open_backend(backend_context)

    def drain(self, endpoints: Iterable[Endpoint]) -> None:
        for endpoint in endpoints:
            self._drain_tasks[endpoint] = asyncio.create_task(self._close_when_idle(endpoint))

    async def close(self, active_endpoints: Iterable[Endpoint]) -> None:
        for task in self._drain_tasks.values():
            task.cancel()
        endpoints = [*self._drain_tasks, *active_endpoints]
        for endpoint in endpoints:
            endpoint.probe.stop()
        await asyncio.gather(*(e.opened_backend.close() for e in endpoints if e.opened_backend))
        if self._http_pool:
            await self._http_pool.close()

    def _get_http_pool(self) -> HttpPool:
        self._http_pool = self._http_pool or HttpPool()
        return self._http_pool

    async def _close_when_idle(self, endpoint: Endpoint) -> None:
        endpoint.probe.stop()
        while endpoint.load.calls or (endpoint.opened_backend and endpoint.opened_backend.is_busy):
            await asyncio.sleep(0.05)
        if endpoint.opened_backend:
            await endpoint.opened_backend.close()
        del self._drain_tasks[endpoint]
