"""Starts upstreams, the mesh and its peers as processes, each with a temporary home directory."""

import asyncio
import compileall
import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.isolation import is_isolated
from benchmarks.load import CallFailedError, McpClient
from benchmarks.peers import PROXY_BIN, REFERENCE_BIN
from tests.support.mesh import start_cluster, start_tu_up
from tests.support.processes import ROOT, TU, Processes, find_free_port

PROGRAMS = Path(__file__).with_name("programs")
FASTMCP_PROXY = (PROXY_BIN / "python", PROGRAMS / "fastmcp_proxy.py")
_SOURCE_DIRECTORIES = (
    "protos",
    "mesh_core",
    "registry_service",
    "invoker_service",
    "mcp_bridge",
    "mesh_config",
    "client_sdk",
)


def compile_sources():
    """The peers have bytecode, which a checkout lacks under PYTHONDONTWRITEBYTECODE."""
    for directory in _SOURCE_DIRECTORIES:
        compileall.compile_dir(ROOT / directory, quiet=1)


@dataclass
class Server:
    label: str
    url: str
    processes: list
    prefix: str = ""  # of the first upstream's tools
    wraps_result: bool = False  # whether it wraps a tool's text in an envelope
    env: dict = field(default_factory=dict)  # connects `tu` and the SDK to this server
    service: object = None  # for the mesh: the Service or Cluster of tests.support.mesh
    key: str = ""  # the API key that its clients send

    @property
    def origin(self):
        return self.url.removesuffix("/mcp")

    @property
    def port(self):
        return int(self.origin.rpartition(":")[2])

    def wait_for_tools(self, *prefixes):
        """Waits until `tools/list` returns a tool for each of `prefixes`."""

        async def is_ready():
            try:
                async with McpClient(self.url, key=self.key) as client:
                    names = [tool["name"] for tool in await client.list_tools()]
            except CallFailedError:
                return False
            return all(any(name.startswith(prefix) for name in names) for prefix in prefixes)

        self.processes[0].wait_for(lambda: asyncio.run(is_ready()))
        return self

    def get_rss_bytes(self):
        """Returns the total resident set size of the server's processes."""
        return sum(psutil.Process(process.pid).memory_info().rss for process in self.processes)

    def build_echo_call(self, client, tool="echo", meta=None):
        """Returns a function for `generate_load` that calls `tool` and verifies the result."""
        return lambda number: client.echo(self.prefix + tool, number, meta, self.wraps_result)


class Testbed(Processes):
    """A context manager. Its methods take upstreams as in a mesh file: `{"name", "url", ...}`."""

    __test__ = False

    def __init__(self):
        temp_directory = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self.directory = Path(temp_directory.name)
        super().__init__(self.directory)
        self.enter_context(temp_directory)
        self._file_ids = itertools.count()

    def create_home(self):
        """Creates an empty home directory, and returns the environment variables that select it."""
        home = self.directory / f"home-{next(self._file_ids)}"
        home.mkdir()
        return {
            "HOME": str(home),
            "TOOLUNIVERSE_HOME": str(home / ".tooluniverse"),
            "FASTMCP_CHECK_FOR_UPDATES": "off",
        }

    def write_file(self, document, suffix=".json"):
        path = self.directory / f"file-{next(self._file_ids)}{suffix}"
        path.write_text(json.dumps(document))
        return path

    def run_command(self, *command, env):
        """Runs a command to completion in its home directory, and returns its stdout."""
        is_reference = str(command[0]).startswith(str(REFERENCE_BIN))
        assert is_isolated() or not is_reference, "call isolate_network() first"
        options = {"env": os.environ | env, "cwd": env["HOME"], "timeout": 200}
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert process.returncode == 0, (
            f"{command}:\n{process.stdout[-2000:]}{process.stderr[-2000:]}"
        )
        return process.stdout

    def read_admin_key(self, mesh):
        return Path(mesh.env["TOOLUNIVERSE_HOME"], "admin.key").read_text().strip()

    def start_upstream(self, *flags, module="benchmarks.upstream"):
        port = find_free_port()
        process = self.start(sys.executable, "-m", module, "--port", port, *flags, cwd=ROOT)
        return Server("No gateway", _build_mcp_url(port), [process.wait_for_port(port)])

    def start_mesh(self, *upstreams, flags=(), tools=(), wait=True):
        """Starts `tu up`. With `wait`, returns only once it lists each upstream's tools."""
        env = self.create_home()
        file = self.write_file({"upstreams": upstreams, "tools": tools}, ".yaml")
        up = start_tu_up(self, file, *flags, env=env)
        env |= {"TOOLUNIVERSE_MESH": up.address}
        server = Server(
            "Mesh", up.mcp_url, [up.process], _get_tool_prefix(upstreams), env=env, service=up
        )
        return _wait_for_upstreams(server, upstreams) if wait else server

    def start_cluster(self, *upstreams):
        """Starts a registry, an invoker and a bridge."""
        cluster = start_cluster(self, env=self.create_home())
        self.run_command(
            TU, "apply", self.write_file({"upstreams": upstreams}, ".yaml"), env=cluster.env
        )
        processes = [
            service.process for service in (cluster.bridge, cluster.invoker, cluster.registry)
        ]
        server = Server(
            "Mesh, 3 processes", cluster.mcp_url, processes, _get_tool_prefix(upstreams)
        )
        server.env, server.service = cluster.env, cluster
        return _wait_for_upstreams(server, upstreams)

    def start_proxy(self, *upstreams, protocol="legacy"):
        """Starts the tuned FastMCP proxy, which uses `protocol` with its upstreams."""
        port, env = find_free_port(), self.create_home()
        targets = [f"{upstream['name']}={_get_first_url(upstream)}" for upstream in upstreams]
        command = [*FASTMCP_PROXY, port, protocol, *targets]
        process = self.start(*command, env=env, cwd=env["HOME"]).wait_for_port(port)
        prefix = _get_tool_prefix(upstreams) if len(upstreams) > 1 else ""
        return Server("FastMCP proxy", _build_mcp_url(port), [process], prefix)

    def create_reference_home(self, *upstreams):
        env = self.create_home()
        for upstream in upstreams:
            connect = ["connect", _get_first_url(upstream), "--name", upstream["name"]]
            self.run_command(REFERENCE_BIN / "tu", *connect, env=env)
        return env

    def start_reference(self, *upstreams, flags=("--categories", "uniprot")):
        """Starts ToolUniverse 1.5.7's MCP server, by default with one small tool category."""
        assert is_isolated(), "call isolate_network() first"
        port, env = find_free_port(), self.create_reference_home(*upstreams)
        command = [REFERENCE_BIN / "tooluniverse-smcp", "--port", port, *flags]
        process = self.start(*command, env=env, cwd=env["HOME"]).wait_for_port(port)
        server = Server(
            "ToolUniverse", _build_mcp_url(port), [process], _get_tool_prefix(upstreams), True, env
        )
        return _wait_for_upstreams(server, upstreams)


def _build_mcp_url(port):
    return f"http://127.0.0.1:{port}/mcp"


def _get_first_url(upstream):
    return upstream.get("url") or upstream["urls"][0]


def _get_tool_prefix(upstreams):
    return upstreams[0].get("prefix", f"{upstreams[0]['name']}_") if upstreams else ""


def _wait_for_upstreams(server, upstreams):
    return server.wait_for_tools(*(_get_tool_prefix([upstream]) for upstream in upstreams))
