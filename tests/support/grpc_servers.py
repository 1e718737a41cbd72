"""An in-process registry and invokers behind real gRPC servers."""

import asyncio
import contextlib
from dataclasses import dataclass

from invoker_service.rpc.servicer import add_invoker
from invoker_service.service import InvokerService
from mesh_core.auth.api_keys import ApiKeyStore
from mesh_core.auth.authenticator import Authenticator
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.invoker_client import InvokerClient
from mesh_core.rpc.registry_client import RegistryClient
from mesh_core.rpc.replica_set import join_address
from mesh_core.rpc.server import RpcServer
from registry_service.rpc import add_registry
from registry_service.service import RegistryService
from tests.support.processes import find_free_port
from tests.support.records import build_key_record, get_token
from tests.support.waiting import wait_until_async


@dataclass
class Node:
    server: RpcServer
    invoker: InvokerService
    key_store: ApiKeyStore
    watcher: RegistryWatcher

    @property
    def address(self):
        return join_address(self.server.host, self.server.port)

    @property
    def calls(self):
        """The number of calls that the invoker has completed."""
        return sum(upstream.calls for upstream in self.invoker.get_status_snapshot(LOCAL).upstreams)


class GrpcMesh(contextlib.AsyncExitStack):
    """One registry with the API keys `admin` and `service`, and any number of nodes."""

    def __init__(self, database=None):
        super().__init__()
        self.registry = RegistryService(database)
        self.nodes = []

    async def __aenter__(self):
        self.push_async_callback(self.registry.close)
        await self.registry.apply(
            [build_key_record("admin", "admin"), build_key_record("service", "service")]
        )
        return self

    async def start_node(self, host="127.0.0.1", port=None, tls=None, *, expose_tools=True):
        invoker, authenticator = InvokerService(), Authenticator()
        listeners = [authenticator.apply, invoker.apply] if expose_tools else [authenticator.apply]
        watcher = RegistryWatcher(self.registry, *listeners)
        self.push_async_callback(invoker.close)
        self.callback(asyncio.create_task(watcher.run()).cancel)
        await watcher.ready.wait()
        await invoker.discover()
        server = RpcServer(host, port or find_free_port(), tls)
        add_registry(server, self.registry, authenticator)
        add_invoker(server, invoker, authenticator)
        await server.start()
        self.push_async_callback(server.stop, 0)
        self.nodes.append(Node(server, invoker, authenticator.key_store, watcher))
        return self.nodes[-1]

    async def apply(self, *puts, deletes=()):
        """Applies a write, and waits until every node has received it."""
        revision = (await self.registry.apply(puts, deletes)).revision
        await wait_until_async(
            lambda: all(node.watcher.revision >= revision for node in self.nodes)
        )

    def create_registry_client(self, name="admin", address=None, **options):
        return self._create_client(RegistryClient, name, address, options)

    def create_invoker_client(self, name="admin", address=None, **options):
        return self._create_client(InvokerClient, name, address, options)

    def _create_client(self, client_type, name, address, options):
        address = address or ",".join(node.address for node in self.nodes)
        client = client_type(address, get_token(name) if name else "", **options)
        self.push_async_callback(client.close)
        return client
