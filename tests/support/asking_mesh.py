"""A real invoker whose scripted backend requests input, and MCP clients that can respond.

A tool's arguments are its script: `rounds` lists the input requests of each round, and the result
has the responses. The prompt `u_ask` and the resource `ask://question` have one round.
"""

import asyncio
import sys

from invoker_service.suspension import Continuation, suspend_request
from mcp_bridge.bridge import Bridge, BridgeOptions
from mesh_core.encoding import jsonio
from mesh_core.model.outcome import McpResult, Success
from mesh_core.model.upstream import Manifest
from tests.support.bridge_client import RawClient, Stream
from tests.support.simulation import SimulatedMesh

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
QUESTION = {
    "method": "elicitation/create",
    "params": {"message": "Name?", "requestedSchema": SCHEMA},
}
ROOTS_REQUEST = {"method": "roots/list"}
ACCEPT = {"action": "accept", "content": {"name": "Rosalind"}}
ROOTS = {"roots": [{"uri": "file:///data"}]}
CAPABILITIES = {"elicitation": {}, "roots": {}}
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


class AskingMesh(SimulatedMesh):
    """Its tool is `u_write`. Set `finish` to an async function to replace the final outcome."""

    def __init__(self, **spec):
        super().__init__(self._handle_request, **spec)
        self.finish, self.withdrawal, self.abandoned_count = None, None, 0
        upstream = self.service.snapshot.upstreams["u"]
        manifest = Manifest(
            upstream.spec.source,
            tools=[{"name": "write", "execution": {"taskSupport": "required"}}],
            resources=[{"uri": "ask://question", "name": "question"}],
            prompts=[{"name": "ask"}],
        )
        self.service.snapshot.set_manifest(upstream, manifest)

    async def _handle_request(self, request):
        previous = request.context.continuation
        responses = [*previous.state, previous.responses] if previous else []
        rounds = request.arguments.get("rounds", [{"q": QUESTION}])
        if len(responses) < len(rounds):
            request.context.stats.requested_input = True
            continuation = Continuation(
                "http://a", state=responses, withdrawal=self.withdrawal, abandon=self._count_abandon
            )
            return suspend_request(rounds[len(responses)], continuation)
        if self.finish:
            return await self.finish(request)
        text = jsonio.encode(responses).decode()
        block = {"type": "text", "text": text}
        result = {
            "resources/read": {"contents": [{"uri": "ask://question", "text": text}]},
            "prompts/get": {"messages": [{"role": "user", "content": block}]},
        }.get(request.tool, {"content": [block]})
        return Success(McpResult(jsonio.encode(result)))

    def _count_abandon(self):
        self.abandoned_count += 1


class CapableClient(RawClient):
    """A `RawClient` that declares `capabilities`."""

    def __init__(self, http, url, protocol, capabilities, token=None):
        super().__init__(http, url, protocol, token)
        self.capabilities = capabilities

    def build_request(self, method, params, request_id=None):
        if method == "initialize":
            params = params | {"capabilities": self.capabilities}
        elif self.protocol == "modern":
            meta = {CAPABILITIES_KEY: self.capabilities} | params.get("_meta", {})
            params = params | {"_meta": meta}
        message, headers = super().build_request(method, params, request_id)
        return message, headers | ({"Mcp-Name": params["taskId"]} if "taskId" in params else {})

    async def start_call(self, *rounds, request_id=None, **params):
        arguments = {"rounds": rounds} if rounds else {}
        params |= {"name": "u_write", "arguments": arguments}
        message, headers = self.build_request("tools/call", params, request_id)
        return Stream(await self.http.post(self.url, json=message, headers=headers))

    async def respond(self, request, **fields):
        """Returns the HTTP status."""
        message = {"jsonrpc": "2.0", "id": request["id"], **fields}
        return (await self.send(message, self.headers)).status


async def open_capable_client(bridge, protocol, capabilities=CAPABILITIES, token=None, path=""):
    return await CapableClient(bridge.http, bridge.url + path, protocol, capabilities, token).open()


async def serve_stdio(use_fast_path):
    options = BridgeOptions(fast_path=use_fast_path)
    await Bridge(AskingMesh().service, None, options).serve_stdio()


if __name__ == "__main__":
    asyncio.run(serve_stdio(sys.argv[1] == "True"))
