"""The package, installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
from fastmcp import Client

from tests.support.mesh import Service, get_http_status
from tests.support.processes import ROOT, find_free_port, find_program

UV = Path(sys.executable).with_name("uv")


def run_command(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_tu_up_works_from_a_base_install(tmp_path, processes, monkeypatch, source):
    if source == "wheel":
        run_command(UV, "build", "-q", "--wheel", "-o", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    else:
        find_program("git")
        requirement = f"git+{ROOT.as_uri()}"
    env = tmp_path / "env"
    run_command(UV, "venv", "-q", "-p", sys.executable, env)
    run_command(UV, "pip", "install", "-q", "-p", env, requirement)

    monkeypatch.chdir(tmp_path)
    Path("tools.py").write_text((ROOT / "examples/tools.py").read_text())
    ports = {name: find_free_port() for name in ("port", "grpc_port", "ops_port")}
    flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
    node = Service(processes, [env / "bin/tu", "up", "tools.py", *flags], {}, **ports).start()
    async with Client(node.mcp_url) as client:
        assert (await client.call_tool("analyse_dna", {"sequence": "GC"})).data["length"] == 2
    assert get_http_status(node.port, "/") in (200, 303, 307)
