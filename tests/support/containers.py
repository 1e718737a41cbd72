"""Runs the services as a manifest's containers would run, with no container engine.

Only for use inside `start_in_namespace`, where a manifest's own ports and host names are free.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.manifests import (
    COMPONENTS,
    COMPOSE_SECRETS,
    get_objects,
    get_pod_template,
    run_compose_config,
)
from tests.support.processes import ROOT, TU, find_program
from tests.support.telemetry import build_python_command

# On the namespace's loopback device, but not an address that the mesh treats as loopback.
POD_IP = "10.0.0.1"
_HOSTS = [*COMPONENTS, *(f"toolmesh-{name}" for name in COMPONENTS), "postgres", "valkey"]


def start_in_namespace(processes, directory, code):
    """Starts Python in new network and mount namespaces, with only a loopback device."""
    user_flags = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    unshare = [find_program("unshare"), "--net", "--mount", *user_flags]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system allows no private namespaces")
    lines = [f"{'127.0.0.1' if name == 'postgres' else POD_IP} {name}\n" for name in _HOSTS]
    (directory / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
    ip = find_program("ip")
    steps = f'{ip} link set lo up; {ip} addr add {POD_IP} dev lo; mount --bind "$0" /etc/hosts'
    shell = ["sh", "-ec", f'{steps}; exec "$@"', directory / "hosts"]
    return processes.start(*unshare, *shell, *build_python_command(code), cwd=ROOT)


@dataclass
class Container:
    command: list
    env: dict
    # The directory that is copied to /run.
    volumes: Path
    # Commands that exit with 0, or (port, path) pairs that return 200, when it is healthy.
    probes: list

    def build_command(self, *command):
        """Returns a command line with only the container's environment variables and volumes."""
        env = {"PATH": str(Path(TU).parent)} | self.env
        mount = 'mount -t tmpfs tmpfs /run; cp -r "$0"/. /run; exec "$@"'
        shell = ["unshare", "--mount", "sh", "-ec", mount, str(self.volumes)]
        return [*shell, "env", "-i", *(f"{k}={v}" for k, v in env.items()), *map(str, command)]


def build_kubernetes_container(variant, component, secrets, directory):
    """`secrets` maps each Secret's name to its values, or to the directory of its files."""
    pod = get_pod_template(variant, component)["spec"]
    (spec,) = pod["containers"]
    sources = {volume["name"]: volume.get("secret") for volume in pod["volumes"]}
    for mount in spec["volumeMounts"]:
        if mount["mountPath"] != "/tmp":
            path = directory / Path(mount["mountPath"]).relative_to("/run")
            path.mkdir(parents=True)
            if (source := sources[mount["name"]]) and not source.get("optional"):
                shutil.copytree(secrets[source["secretName"]], path, dirs_exist_ok=True)
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    http_gets = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    probes = [(ports[http_get["port"]], http_get["path"]) for http_get in http_gets]
    return Container(spec["command"], _build_environment(variant, spec, secrets), directory, probes)


def _build_environment(variant, spec, secrets):
    env = {}
    for source in spec["envFrom"]:
        if reference := source.get("configMapRef"):
            env |= get_objects(variant, "ConfigMap")[reference["name"]]["data"]
        else:
            env |= secrets[source["secretRef"]["name"]]
    for env_var in spec["env"]:
        match env_var:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                value = POD_IP
            case _:
                # As in the kubelet, only earlier environment variables are expanded.
                value = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], env_var["value"])
        env[env_var["name"]] = value
    return env


def load_compose_services():
    return yaml.safe_load(run_compose_config(COMPOSE_SECRETS).stdout)["services"]


def build_compose_container(component, directory):
    service = load_compose_services()[component]
    (directory / "toolmesh/home").mkdir(parents=True)
    (entrypoint,) = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    command = [*yaml.safe_load(entrypoint), *service["command"]]
    return Container(
        command, service["environment"], directory, [service["healthcheck"]["test"][1:]]
    )
