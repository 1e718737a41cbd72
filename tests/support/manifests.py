"""Loads the manifests in deploy/ with Kustomize and Compose."""

import os
import secrets
import subprocess
from functools import cache

import yaml

from tests.support.processes import ROOT, find_program

DEPLOY = ROOT / "deploy"
VARIANTS = ("base", "overlays/dev", "overlays/production")
COMPONENTS = ("registry", "invoker", "bridge")
# Generated as described in docs/operating.md.
COMPOSE_SECRETS = {
    name: secrets.token_hex(32)
    for name in (
        "TOOLUNIVERSE_ADMIN_KEY",
        "TOOLUNIVERSE_MESH_KEY",
        "POSTGRES_PASSWORD",
        "VALKEY_PASSWORD",
        "GRAFANA_PASSWORD",
    )
}


@cache
def build_manifests(variant):
    command = [find_program("kustomize"), "build", DEPLOY / "kubernetes" / variant]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def get_objects(variant, kind):
    """Returns the Kubernetes objects of `kind`, keyed by name."""
    return {
        item["metadata"]["name"]: item for item in build_manifests(variant) if item["kind"] == kind
    }


def get_pod_template(variant, component):
    return get_objects(variant, "Deployment")[f"toolmesh-{component}"]["spec"]["template"]


def run_compose_config(env):
    """Runs `docker-compose config` with only the environment variables in `env`."""
    command = [
        find_program("docker-compose"),
        "--env-file",
        os.devnull,
        "config",
        "--no-env-resolution",
    ]
    return subprocess.run(command, cwd=DEPLOY, env=env, capture_output=True, text=True)
