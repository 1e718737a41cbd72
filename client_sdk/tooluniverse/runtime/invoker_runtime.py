"""Creates the embedded invoker and the mesh client, each on first use, and closes them.

Neither survives a fork or `close`, so `InvokerRuntime` stores the overlay and rebuilds them.
"""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import cast
from weakref import WeakSet

from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.tool import ToolConfig
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.settings import set_variables
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.environment import CacheSettings
lazy from invoker_service import LocalTool
lazy from mesh_core.auth.bootstrap_keys import ADMIN_KEY
lazy from mesh_core.rpc.invoker_client import InvokerClient
lazy from mesh_core.rpc.tls import TlsConfig
lazy from tooluniverse.elicitation import ELICITATION_INPUT, ElicitationHandler
lazy from tooluniverse.runtime.embedded_invoker import EmbeddedInvoker
lazy from tooluniverse.runtime.fork_proxy import ForkedClient
lazy from tooluniverse.runtime.node_info import find_running_node

type Tools = Sequence[ToolConfig | LocalTool]
type Upstreams = Sequence[UpstreamSpec]
_EXIT_TIMEOUT_SECONDS = 10.0

_runtimes: WeakSet[InvokerRuntime] = WeakSet()
_close_futures: set[Future[None]] = set()
_has_inherited_grpc = False


class InvokerRuntime:
    def __init__(
        self,
        mesh_address: str,
        token: str,
        tls: TlsConfig | bool | None,
        elicitation_handler: ElicitationHandler | None,
    ) -> None:
        self.mesh_address = mesh_address
        self.elicitation_handler = elicitation_handler
        self.caller_input = None if elicitation_handler is None else ELICITATION_INPUT
        self.cache_settings = CacheSettings()
        self.lock = threading.RLock()
        self.token, self._tls = token, tls
        self.tools: dict[str, ToolConfig | LocalTool] = {}
        self._upstreams: dict[str, UpstreamSpec] = {}
        self._uses_registry = False
        self._embedded: EmbeddedInvoker | None = None
        # The mesh client, if already created. Creating it is slow and may fail.
        self.cached_client: Invoker | None = None
        self._admin_runtime: InvokerRuntime | None = None
        _runtimes.add(self)

    @property
    def embedded(self) -> EmbeddedInvoker | None:
        """The embedded invoker, or None while every tool is in the mesh."""
        if self._embedded is None and (self.tools or self._upstreams or not self.mesh_address):
            return self.get_embedded()
        return self._embedded

    def get_embedded(self) -> EmbeddedInvoker:
        if embedded := self._embedded:
            return embedded
        with self.lock:
            if (embedded := self._embedded) is None:
                capabilities = self.caller_input.capabilities if self.caller_input else {}
                embedded = EmbeddedInvoker(self.cache_settings, capabilities)
                embedded.apply_overlay([*self.tools.values()], [*self._upstreams.values()])
                if self._uses_registry:
                    embedded.sync_registry()
                self._embedded = embedded
            return embedded

    def get_client(self) -> Invoker:
        """Returns the mesh client. Await its methods on the background loop only."""
        if client := self.cached_client:
            return client
        with self.lock:
            client = self.cached_client = self.cached_client or self._create_client()
            return client

    def _create_client(self) -> Invoker:
        tls = self._tls
        if tls is None or tls is True:
            tls = TlsConfig.from_env() or (tls and TlsConfig())
        target = (self.mesh_address, self.token, tls or None)
        # With an async channel open, gRPC's fork handler aborts about one forked process in three.
        set_variables({"GRPC_ENABLE_FORK_SUPPORT": "0"}, overwrite=False)
        # Connects lazily, but raises `ConfigError` for an invalid address, API key or certificate.
        client = InvokerClient(*target)
        return cast(Invoker, ForkedClient(*target)) if _has_inherited_grpc else client

    def find_admin_runtime(self) -> InvokerRuntime | None:
        """Returns a runtime with the API key under which `tu run --detach` submits tasks.

        None unless this runtime has no API key, and its mesh is the data directory's `tu up`.
        """
        node = None if self.token else find_running_node()
        if not (node and node.has_address(self.mesh_address) and (token := ADMIN_KEY.read_token())):
            return None
        with self.lock:
            self._admin_runtime = self._admin_runtime or InvokerRuntime(
                node.address, token, self._tls or node.tls, self.elicitation_handler
            )
            return self._admin_runtime

    def find_local_config(self, name: str) -> ToolConfig | None:
        """Returns the config of the embedded invoker's tool that `name` resolves to."""
        tool = embedded.snapshot.find_tool(name) if (embedded := self.embedded) else None
        return tool.full_config if tool else None

    def apply_overlay(self, tools: Tools = (), upstreams: Upstreams = ()) -> None:
        """Adds or replaces `tools` and `upstreams` atomically. Raises `ConfigError`."""
        with self.lock:
            # An empty update also has an effect: it rechecks each tool's `required_api_keys`.
            if tools or upstreams or self.embedded:
                self.get_embedded().apply_overlay(tools, upstreams)
            self.tools |= {get_tool_name(tool): tool for tool in tools}
            self._upstreams |= {upstream.name: upstream for upstream in upstreams}

    def clear_overlay(self) -> None:
        with self.lock:
            if embedded := self._embedded:
                embedded.service.update_overlay(remove=self.tools, remove_upstreams=self._upstreams)
            self.tools, self._upstreams = {}, {}

    def sync_registry(self) -> str:
        """Reads the local registry, unless a mesh is configured. Returns any error message."""
        if self.mesh_address:
            return ""
        with self.lock:
            self._uses_registry = True
            return self.get_embedded().sync_registry()

    def close(self) -> Future[None] | None:
        """Starts closing sessions and subprocesses. Returns a future if the loop was started."""
        if self._admin_runtime:
            self._admin_runtime.close()
        embedded, client = self._embedded, self.cached_client
        self._embedded = self.cached_client = None
        if not (event_loop.is_started() and (embedded or client)):
            if embedded and embedded.cache.database:
                embedded.cache.database.close()
            return None

        async def close_invokers() -> None:
            for invoker in (embedded, client):
                if invoker:
                    await invoker.close()

        future = event_loop.submit_coroutine(close_invokers())
        _close_futures.add(future)
        future.add_done_callback(_close_futures.discard)
        return future

    def reset_after_fork(self) -> None:
        event_loop.inherited_objects += (self._embedded, self.cached_client)
        self._embedded = self.cached_client = None
        self.lock = threading.RLock()


def get_tool_name(tool: ToolConfig | LocalTool) -> str:
    return str((tool.config if isinstance(tool, LocalTool) else tool)["name"])


@atexit.register
def _close_runtimes() -> None:
    for runtime in list(_runtimes):
        runtime.close()
    wait(list(_close_futures), _EXIT_TIMEOUT_SECONDS)


def _reset_after_fork() -> None:
    global _has_inherited_grpc
    _has_inherited_grpc = "grpc" in sys.modules
    _close_futures.clear()
    for runtime in _runtimes:
        runtime.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
