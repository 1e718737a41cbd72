"""Serves tools over MCP, and loads the tools of other MCP servers."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, Unpack, cast, overload

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.policy import Count, StrictStruct
from tooluniverse.authoring import declarations
from tooluniverse.authoring.classes import build_class_tool, complete_config
from tooluniverse.authoring.functions import ToolOptions, declare_function
from tooluniverse.tool_registry import register_tool
lazy from tooluniverse.smcp import SMCP
lazy from tooluniverse.universe import ToolUniverse


@overload
def remote_tool[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def remote_tool[F: Callable[..., Any]](
    *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[F], F]: ...
def remote_tool[F: Callable[..., Any]](
    function: F | None = None, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> F | Callable[[F], F]:
    """Registers a function as a tool, and returns it unchanged.

    The schema comes from its type hints, and the description from its docstring's first line.
    """

    def register_function(function: F) -> F:
        declarations.register_declaration(declare_function(function, name, options))
        return function

    return register_function if function is None else register_function(function)


class _ServerOptions(StrictStruct, frozen=True):
    server_name: str = "ToolUniverse tools"
    host: str = "localhost"
    port: int = 8000
    transport: Literal["http", "streamable-http", "stdio"] = "http"
    auto_start: bool = False
    # Tool classes are not assumed to be thread-safe.
    max_workers: Count = 1


# The servers configured by `register_mcp_tool`, by port.
_servers: dict[int, tuple[SMCP, _ServerOptions]] = {}


def register_mcp_tool[C: type](
    tool_type_name: str | None = None,
    config: JsonObject | None = None,
    mcp_config: JsonObject | None = None,
) -> Callable[[C], C]:
    """Registers a class as a local tool, and as one that `start_mcp_server` serves.

    `mcp_config` takes server_name, host, port, transport, auto_start and max_workers.
    """
    try:
        options = msgspec.convert(mcp_config or {}, _ServerOptions, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"mcp_config is not valid: {error}.") from None

    def register_class(cls: C) -> C:
        type_name = tool_type_name or cls.__name__
        description = inspect.cleandoc(cls.__doc__ or "")
        tool_config = complete_config({"description": description} | (config or {}), type_name)
        public_config = cast(JsonObject, tool_config)
        register_tool(type_name, public_config)(cls)
        if options.port not in _servers:
            _servers[options.port] = SMCP(options.server_name), options
            if options.transport != "stdio":
                declarations.server_urls.append(f"http://{options.host}:{options.port}")
        server, _ = _servers[options.port]
        settings = {"max_concurrency": options.max_workers} | public_config.get("settings", {})
        server.add(build_class_tool(cls, tool_config | {"settings": settings}))
        if options.auto_start:
            server.start(options.host, options.port)
        return cls

    return register_class


register_remote_tool = register_mcp_tool


def start_mcp_server(port: int | None = None) -> None:
    """Serves the tools registered for `port`, or for every port, until Ctrl-C."""
    servers = [server for server_port, server in _servers.items() if port in (None, server_port)]
    if not servers:
        port_suffix = "" if port is None else f" for port {port}"
        raise ConfigError(f"No tool is registered{port_suffix}. Use @register_mcp_tool first.")
    (main_server, main_options), *background_servers = servers
    try:
        for server, options in background_servers:
            server.start(options.host, options.port)
        main_server.run(main_options.transport, main_options.host, main_options.port)
    finally:
        for server, _ in background_servers:
            server.stop()


def stop_mcp_server(port: int | None = None) -> None:
    for server, options in _servers.values():
        if port in (None, options.port):
            server.stop()


def get_mcp_tool_urls() -> list[str]:
    """Returns the URLs of the HTTP servers configured by `register_mcp_tool`."""
    return list(declarations.server_urls)


def load_mcp_tools_to_tooluniverse(
    tu: ToolUniverse,
    server_urls: Iterable[str] | str | None = None,
    *,
    mcp_server_url: str | None = None,
    **options: Any,
) -> JsonObject:
    """Calls `tu.load_mcp_tools`. `mcp_server_url` adds one server to `server_urls`."""
    if mcp_server_url is not None:
        other_urls = [server_urls] if isinstance(server_urls, str) else server_urls or ()
        server_urls = [*other_urls, mcp_server_url]
    return tu.load_mcp_tools(server_urls, **options)
