"""The scripted MCP server's protocol logic, and the API for its tools. See `upstream`."""

import asyncio
import contextvars
import inspect
import json
from dataclasses import dataclass, field

STATELESS_VERSION = "2026-07-28"
HANDSHAKE_VERSION = "2025-11-25"
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}


@dataclass
class Result:
    """A complete MCP result for a tool to return: a dict, or bytes that are sent unchanged."""

    value: dict | bytes


def build_error_result(text, **fields):
    return Result({"content": [{"type": "text", "text": text}], "isError": True, **fields})


@dataclass
class Status(Exception):
    """Raise it to respond with an HTTP status. `body` is bytes, or an iterable of bytes."""

    code: int
    headers: dict = field(default_factory=dict)
    body: object = b""


@dataclass
class Drop(Exception):
    """Raise it to close the connection, or to exit on stdio.

    `is_mid_response` first sends a partial response.
    """

    is_mid_response: bool = False


@dataclass
class RpcError(Exception):
    """Raise it to respond with a JSON-RPC error."""

    code: int
    message: str = "scripted error"
    data: object = None


async def hang():
    await asyncio.Event().wait()


@dataclass
class Request:
    """One received message. For an HTTP GET or DELETE, `method` is the HTTP method."""

    method: str
    params: dict
    headers: object = field(default_factory=dict)
    id: object = None
    # Per-session state, for tools to use.
    state: dict = field(default_factory=dict)
    # Sends a message before the response.
    send: object = None

    @property
    def name(self):
        return self.params.get("name")

    @property
    def arguments(self):
        return self.params.get("arguments", {})

    @property
    def meta(self):
        return self.params.get("_meta", {})

    async def notify(self, method, **params):
        await self.send({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})

    async def report_progress(self, progress, **fields):
        if (token := self.meta.get("progressToken")) is not None:
            await self.notify("progress", progressToken=token, progress=progress, **fields)

    async def log(self, data, level="info"):
        await self.notify("message", level=level, data=data)

    async def request_client(self, method, **params):
        """Sends a request to the client, and returns the complete JSON-RPC response."""
        response = asyncio.get_running_loop().create_future()
        key = f"request-{id(response)}"
        self.state[key] = response
        await self.send({"jsonrpc": "2.0", "id": key, "method": method, "params": params})
        return await response


_current_request = contextvars.ContextVar("request")
current_request = _current_request.get


