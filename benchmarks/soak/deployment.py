"""One `tu up` with a tool server of every kind, and fault injection for their processes."""

import asyncio
import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import psutil

from benchmarks.load import McpClient
from benchmarks.soak.faults import RUNS_VARIABLE, SEED_VARIABLE
from tests.support.mesh import start_tu_up
from tests.support.processes import ROOT, TU, Processes, find_free_port

TIMEOUT_SECONDS = 2
# The tool name prefix of each backend.
BACKENDS = {
    "MCP over HTTP, 2026": "modern_",
    "MCP over HTTP, 2025": "legacy_",
    "MCP over old SSE": "sse_",
    "MCP on stdio": "stdio_",
    "REST": "rest_",
    "Python": "python_",
    "Tunnel to a server": "forward_",
    "Tunnel to Python": "shared_python_",
}
_SERVERS = {
    "modern-1": "modern",
    "modern-2": "modern",
    "legacy": "legacy",
    "sse": "sse",
    "rest": "rest",
    "forwarded": "legacy",
}
_SERVER_COMMAND = (sys.executable, "-m", "benchmarks.soak.servers")
_PYTHON_TOOLS = Path(__file__).with_name("python_tools.py")
_POLICIES: dict[str, dict[str, Any]] = {
    "read": {"attempt_timeout": 0.8, "hedge": True},
    "write": {"max_concurrency": 4},
    "lookup": {"cache": {"ttl": 2, "stale_if_error": 5}, "rate_limit": {"per_second": 10}},
}


class Deployment:
    def __init__(self, processes: Processes, directory: Path, seed: int) -> None:
        self.execution_log_directory = directory / "runs"
        self.execution_log_directory.mkdir()
        self.fault_counts: Counter[str] = Counter()
        self._processes, self._config_path = processes, directory / "mesh.json"
        self._env = {
            RUNS_VARIABLE: str(self.execution_log_directory),
            SEED_VARIABLE: str(seed),
            "PYTHONPATH": str(ROOT),
            # This level omits the tools' own exceptions, so any logged traceback is a mesh bug.
            "TOOLUNIVERSE_LOG_LEVEL": "warning",
        }
        self._ports = {name: find_free_port() for name in _SERVERS}
        self._commands: dict[str, tuple[tuple[object, ...], dict[str, str]]] = {}
        self.processes_by_name: dict[str, Any] = {}
        for name, kind in _SERVERS.items():
            self._start_process(name, *_SERVER_COMMAND, name, kind, self._ports[name])
        for name, port in self._ports.items():
            self.processes_by_name[name].wait_for_port(port)
        self._write_config(retries=3)
        env = self._env | {"SOAK_NAME": "python"}
        self.mesh = start_tu_up(
            processes, self._config_path, _PYTHON_TOOLS, home=directory / "home", env=env
        )
        # A shared computer's tools require an API key with a matching explicit pattern.
        rules = ("--allow=*", "--allow=forward_*", "--allow=shared_*")
        self.api_keys = [
            self._run_tu("key", "create", name, "--role=caller", *rules) for name in "ab"
        ]
        self._start_tunnel_agents()
        # The bridge imports fastmcp on its first request, which is slow on a loaded machine.
        asyncio.run(self._list_tools())

    async def inject_fault(self, random: Random) -> None:
        """Injects one random fault, and then reverts it."""
        fault = random.choice(("kill", "kill", "freeze", "reconfigure"))
        name = random.choice([*self.processes_by_name, "stdio"])
        # The Python tools' tunnel agent is checked for leaks, so it must not be killed.
        fault = "freeze" if (fault, name) == ("kill", "shared") else fault
        duration = random.uniform(0.2, 3)
        self.fault_counts[fault] += 1
        if fault == "reconfigure":
            self._write_config(retries=random.randint(2, 4))
            await asyncio.to_thread(self._run_tu, "apply", self._config_path)
            return
        targets = self._find_processes(name)
        for process in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill() if fault == "kill" else process.suspend()
        try:
            await asyncio.sleep(duration)
        finally:
            for process in targets:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
        if fault == "kill" and name in self.processes_by_name:
            self.processes_by_name[name].wait()
            command, env = self._commands[name]
            self._start_process(name, *command, **env)

    async def _list_tools(self) -> None:
        async with McpClient(self.mesh.mcp_url, key=self.api_keys[0]) as client:
            await client.list_tools()

    def _find_processes(self, name: str) -> list[psutil.Process]:
        if name == "stdio":
            return psutil.Process(self.mesh.process.pid).children()
        return [psutil.Process(self.processes_by_name[name].pid)]

    def _start_process(self, name: str, *command: object, **env: str) -> None:
        self._commands[name] = command, env
        self.processes_by_name[name] = self._processes.start(*command, env=self._env | env)

    def _start_tunnel_agents(self) -> None:
        env = self.mesh.env | {
            "TOOLUNIVERSE_SERVICE_KEY": self._run_tu("key", "create", "lab", "--role=computer"),
            "SOAK_NAME": "shared",
        }
        serve_command = (TU, "serve", "--service", self.mesh.url, "--name")
        self._start_process(
            "forward", *serve_command, "forward", "--forward", self._build_url("forwarded"), **env
        )
        self._start_process("shared", *serve_command, "shared", "--share", _PYTHON_TOOLS, **env)

    def _run_tu(self, *args: object) -> str:
        process = self.mesh.run_tu(*args)
        if process.returncode:
            raise RuntimeError(f"`tu {args[0]}` failed: {process.stderr}")
        return str(process.stdout).strip()

    def _build_url(self, name: str, path: str = "mcp") -> str:
        return f"http://127.0.0.1:{self._ports[name]}/{path}"

    def _write_config(self, retries: int) -> None:
        policy = {"timeout": TIMEOUT_SECONDS}
        # In a single tool's policy, `retries` above 0 would declare that tool repeatable.
        common_config = {"policy": policy | {"retries": retries}, "tools": _POLICIES}
        upstreams = [
            {"name": "modern", "urls": [self._build_url("modern-1"), self._build_url("modern-2")]},
            {"name": "legacy", "url": self._build_url("legacy")},
            {"name": "sse", "url": self._build_url("sse", "sse"), "transport": "sse"},
            {"name": "stdio", "command": [*_SERVER_COMMAND, "stdio", "stdio"], "env": self._env},
        ]
        tools = [
            {
                "name": f"rest_{name}",
                "type": "BaseRESTTool",
                "parameter": {"type": "object", "properties": {"call_id": {"type": "string"}}},
                "fields": {
                    "endpoint": self._build_url("rest", "{call_id}"),
                    "method": "POST" if name == "write" else "GET",
                },
                "settings": policy | tool_policy,
            }
            for name, tool_policy in _POLICIES.items()
        ]
        config = {"upstreams": [upstream | common_config for upstream in upstreams], "tools": tools}
        self._config_path.write_text(json.dumps(config))
