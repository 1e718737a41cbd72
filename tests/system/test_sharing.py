"""Sharing and publishing end to end, with real commands and processes."""

import asyncio
import json
import os
import pty
import select
import shlex
import signal
import stat
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import trustme

from tests.support.certificates import write_identity
from tests.support.isolation import start_isolation
from tests.support.mesh import start_cluster, start_tu_up
from tests.support.processes import ROOT, TU, Processes, find_free_port, is_listening, run_tu
from tests.support.reference_install import REFERENCE_DIRECTORY
from tests.support.upstream import STANDARD_TOOLS, MockUpstream
from tests.support.waiting import wait_until
from tooluniverse import ToolUniverse

pytestmark = pytest.mark.slow

MODEL_SOURCE = '''
from tooluniverse import remote_tool

@remote_tool
def predict(sequence: str) -> dict:
    """Scores a sequence."""
    return {"length": len(sequence)}

@remote_tool
def get_weights() -> dict:
    """Not for the public."""
    return {"secret": 1}
'''
TEST_ARGUMENTS = '{"sequence": "ACGT"}'
# The ExecStart lines that `tu service install` of release 0.1.0 wrote, with placeholders for paths.
RELEASED_EXEC_START = {
    "Recorded": '"{python}" "-P" "-m" "tooluniverse.cli.service" "run"'
    ' "{home}/services/recorded.json" "{model}" "--share" "--name=Recorded" "--service={mesh}"',
    "Forwarded": '"{python}" "-P" "-m" "tooluniverse.cli.service" "run"'
    ' "{home}/services/forwarded.json" "--forward={server}" "--name=Forwarded" "--service={mesh}"'
    ' "--allow-http" "--auth-env=TOK"',
}