class ScriptedServer:
    """The server's tools, resources, prompts and request log, independent of the transport."""

    def __init__(self, *tools, protocol="modern", page_size=None, handshake_delay=0.0):
        self.protocol = protocol
        self.page_size = page_size
        self.handshake_delay = handshake_delay
        self.definitions = {}
        self.resources, self.templates, self.prompts = [], [], []
        # Maps a method to an async function from params to a result. Overrides the built-in
        # handler.
        self.handlers = {}
        self.requests = []
        self.cancelled = []
        self.handshakes = 0
        self.running = 0
        # The send function of each open notification stream.
        self.listeners = []
        self._functions = {}
        for function in tools:
            self.add_tool(function)

    @property
    def calls(self):
        return self.get_requests("tools/call")

    def get_requests(self, method):
        return [request for request in self.requests if request.method == method]

    def add_tool(self, function=None, *, name=None, idempotent=False, **definition):
        """Adds a tool; also a decorator. Other keywords are added to its MCP definition."""
        if function is None:
            return lambda f: self.add_tool(f, name=name, idempotent=idempotent, **definition)
        name = name or function.__name__
        self._functions[name] = function
        self.definitions[name] = {
            "name": name,
            "description": function.__doc__ or name,
            "inputSchema": _build_schema(function),
            **({"annotations": {"idempotentHint": True}} if idempotent else {}),
            **definition,
        }
        return function

    def remove_tool(self, name):
        del self._functions[name], self.definitions[name]

    async def notify_list_changed(self, kind="tools"):
        for send in list(self.listeners):
            await send({"jsonrpc": "2.0", "method": f"notifications/{kind}/list_changed"})

    async def receive(self, message, state, send, headers=None):
        """Returns the response bytes, or None for a non-request. Propagates `Status` and `Drop`."""
        if "method" not in message:
            if not (response := state.pop(message["id"])).cancelled():
                response.set_result(message)
            return None
        params = message.get("params", {})
        request = Request(message["method"], params, headers or {}, message.get("id"), state, send)
        self.requests.append(request)
        if request.id is not None:
            return await self._build_response(request)
        if request.method == "notifications/cancelled" and (
            task := state.get(("task", params["requestId"]))
        ):
            task.cancel()
        return None

    async def _build_response(self, request):
        _current_request.set(request)
        request.state["task", request.id] = asyncio.current_task()
        try:
            key, value = b"result", await self._dispatch_request(request)
        except RpcError as error:
            key, value = b"error", {"code": error.code, "message": error.message}
            if error.data is not None:
                value["data"] = error.data
        finally:
            request.state.pop(("task", request.id), None)
        value = value if isinstance(value, bytes) else encode_json(value)
        return b'{"jsonrpc":"2.0","id":%b,"%b":%b}' % (encode_json(request.id), key, value)

    async def _dispatch_request(self, request):
        if handler := self.handlers.get(request.method):
            return await handler(request.params)
        match request.method, self.protocol:
            case ("initialize", "legacy") | ("server/discover", "modern"):
                return await self.build_handshake_result()
            case "tools/call", _:
                return await self._call_tool(request)
            case "tools/list", _:
                return self._build_page("tools", list(self.definitions.values()), request)
            case "resources/list", _:
                return self._build_page("resources", self.resources, request)
            case "resources/templates/list", _:
                return self._build_page("resourceTemplates", self.templates, request)
            case "prompts/list", _:
                return self._build_page("prompts", self.prompts, request)
            case "subscriptions/listen", "modern":
                await request.notify("subscriptions/acknowledged", **request.params)
                await self.listen(request.send)
            case "ping" | "logging/setLevel", "legacy":
                return {}
        raise RpcError(-32601, "Method not found")

    async def listen(self, send):
        self.listeners.append(send)
        try:
            await hang()
        finally:
            self.listeners.remove(send)

    async def build_handshake_result(self):
        await asyncio.sleep(self.handshake_delay)
        self.handshakes += 1
        features = {
            "tools": True,
            "resources": self.resources or self.templates,
            "prompts": self.prompts,
        }
        capabilities = {
            kind: {"listChanged": True} for kind, is_available in features.items() if is_available
        }
        capabilities |= {"logging": {}, "completions": {}}
        if self.protocol == "modern":
            return {"supportedVersions": [STATELESS_VERSION], "capabilities": capabilities}
        info = {"name": "scripted", "version": "1"}
        return {
            "protocolVersion": HANDSHAKE_VERSION,
            "capabilities": capabilities,
            "serverInfo": info,
        }

    def _build_page(self, key, items, request):
        start = int(request.params.get("cursor", 0))
        end = start + (self.page_size or len(items))
        return {key: items[start:end], **({"nextCursor": str(end)} if end < len(items) else {})}

    async def _call_tool(self, request):
        if request.name not in self._functions:
            raise RpcError(-32602, f"Unknown tool: {request.name}")
        self.running += 1
        try:
            value = await self._functions[request.name](**request.arguments)
        except asyncio.CancelledError:
            self.cancelled.append(request)
            raise
        finally:
            self.running -= 1
        if isinstance(value, Result):
            return value.value
        text = value if isinstance(value, str) else encode_json(value).decode()
        structured_fields = {"structuredContent": value} if isinstance(value, dict) else {}
        return {"content": [{"type": "text", "text": text}], **structured_fields}


def encode_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _build_schema(function):
    parameters = inspect.signature(function).parameters.values()
    named_parameters = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    if len(named_parameters) < len(parameters):
        return {"type": "object"}
    return {
        "type": "object",
        "properties": {
            p.name: {"type": _JSON_TYPES[p.annotation]} if p.annotation in _JSON_TYPES else {}
            for p in named_parameters
        },
        "required": [p.name for p in named_parameters if p.default is p.empty],
    }
