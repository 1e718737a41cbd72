"""The three server commands of ToolUniverse 1.5.7, for existing MCP client configs."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from mcp_bridge import BridgeOptions, claim_stdio
from mesh_core.errors import ConfigError
from mesh_core.runtime.lifecycle import ServiceRunner
from mesh_core.settings import Setting
from tooluniverse.cli.app import create_app, execute_app
from tooluniverse.cli.error_handling import run_program
from tooluniverse.cli.output import TEXT_FORMAT
from tooluniverse.cli.server import network, workspace
from tooluniverse.cli.server.flags import DrainTimeout, HttpPort
from tooluniverse.cli.terminal import print_stderr

Names = Annotated[list[str] | None, Parameter(consume_multiple=True)]
_Transport = Literal["stdio", "http"]
_Hidden = Parameter(show=False)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Flags:
    compact_mode: bool = False
    "List five meta-tools instead of every tool."
    categories: Names = None
    "Serve only these categories."
    exclude_categories: Names = None
    "Exclude these categories."
    include_tools: Names = None
    "Serve only these tools."
    exclude_tools: Names = None
    "Exclude these tools."
    tools_file: str | None = None
    "A file of the tools to serve, one name per line."
    include_tool_types: Names = None
    "Serve only tools of these types."
    exclude_tool_types: Names = None
    "Exclude tools of these types."
    tool_config_files: Names = None
    "JSON files to load, each as CATEGORY:PATH."
    workspace: str | None = None
    "A directory of tools to load."
    name: str = "tooluniverse"
    "The server's name."
    portable_schemas: bool = False
    "On stdio, rewrite schemas for model APIs that reject $ref or root unions."
    list_tools: bool = False
    "Print the tools that it would serve, and exit."
    list_categories: bool = False
    "Print the tool categories, and exit."
    # Accepted for compatibility, and ignored.
    verbose: Annotated[bool, _Hidden, Parameter(alias="-v")] = False
    no_search: Annotated[bool, _Hidden] = False
    use_global: Annotated[bool, _Hidden, Parameter(name="--global")] = False
    max_workers: Annotated[int, _Hidden] = 0
    # Accepted for compatibility, but not supported.
    hooks: Annotated[bool, _Hidden, Parameter(alias="--hooks-enabled")] = False
    hook_type: Annotated[str, _Hidden] = ""
    hook_config_file: Annotated[str, _Hidden] = ""

    def build_filters(self) -> dict[str, Any]:
        names = ["categories", "exclude_categories", "include_tools", "exclude_tools", "tools_file"]
        names += ["include_tool_types", "exclude_tool_types"]
        files = [entry.partition(":") for entry in self.tool_config_files or ()]
        if not all(category and path for category, _, path in files):
            raise ConfigError("Each --tool-config-files value must have the format CATEGORY:PATH.")
        file_paths = {category: path for category, _, path in files}
        return {n: getattr(self, n) or None for n in names} | {"tool_config_files": file_paths}


_DEFAULTS = _Flags()


# Installed scripts import these three functions by name.
def compact_stdio() -> None:
    _launch_server("tooluniverse", "stdio", always_compact=True)


def smcp() -> None:
    _launch_server("tooluniverse-smcp", "http", always_compact=False)


def smcp_stdio() -> None:
    _launch_server("tooluniverse-smcp-stdio", "stdio", always_compact=False)


def _print_tools(flags: _Flags) -> None:
    with (
        TEXT_FORMAT.open_writer() as writer,
        workspace.load_universe(flags.workspace, **flags.build_filters()) as universe,
    ):
        universe.refresh_tools()
        rows = sorted((tool["category"], tool["name"]) for tool in universe.all_tools)
        if flags.list_categories:
            counts = Counter(category for category, _ in rows)
            writer.write_table(("category", "tools"), counts.items())
        else:
            writer.write_table(("category", "name"), rows)


def _launch_server(program: str, default_transport: _Transport, *, always_compact: bool) -> None:
    app = create_app(program, help="Serve your tools over MCP.")

    @app.default
    def serve_tools(
        *,
        flags: _Flags = _DEFAULTS,
        transport: Annotated[_Transport, Parameter(help="The MCP transport.")] = default_transport,
        host: Annotated[str, Parameter(help="The address to listen on, for HTTP.")] = "127.0.0.1",
        port: HttpPort = 7000,
        drain_timeout: DrainTimeout = None,
    ) -> None:
        if flags.list_tools or flags.list_categories:
            _print_tools(flags)
            return
        if transport == "stdio":
            claim_stdio()
        else:
            network.check_ports(host, {"--port": port})
        workspace.configure_logging()
        if flags.hooks or flags.hook_type or flags.hook_config_file:
            print_stderr("Hooks are not supported, so results are returned unmodified.")
        filters = flags.build_filters()
        # Only unfiltered stdio may use TOOLUNIVERSE_MESH: a running mesh applies no filters, and an
        # HTTP server in this process would not have its API keys.
        mesh = None if transport == "stdio" and not any(filters.values()) else ""
        universe = workspace.load_universe(flags.workspace, mesh, **filters)
        runner = ServiceRunner(drain_timeout=drain_timeout)
        options = BridgeOptions(name=flags.name, compact=always_compact or flags.compact_mode)
        if transport == "stdio":
            options = replace(options, portable_schemas=flags.portable_schemas)
            runner.run(lambda: workspace.start_stdio_server(runner, universe, options))
        else:
            options = replace(options, host=host, token=Setting.API_TOKEN.read())
            runner.run(lambda: workspace.start_http_server(runner, universe, options, port))

    run_program(lambda: execute_app(app, sys.argv[1:]))