def get_stdout(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def create_keys(mesh):
    """Returns a computer key and a caller's API key."""
    return (
        get_stdout(mesh.run_tu("key", "create", "lab", "--role", "computer")),
        get_stdout(mesh.run_tu("key", "create", "customer", "--allow", "published_*")),
    )


def write_model(directory):
    (directory / "model.py").write_text(MODEL_SOURCE)
    return directory / "model.py"


def publish_tool(mesh, agent, name):
    agent.wait_for(lambda: "Sharing" in agent.output)
    return get_stdout(mesh.run_tu("publish", name, "predict", "--test", TEST_ARGUMENTS))


def is_callable(discover_url, key):
    site, _, tool = discover_url.partition("/discover/")
    body = json.dumps({"tool": tool, "arguments": json.loads(TEST_ARGUMENTS)}).encode()
    request = urllib.request.Request(f"{site}/tools/call", body, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response) == {"result": {"length": 4}}
    except OSError:
        return False


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """`tu up`, with one computer that has published `predict`."""
    directory = tmp_path_factory.mktemp("mesh")
    with Processes(directory) as processes:
        node = start_tu_up(processes, home=directory / "home")
        node.computer_key, node.customer_key = create_keys(node)
        env = {"TOOLUNIVERSE_SERVICE_KEY": node.computer_key, "TU_BASE_URL": node.url}
        env["TOOLUNIVERSE_HOME"] = str(directory / "agent")
        command = ["serve", write_model(directory), "--share", "--name", "My model"]
        node.agent = processes.start(TU, *command, env=env)
        node.discover_url = publish_tool(node, node.agent, "My model")
        node.root_directory = directory
        yield node


@pytest.fixture
def server():
    with MockUpstream(*STANDARD_TOOLS) as upstream:
        yield upstream


def test_only_the_published_tool_is_connected_and_its_api_key_requires_the_service_flag(mesh):
    env = {"TU_API_KEY": mesh.customer_key}
    assert mesh.discover_url.startswith(f"{mesh.url}/discover/")

    connect_result = run_tu("connect", mesh.discover_url, env=env)
    rejected_result = run_tu("run", "remote_predict", TEST_ARGUMENTS, "--json", env=env)
    get_stdout(run_tu("connect", mesh.discover_url, "--service", mesh.url, env=env))
    result = run_tu("run", "remote_predict", TEST_ARGUMENTS, "--json", env=env)

    assert "remote_predict" in get_stdout(connect_result) and "--service" in connect_result.stderr
    assert json.loads(rejected_result.stdout)["error_details"]["details"]["reason"] == "forbidden"
    assert json.loads(get_stdout(result)) == {"length": 4}
    assert "get_weights" not in get_stdout(run_tu("export"))


def test_publishing_requires_a_passing_test_and_can_be_undone(mesh):
    result = mesh.run_tu("publish", "my_model", "get_weights", "--test", '{"x": 1')
    assert result.returncode and "JSON" in result.stderr
    result = mesh.run_tu("publish", "my_model", "predict", "--test", "{}", "--name", "other")
    assert result.returncode == 1 and "nothing was published" in result.stderr

    get_stdout(mesh.run_tu("publish", "my_model", "get_weights", "--test", "{}"))
    assert "published_get_weights" in get_stdout(
        mesh.run_tu("unpublish", "my_model", "get_weights")
    )

    rows = get_stdout(mesh.run_tu("computers")).splitlines()
    assert f"predict\tpublished_predict\tpublished\t{mesh.discover_url[-36:]}" in rows
    assert any(row.startswith("get_weights\tmy_model_get_weights\tprivate") for row in rows)


def test_the_embedded_sdk_on_the_meshs_machine_reaches_a_shared_computer(mesh):
    for tool in ("my_model_predict", "published_predict"):
        assert json.loads(get_stdout(mesh.run_tu("run", tool, TEST_ARGUMENTS, "--json"))) == {
            "length": 4
        }


def test_computer_key_is_never_stored_or_printed(mesh):
    files = [path for path in mesh.root_directory.rglob("*") if path.is_file()]

    assert mesh.agent.log in files
    assert not [path for path in files if mesh.computer_key.encode() in path.read_bytes()]


def test_doctor_checks_the_manifest_and_computer_key_and_suggests_fixes(mesh, server):
    def run_doctor(url, key):
        env = {"TOOLUNIVERSE_SERVICE_KEY": key}
        result = run_tu("doctor", "--forward", url, "--service", mesh.url, "--json", env=env)
        return result.returncode, [
            (c["ok"], c["detail"]) for c in json.loads(result.stdout)["checks"]
        ]

    code, ((manifest_ok, manifest), (key_ok, _)) = run_doctor(server.url, mesh.computer_key)
    assert (code, manifest_ok, key_ok) == (0, True, True) and "echo" in manifest

    unreachable_url = f"http://127.0.0.1:{find_free_port()}/mcp"
    code, ((manifest_ok, manifest), (key_ok, key)) = run_doctor(unreachable_url, mesh.customer_key)
    assert (code, manifest_ok, key_ok) == (1, False, False)
    assert "refused the connection" in manifest and "--role computer" in key


def test_sharing_requires_a_secure_mesh_url_and_a_computer_key(mesh, server):
    cases = {
        "--service URL": [],
        "TOOLUNIVERSE_SERVICE_KEY": ["--service", mesh.url],
        "--allow-http": ["--service", "http://mesh.invalid"],
        "--key": ["--service", mesh.url, "--key", "x"],
    }
    for expected_hint, flags in cases.items():
        result = run_tu("serve", "--forward", server.url, *flags, stdin=subprocess.DEVNULL)
        assert result.returncode == 2 and expected_hint in result.stderr, result.stderr


def test_computer_key_prompt_does_not_echo(mesh, server, processes):
    master_fd, slave_fd = pty.openpty()
    command = ["serve", "--forward", server.url, "--name", "typed", "--service", mesh.url]
    agent = processes.start(TU, *command, stdin=slave_fd)
    agent.wait_for(lambda: "Computer key:" in agent.output)

    os.write(master_fd, f"{mesh.computer_key}\n".encode())

    agent.wait_for(lambda: "Sharing 'typed'" in agent.output)
    assert not select.select([master_fd], [], [], 0)[0]
    assert agent.stop() == 0
    os.close(master_fd)
    os.close(slave_fd)


@pytest.mark.skipif(sys.platform != "linux", reason="the unit is systemd's")
def test_an_installed_service_shares_with_a_key_that_only_its_owner_can_read(
    mesh, processes, tmp_path, home
):
    recorder = tmp_path / "bin/systemctl"
    recorder.parent.mkdir()
    recorder.write_text(f'#!/bin/sh\necho "$2" >> {tmp_path}/calls; echo active\n')
    recorder.chmod(0o755)
    env = {"PATH": str(recorder.parent), "XDG_CONFIG_HOME": str(tmp_path / "config")}
    flags = [write_model(tmp_path), "--name", "Night shift", "--service", mesh.url]
    key = {"TOOLUNIVERSE_SERVICE_KEY": mesh.computer_key}

    get_stdout(run_tu("service", "install", *flags, env=env | key))

    (unit,) = (tmp_path / "config/systemd/user").iterdir()
    (secret,) = (home / "services").iterdir()
    assert mesh.computer_key not in unit.read_text()
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    command = unit.read_text().partition("ExecStart=")[2].partition("\n")[0]
    agent = processes.start(*shlex.split(command))
    agent.wait_for(lambda: "Sharing 'Night shift'" in agent.output)

    alias = Path(TU).with_name("tuplatform-service")
    status = subprocess.run([alias, "status"], env=os.environ | env, capture_output=True, text=True)
    assert get_stdout(status).startswith("night_shift\trunning")
    get_stdout(run_tu("service", "uninstall", env=env))
    assert not unit.exists() and not secret.exists()
    subcommands = (tmp_path / "calls").read_text().split()
    assert subcommands == ["daemon-reload", "enable", "restart", "is-active", "disable"]


@pytest.mark.parametrize("name", ["Recorded", "Forwarded"])
def test_a_unit_installed_by_release_0_1_0_starts_an_agent(
    mesh, server, processes, tmp_path, home, name
):
    secrets = {"PATH": "/usr/bin", "TOOLUNIVERSE_HOME": str(home)}
    secrets |= {"TOK": "tok"} if name == "Forwarded" else {}
    secrets["TOOLUNIVERSE_SERVICE_KEY"] = mesh.computer_key
    (home / "services").mkdir(parents=True)
    (home / f"services/{name.lower()}.json").write_text(json.dumps(secrets, indent=2))
    paths = {"python": sys.executable, "home": home, "model": write_model(tmp_path)}
    command = RELEASED_EXEC_START[name].format(mesh=mesh.url, server=server.url, **paths)

    agent = processes.start("env", "-i", f"HOME={tmp_path}", *shlex.split(command), cwd=tmp_path)

    agent.wait_for(lambda: f"Sharing {name!r}" in agent.output)
    tool = "recorded_predict" if name == "Recorded" else "forwarded_echo"
    wait_until(lambda: mesh.run_tu("run", tool, TEST_ARGUMENTS).returncode == 0)
    assert agent.stop() == 0


def test_forward_limits_calls_to_workers_and_warns_about_listen_flags(mesh, server, processes):
    running_counts = []

    @server.add_tool
    async def count_running():
        await asyncio.sleep(0.2)
        running_counts.append(server.running)
        return "done"

    flags = ["--name", "limited", "--service", mesh.url, "--workers", 2, "--port", find_free_port()]
    env = {"TOOLUNIVERSE_SERVICE_KEY": mesh.computer_key}
    agent = processes.start(TU, "serve", "--forward", server.url, *flags, env=env)
    agent.wait_for(lambda: "Sharing 'limited'" in agent.output)
    admin_key = (mesh.root_directory / "home/admin.key").read_text().strip()

    with ToolUniverse(mesh=mesh.address, token=admin_key) as universe:
        call = {"name": "limited_count_running", "arguments": {}}
        wait_until(lambda: universe.run_one_function(call) == "done")
        assert universe.run([call] * 6, max_workers=6) == ["done"] * 6

    assert max(running_counts) == 2
    assert "--host and --port have no effect" in agent.output


def test_isolated_tunnel_agent_survives_bridge_and_registry_failures(processes, tmp_path):
    cluster = start_cluster(processes)
    bridge, inner_port = cluster.bridge, find_free_port()
    computer_key, customer_key = create_keys(cluster)
    agent = processes.start(
        *start_isolation(processes, tmp_path, bridge.port),
        *(TU, "serve", write_model(tmp_path), "--share", "--port", inner_port),
        env={"TOOLUNIVERSE_SERVICE_KEY": computer_key, "TU_BASE_URL": bridge.url},
    )
    url = publish_tool(cluster, agent, "model")
    wait_until(lambda: is_callable(url, customer_key))
    assert not is_listening(inner_port)

    for stop_signal in (signal.SIGKILL, signal.SIGTERM):
        bridge.stop(stop_signal)
        bridge.start()
        restart_time = time.monotonic()
        wait_until(lambda: is_callable(url, customer_key))
        print(f"callable {time.monotonic() - restart_time:.2f} s after {stop_signal.name}")
        assert time.monotonic() - restart_time < 5

    cluster.registry.stop(signal.SIGKILL)
    bridge.process.wait_for(lambda: "Cannot watch the registry" in bridge.output)
    assert is_callable(url, customer_key)
    assert "Traceback" not in bridge.output + agent.output


def test_tunnel_agent_connects_over_tls_with_a_private_ca(processes, tmp_path):
    tls = write_identity(tmp_path / "tls", trustme.CA(), "localhost")
    node = start_tu_up(processes, env=tls)
    computer_key, _ = create_keys(node)
    env = {
        "TOOLUNIVERSE_SERVICE_KEY": computer_key,
        "TU_BASE_URL": f"https://localhost:{node.port}",
    }
    command = [TU, "serve", write_model(tmp_path), "--share"]

    agent_without_ca = processes.start(*command, env=env)
    agent_without_ca.wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in agent_without_ca.output)
    agent = processes.start(*command, env=env | {"SSL_CERT_FILE": tls["TOOLUNIVERSE_TLS_CA"]})

    assert publish_tool(node, agent, "model").startswith("https://")


