"""A mesh with a relay and tunnel agents, on the test's event loop and real sockets."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import aiohttp
from websockets.asyncio.client import connect

from invoker_service.service import InvokerService
from mcp_bridge.bridge import Bridge
from mcp_bridge.relay import Relay
from mcp_bridge.tunnel_agent.agent import TunnelAgent
from mcp_bridge.tunnel_agent.config import SharingConfig
from mesh_core.auth.api_keys import ApiKeyStore
from mesh_core.auth.authenticator import Authenticator
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import to_plain_value
from mesh_core.runtime.http_server import HttpServer
from mesh_core.sharing import publishing
from mesh_core.sharing.tunnel import SUBPROTOCOL, TUNNEL_PATH
from registry_service.service import RegistryService
from tests.support.processes import find_free_port
from tests.support.records import build_key_record, build_upstream_record, get_token
from tests.support.waiting import wait_until_async

KEYS = [
    build_key_record("admin", "admin"),
    build_key_record("service", "service"),
    build_key_record("lab", "computer"),
    build_key_record("rival", "computer"),
    build_key_record("anyone"),
    build_key_record("colleague", allow=["gpu_*"]),
    build_key_record("customer", allow=["published_*"]),
]


def build_auth_header(name):
    return {"Authorization": f"Bearer {get_token(name)}"} if name else {}


@dataclass
class RelayBridge:
    """A running bridge with its relay."""

    url: str
    relay: Relay
    server: HttpServer


@dataclass
class RunningAgent:
    """A running tunnel agent."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    messages: list = field(default_factory=list)
    task: asyncio.Task | None = None


class SharingMesh(contextlib.AsyncExitStack):
    async def __aenter__(self):
        self.registry = RegistryService()
        self.push_async_callback(self.registry.close)
        await self.registry.apply(KEYS)
        self.key_store = ApiKeyStore()
        self.invoker = InvokerService(self.registry, service_key=get_token("service"))
        self.push_async_callback(self.invoker.close)
        self.invoker.start()
        self._watchers = []
        await self._start_watcher(self.key_store.apply, self.invoker.apply)
        self.http = await self.enter_async_context(aiohttp.ClientSession())
        self.bridge = await self.add_bridge()
        self.url, self.sharing_index = self.bridge.url, self.bridge.relay.sharing_index
        return self

    async def add_bridge(self, **options):
        port, authenticator = find_free_port(), Authenticator()
        url = f"http://127.0.0.1:{port}"
        relay = Relay(self.registry, self.invoker, authenticator, advertise_url=url, **options)
        await self._start_watcher(authenticator.apply, relay.apply)
        bridge = Bridge(self.invoker, authenticator)
        bridge.mount(relay.routes)
        await self.enter_async_context(bridge.run(preload=False))
        await self.enter_async_context(relay.run())
        server = HttpServer(bridge.app, "127.0.0.1", port)
        await server.start()
        self.push_async_callback(server.stop, 0)
        return RelayBridge(url, relay, server)

    def start_agent(self, url, name="gpu", key="lab", service=None, token=""):
        running_agent = RunningAgent()
        agent = TunnelAgent(
            SharingConfig(service or self.url, name, get_token(key)), running_agent.messages.append
        )
        running_agent.task = self._start_task(agent.run(url, running_agent.stop, token))
        return running_agent

    async def share(self, upstream, name="gpu", **options):
        """Starts a tunnel agent, and waits until it is an endpoint and its tools are discovered."""
        old_endpoints = set(self.get_endpoints(name))
        running_agent = self.start_agent(upstream.url, name, **options)
        await wait_until_async(
            lambda: running_agent.task.done() or set(self.get_endpoints(name)) - old_endpoints
        )
        assert not running_agent.task.done(), running_agent.task.result()
        await wait_until_async(lambda: self.sharing_index.get_operations(name))
        return running_agent

    async def set_policy(self, **policy):
        """Sets the policy of the computer that `share` uses by default."""
        await self.apply([build_upstream_record("gpu", owner="lab", policy=policy)])

    def open_socket(self, name="gpu", key="lab", instance="one"):
        """Opens a tunnel agent's WebSocket, for a test that writes raw frames."""
        url = f"{self.url.replace('http', 'ws')}{TUNNEL_PATH}?name={name}&instance={instance}"
        return connect(
            url, subprotocols=[SUBPROTOCOL], additional_headers=build_auth_header(key), proxy=None
        )

    def get_endpoints(self, name="gpu"):
        upstream = self.invoker.snapshot.upstreams.get(name)
        return [endpoint.address for endpoint in upstream.endpoints] if upstream else []

    def get_tool_names(self, key):
        return {
            tool["name"]
            for tool in self.invoker.get_tool_list(self.key_store.get_principal(key)).tools
        }

    async def invoke(self, tool, arguments=None, key="admin", **options):
        call = Call(tool, arguments or {}, self.key_store.get_principal(key), **options)
        return await self.invoker.invoke(call)

    async def call_for_value(self, tool, arguments=None, **options):
        outcome = await self.invoke(tool, arguments, **options)
        assert isinstance(outcome, Success), outcome
        return to_plain_value(outcome.result)

    async def publish(self, tool, arguments, computer="gpu", title=""):
        publication = publishing.build_publication(self.sharing_index, computer, tool, title)
        components = {
            "index": self.sharing_index,
            "registry": self.registry,
            "invoker": self.invoker,
        }
        await publishing.publish_tool(publication, arguments, admin=LOCAL, **components)
        await self.apply()
        return publication

    async def apply(self, puts=(), deletes=()):
        """Applies a write, and waits until every watcher has reached its revision."""
        revision = (await self.registry.apply(puts, deletes)).revision
        await wait_until_async(lambda: all(w.revision >= revision for w in self._watchers))

    async def request(self, method, path, key=None, **options):
        """Returns the status code and the body, parsed if it is JSON."""
        headers = build_auth_header(key) | options.pop("headers", {})
        url = path if "://" in path else self.url + path
        async with self.http.request(method, url, headers=headers, **options) as response:
            is_json = response.content_type == "application/json"
            return response.status, await response.json() if is_json else await response.text()

    async def _start_watcher(self, *listeners):
        self._watchers.append(watcher := RegistryWatcher(self.registry, *listeners))
        self._start_task(watcher.run())
        await watcher.ready.wait()

    def _start_task(self, coroutine):
        task = asyncio.create_task(coroutine)

        async def cancel_task():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self.push_async_callback(cancel_task)
        return task
