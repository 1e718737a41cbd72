"""A real FastMCP client that answers input requests, and the journal of `eliciting_upstream`."""

import itertools
import json

import fastmcp
import httpx2
from fastmcp.client.transports import StreamableHttpTransport

# FastMCP's `mode` for each protocol generation.
CLIENT_MODES = {"handshake": "legacy", "stateless": "auto"}


class RoundRobinTransport(httpx2.AsyncHTTPTransport):
    """Sends consecutive requests to alternating loopback ports, as a load balancer does."""

    def __init__(self, ports, request_log):
        super().__init__(limits=httpx2.Limits(max_keepalive_connections=0))
        self._ports, self._request_log = itertools.cycle(ports), request_log

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=next(self._ports))
        request.headers["Host"] = request.url.netloc.decode()
        if request.method == "POST":
            self._request_log.append((request.url.port, json.loads(await request.aread())))
        return await super().handle_async_request(request)


class InteractiveClient(fastmcp.Client):
    """`respond` is an async function from an elicitation's message to its response."""

    def __init__(self, bridges, generation, key=None, respond=None, **options):
        # The message of each elicitation, and the port and JSON-RPC message of each POST.
        self.messages, self.request_log = [], []

        def create_http_client(**http_options):
            transport = RoundRobinTransport([bridge.port for bridge in bridges], self.request_log)
            return httpx2.AsyncClient(transport=transport, **{"timeout": 60} | http_options)

        async def handle_elicitation(message, *_):
            self.messages.append(message)
            return await respond(message) if respond else build_reply(message)

        super().__init__(
            StreamableHttpTransport(
                bridges[0].mcp_url, auth=key, httpx_client_factory=create_http_client
            ),
            mode=CLIENT_MODES[generation],
            elicitation_handler=handle_elicitation,
            **options,
        )

    async def call_for_text(self, tool, name):
        return (await self.call_tool(tool, {"name": name})).content[0].text


def build_reply(message):
    return f"Reply to {message}"


def read_events(journal, name):
    """Returns the side effects of the calls with the argument `name`."""
    entries = map(json.loads, journal.read_text().splitlines())
    return [event for entry_name, event in entries if entry_name == name]
