"""Each service starts and works with the exact command and environment of its manifest."""

import subprocess
from pathlib import Path

import psycopg
import pytest
import trustme

from tests.support import containers
from tests.support.certificates import write_identity
from tests.support.manifests import COMPONENTS, COMPOSE_SECRETS
from tests.support.mesh import get_http_status
from tests.support.postgres import Postgres
from tests.support.processes import TU, Processes, find_program
from tests.support.traffic import call_tool
from tests.support.upstream import MockUpstream, whoami
from tests.support.waiting import wait_until

MCP_URL = "http://127.0.0.1:8080/mcp"
CA = trustme.CA()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("variant", ["compose", "overlays/dev", "overlays/production"])
def test_services_run_with_their_manifest_commands(processes, tmp_path, variant):
    for program_name in ("kustomize", "docker-compose", "initdb", "redis-server"):
        find_program(program_name)
    module = "tests.system.cluster.test_manifests"
    code = (
        f"from {module} import deploy_variant;"
        f" deploy_variant({variant!r}, {str(tmp_path / 'inside')!r})"
    )
    process = containers.start_in_namespace(processes, tmp_path, code)
    assert process.wait(280) == 0, process.output[-6000:]


def deploy_variant(variant, directory):
    (directory := Path(directory)).mkdir()
    postgres = Postgres()
    postgres.port = 5432
    with postgres, Processes(directory) as processes, MockUpstream(whoami) as upstream:
        start_stores(postgres, processes, directory)
        pods = {name: build_container(variant, name, directory / name) for name in COMPONENTS}
        # Reverse dependency order, since a cluster guarantees no startup order.
        pod_processes = {
            name: processes.start(*pods[name].build_command(*pods[name].command))
            for name in COMPONENTS[::-1]
        }
        for name, pod in pods.items():
            pod_processes[name].wait_for(
                lambda pod=pod: all(is_probe_passing(pod, p) for p in pod.probes)
            )
        exercise_cluster(pods["registry"], processes, upstream)
        for process in pod_processes.values():
            process.terminate()
        assert [process.wait(60) for process in pod_processes.values()] == [0, 0, 0]


def start_stores(postgres, processes, directory):
    """Starts the stores with the Compose settings, which also match the Secrets below."""
    services = containers.load_compose_services()
    user, password = (
        services["postgres"]["environment"][f"POSTGRES_{k}"] for k in ("USER", "PASSWORD")
    )
    with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
        connection.execute(f"CREATE USER {user} PASSWORD '{password}'")
        connection.execute(f"CREATE DATABASE {user} OWNER {user}")
    flags = services["valkey"]["command"][1:]
    processes.start(find_program("redis-server"), *flags, cwd=directory).wait_for_port(6379)


def build_container(variant, component, directory):
    if variant == "compose":
        pod = containers.build_compose_container(component, directory)
        # Simulates upstreams.env.
        pod.env |= {"UPSTREAM_TOKEN": "for-the-upstream"} if component == "invoker" else {}
        return pod
    # The Secrets that docs/operating.md describes.
    compose_secrets, tls = COMPOSE_SECRETS, directory / "secret"
    write_identity(tls, CA, "toolmesh-registry", "toolmesh-invoker")
    secrets = {
        "toolmesh-keys": {
            "admin": compose_secrets["TOOLUNIVERSE_ADMIN_KEY"],
            "service": compose_secrets["TOOLUNIVERSE_MESH_KEY"],
        },
        "toolmesh-stores": {
            "database": f"postgresql://toolmesh:{compose_secrets['POSTGRES_PASSWORD']}@postgres/toolmesh",
            "redis": f"redis://:{compose_secrets['VALKEY_PASSWORD']}@valkey:6379",
        },
        "toolmesh-tls": tls,
        "toolmesh-upstreams": {"UPSTREAM_TOKEN": "for-the-upstream"},
    }
    return containers.build_kubernetes_container(variant, component, secrets, directory / "run")


def is_probe_passing(pod, probe):
    if isinstance(probe, tuple):
        return get_http_status(*probe) == 200
    return subprocess.run(pod.build_command(*probe), capture_output=True).returncode == 0


def exercise_cluster(registry, processes, upstream):
    """Runs the steps of docs/operating.md, then shares a computer through the bridge's pod IP."""

    def run_admin_command(*args, stdin=""):
        result = subprocess.run(
            registry.build_command("tu", *args), input=stdin, capture_output=True, text=True
        )
        assert result.returncode == 0, (args, result.stdout, result.stderr)
        return result.stdout.strip()

    config = f"upstreams: [{{name: up, url: '{upstream.url}', auth_env: UPSTREAM_TOKEN}}]"
    run_admin_command("apply", "/dev/stdin", stdin=config)
    key = run_admin_command(
        "key", "create", "agent", "--role", "caller", "--allow", "up_*", "--allow", "lab_*"
    )
    wait_until(lambda: call_tool(MCP_URL, key, "up_whoami", {}).outcome == "ok")
    # The idempotency key makes the call use Redis too.
    response = call_tool(MCP_URL, key, "up_whoami", {}, idempotencyKey="once")
    assert "Bearer for-the-upstream" in response.text, response
    assert call_tool(MCP_URL, None, "up_whoami", {}).outcome == "HTTP 401"
    assert "up" in run_admin_command("status")

    env = {
        "TOOLUNIVERSE_SERVICE_KEY": run_admin_command("key", "create", "pc", "--role", "computer")
    }
    share_flags = [
        "--forward",
        upstream.url,
        "--name",
        "lab",
        "--service",
        MCP_URL.removesuffix("/mcp"),
    ]
    agent = processes.start(TU, "serve", *share_flags, env=env)
    agent.wait_for(lambda: call_tool(MCP_URL, key, "lab_whoami", {}).outcome == "ok")
