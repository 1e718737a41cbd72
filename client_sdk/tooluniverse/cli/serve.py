"""`tu serve`: serves Python files over HTTP or all tools on stdio, or shares an MCP server."""

import asyncio
import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from mcp_bridge import claim_stdio
from mesh_core.errors import ConfigError
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.runtime.network import is_loopback
from mesh_core.service_host import get_local_address
from mesh_core.settings import Setting
from mesh_core.telemetry import tracing
from tooluniverse.cli.server import network, workspace
from tooluniverse.cli.server.flags import DrainTimeout, HttpPort
from tooluniverse.cli.sharing_flags import DEFAULT_SHARING_FLAGS, SharingFlags
from tooluniverse.cli.terminal import format_count, print_stderr, print_stdout
lazy from invoker_service import LocalTool
lazy from invoker_service.app import create_invoker
lazy from mcp_bridge import Bridge, BridgeOptions, BridgeServer
lazy from mcp_bridge.tunnel_agent import TunnelAgent
lazy from tooluniverse.authoring.tool_discovery import load_python_files


def serve_tools(
    *files: Path,
    host: str = "127.0.0.1",
    port: HttpPort | None = None,
    name: str | None = None,
    workers: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1_000_000))] = None,
    share: bool = False,
    sharing: SharingFlags = DEFAULT_SHARING_FLAGS,
    full: bool = False,
    portable_schemas: bool = False,
    drain_timeout: DrainTimeout = None,
) -> None:
    """Serve the tools of Python files at http://127.0.0.1:8080/mcp, or with no file, all on stdio.

    Args:
        files: Python files with @remote_tool functions or registered tools.
        host: The bind address. Remote clients need TOOLUNIVERSE_API_TOKEN if set, or a private IP.
        port: The port for MCP. By default 8080, or any free port when sharing.
        name: The name of the server or the shared computer.
        workers: Maximum concurrent calls: per tool (by default 64), or in total with --forward.
        share: Also expose the tools to a mesh, over an outbound connection.
        full: On stdio, list every tool instead of the five meta-tools.
        portable_schemas: Rewrite schemas for model APIs that reject $ref or root unions.
    """
    if (sharing.forward and files) or (share and not (sharing.forward or files)):
        raise ConfigError("Share either Python files or --forward URL.")
    runner = ServiceRunner(drain_timeout=drain_timeout)
    has_listen_flags = port or host != "127.0.0.1"
    if not (files or sharing.forward):
        if has_listen_flags:
            raise ConfigError("With no file, `tu serve` uses stdio. For HTTP, run `tu up`.")
        claim_stdio()
        workspace.configure_logging()
        name, universe = name or "tooluniverse", workspace.load_universe()
        options = BridgeOptions(name=name, portable_schemas=portable_schemas, compact=not full)
        runner.run(lambda: workspace.start_stdio_server(runner, universe, options))
        return
    workspace.configure_logging()
    name = name or (files[0].stem if files else socket.gethostname())
    if sharing.forward:
        # Not an error, since ToolUniverse 1.5.7 accepts both flags with --forward.
        if has_listen_flags:
            print_stderr("Warning: --forward opens no port, so --host and --port have no effect.")
        forwarder = TunnelAgent(sharing.read_config(name), print_stderr, max_concurrency=workers)
        runner.run(lambda: _start_forwarding(runner, forwarder, sharing))
        return
    agent = TunnelAgent(sharing.read_config(name), print_stderr) if share else None
    # A shared server needs no fixed port, and an ephemeral one lets several run on one host.
    port = port or (0 if share else 8080)
    network.check_ports(host, {"--port": port})
    tools = [_limit_concurrency(tool, workers) for tool in load_python_files(files)]
    token = Setting.API_TOKEN.read()
    options = BridgeOptions(name=name, host=host, token=token, portable_schemas=portable_schemas)
    tracing.configure_tracing(name)
    runner.run(lambda: _start_server(runner, tools, options, port, agent))


def _limit_concurrency(tool: LocalTool, workers: int | None) -> LocalTool:
    settings = {"max_concurrency": workers} | (tool.config.get("settings") or {})
    return replace(tool, config=tool.config | {"settings": settings}) if workers else tool


async def _start_server(
    runner: ServiceRunner,
    tools: list[LocalTool],
    options: BridgeOptions,
    port: int,
    agent: TunnelAgent | None,
) -> None:
    invoker = create_invoker(runner)
    invoker.update_overlay(local=tools)
    allows_lan = not (options.token or is_loopback(options.host))
    bridge = Bridge(invoker, None, replace(options, private_callers=allows_lan, rest_routes=True))
    await runner.exit_stack.enter_async_context(bridge.run())
    await runner.start_server(server := BridgeServer(bridge, options.host, port))
    url = f"http://{get_local_address(options.host, server.port)}/mcp"
    print_stdout(f"Serving {format_count(len(tools), 'tool')} at {url}")
    if allows_lan:
        print_stderr(
            "Any other host with a private address can call the tools without a token. To require"
            " one, set TOOLUNIVERSE_API_TOKEN."
        )
    if agent:
        server.before_drain = _AgentTask(runner, agent, url, options.token).drain


async def _start_forwarding(runner: ServiceRunner, agent: TunnelAgent, flags: SharingFlags) -> None:
    runner.servers.append(_AgentTask(runner, agent, flags.get_forward_url(), flags.read_token()))


class _AgentTask:
    def __init__(self, runner: ServiceRunner, agent: TunnelAgent, url: str, token: str) -> None:
        self._stop = asyncio.Event()
        self._task = runner.spawn_task(agent.run(url, self._stop, token=token))

    async def drain(self) -> None:
        self._stop.set()
        await asyncio.wait([self._task])

    def abort(self) -> None:
        """Closes the tunnel. The invoker then reports that its calls may have run."""
        self._task.cancel()