def test_tooluniverse_1_5_7_client_calls_a_published_tool(mesh, processes, tmp_path):
    reference_bin = REFERENCE_DIRECTORY / "bin"
    if not reference_bin.exists():
        pytest.skip("ToolUniverse 1.5.7 is not installed: run `make tools`")
    sandbox_prefix = [
        *map(str, start_isolation(processes, tmp_path, mesh.port)),
        "env",
        "-u",
        "PYTHONPATH",
    ]
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    options["env"] = os.environ | {"TU_API_KEY": mesh.customer_key}
    script = f"""
import json, tooluniverse
universe = tooluniverse.ToolUniverse()
universe.load_tools(include_tools=["remote_predict"])
result = universe.run_one_function({{"name": "remote_predict", "arguments": {TEST_ARGUMENTS}}})
print(json.dumps([tooluniverse.__version__, result]))
"""
    connect_command = [
        reference_bin / "tu",
        "connect",
        mesh.discover_url[-36:],
        "--service",
        mesh.url,
    ]

    get_stdout(subprocess.run([*sandbox_prefix, *connect_command], **options))
    result = subprocess.run([*sandbox_prefix, reference_bin / "python", "-c", script], **options)

    assert json.loads(get_stdout(result).splitlines()[-1]) == ["1.5.7", {"length": 4}]


def test_tunnel_agent_needs_only_the_base_install(mesh, processes, tmp_path):
    uv, base_venv = Path(sys.executable).with_name("uv"), tmp_path / "base"
    subprocess.run([uv, "venv", "-q", "-p", sys.executable, base_venv], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", base_venv, ROOT], check=True)
    env = {"TOOLUNIVERSE_SERVICE_KEY": mesh.computer_key, "TU_BASE_URL": mesh.url}
    command = [base_venv / "bin/tu", "serve", write_model(tmp_path), "--share", "--name", "base"]

    url = publish_tool(mesh, processes.start(*command, env=env, cwd=tmp_path), "base")

    wait_until(lambda: is_callable(url, mesh.customer_key))
