"""Records what a release stores. Run it once for each release, and commit the new directory.

    .venv/bin/python -m tests.compatibility.write_fixtures PATH_OF_THE_RELEASES_VENV

It writes `releases/VERSION/`. Its API keys are generated for the fixture and valid only in it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.compatibility import dumps, scenario
from tests.compatibility.scenario import INPUTS
from tests.support.mesh import Service
from tests.support.postgres import Postgres
from tests.support.processes import Processes, find_free_port
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until

KEY_FLAGS = {
    "agent": [],
    "limited": ["--allow", "shop_*", "--deny", "*_order", "--quota", "100"],
    "retired": [],
    "operator": ["--role", "admin"],
    "lab": ["--role", "computer"],
}


class Release:
    def __init__(self, venv, processes, directory):
        self._bin, self._processes, self._directory = venv / "bin", processes, directory
        self.env = scenario.build_environment(directory)
        self.home = Path(self.env["TOOLUNIVERSE_HOME"])

    def run_program(self, name, *args, **env):
        # From the repository's root, Python would import the checkout instead of the release.
        options = {"cwd": self._directory, "env": os.environ | self.env | env, "text": True}
        return subprocess.check_output([self._bin / name, *args], **options).strip()

    def start_service(self, *args, port_names):
        ports = {name: find_free_port() for name in (*port_names, "ops_port")}
        flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
        command = [self._bin / "tu", *args, *flags]
        return Service(self._processes, command, self.env, **ports).start()

    def share_tools(self, mesh, token):
        command = [self._bin / "tu", "serve", INPUTS / "python_tools.py", "--share", "--name=gpu"]
        flags = [f"--service={mesh.url}", f"--port={find_free_port()}"]
        self._processes.start(*command, *flags, env=self.env | {"TOOLUNIVERSE_SERVICE_KEY": token})


def run_mesh(release, database_flags=(), redis_flags=()):
    """Stores every kind of record, and returns what a later release is expected to read."""
    flags = [INPUTS / "mesh.yaml", *database_flags, *redis_flags]
    mesh = release.start_service("up", *flags, port_names=("port", "grpc_port"))

    def run_tu(*args):
        return release.run_program("tu", *args, TOOLUNIVERSE_MESH=mesh.address)

    tokens = {name: run_tu("key", "create", name, *flags) for name, flags in KEY_FLAGS.items()}
    run_tu("key", "revoke", "retired")
    release.share_tools(mesh, tokens["lab"])
    wait_until(lambda: "fold" in run_tu("computers", "--raw"))
    run_tu("publish", "gpu", "fold", "--test", '{"sequence": "ACGT"}')
    results = {
        tool: scenario.call_over_mcp(mesh, tokens["agent"], tool, **meta)
        for tool, meta in scenario.MCP_CALLS.items()
    }
    tools = json.loads(run_tu("list", "--mode=names", "--raw"))["tools"]
    # SIGKILL during a call leaves a pending idempotency record, and a tunnel agent's lease.
    with ThreadPoolExecutor() as pool:
        pool.submit(scenario.call_over_mcp, mesh, tokens["agent"], "shop_hang", idempotencyKey="1")
        wait_until(Path(release.env["FIXTURE_MARKER_FILE"]).exists)
        mesh.stop(signal.SIGKILL)
    registry = release.start_service("registry", *database_flags, port_names=("grpc_port",))
    release.run_program("tu", "apply", INPUTS / "offline.yaml", TOOLUNIVERSE_MESH=registry.address)
    exported_yaml = release.run_program("tu", "export", TOOLUNIVERSE_MESH=registry.address)
    registry.stop()
    return {"tokens": tokens, "mcp_results": results, "tools": tools, "export": exported_yaml}


def write_single_node(release):
    release.run_program("tu", "apply", INPUTS / "mesh.yaml")
    results = json.loads(release.run_program("python", "-c", scenario.EMBEDDED_PROGRAM))
    assert all("nonce" in result for result in results.values()), results
    return run_mesh(release) | {"embedded_results": results}


def write_cluster(release, output_directory, processes):
    with Postgres() as postgres:
        database, redis = postgres.create_database(), RedisServer(processes)
        expected = run_mesh(release, ["--database", database], ["--redis", redis.url])
        dumps.dump_postgres(database, output_directory / "postgres.sql")
    dumps.dump_redis(redis.url, output_directory / "redis.jsonl")
    return expected


@contextlib.contextmanager
def open_release(venv):
    with tempfile.TemporaryDirectory() as name, Processes(Path(name)) as processes:
        yield Release(venv, processes, Path(name)), processes


def main():
    venv = Path(sys.argv[1]).absolute()
    for topology in ("single_node", "cluster"):
        with open_release(venv) as (release, processes):
            version = release.run_program("tu", "--version").split()[-1]
            output_directory = Path(__file__).with_name("releases") / version / topology
            output_directory.mkdir(parents=True)
            if topology == "cluster":
                expected = write_cluster(release, output_directory, processes)
            else:
                expected = write_single_node(release)
            dumps.dump_data_directory(release.home, output_directory / "home")
        text = json.dumps(expected | {"written_at": time.time()}, indent=2)
        (output_directory / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
