import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from mesh_core import __version__
from mesh_core.model.policy import DEFAULT_TIMEOUT
from tests.support.manifests import (
    COMPOSE_SECRETS,
    DEPLOY,
    VARIANTS,
    get_objects,
    run_compose_config,
)
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def services():
    process = run_compose_config(COMPOSE_SECRETS)
    assert (process.returncode, process.stderr) == (0, "")
    return yaml.safe_load(process.stdout)["services"]


@pytest.mark.parametrize("missing_secret", COMPOSE_SECRETS)
def test_no_password_has_a_default(missing_secret):
    process = run_compose_config(
        {name: value for name, value in COMPOSE_SECRETS.items() if name != missing_secret}
    )
    assert process.returncode != 0
    assert missing_secret in process.stderr


def test_ports_bind_to_loopback_and_database_ports_are_unpublished(services):
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    assert "ports" not in services["postgres"] | services["valkey"]


def test_mounted_files_exist_and_prometheus_scrapes_each_service(services):
    for volume in (v for s in services.values() for v in s.get("volumes", [])):
        assert volume["type"] == "volume" or (DEPLOY / volume["source"]).exists()
    jobs = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    mesh_services = ["registry", "invoker", "bridge"]
    assert {job["job_name"]: job["dns_sd_configs"] for job in jobs} == {
        f"toolmesh-{name}": [{"names": [name], "type": "A", "port": int(port)}]
        for name in mesh_services
        for port in [services[name]["environment"]["TOOLUNIVERSE_PORT_OPS"]]
    }
    assert {services[name]["image"] for name in mesh_services} == {
        f"tooluniverse-mesh:{__version__}"
    }


def test_grace_period_exceeds_drain_timeout(services):
    for name in ("registry", "invoker", "bridge"):
        units = {"h": 3600, "m": 60, "s": 1}
        parts = re.findall(r"(\d+)([hms])", services[name]["stop_grace_period"])
        grace_period = sum(int(count) * units[unit] for count, unit in parts)
        drain_timeout = int(services[name]["environment"]["TOOLUNIVERSE_DRAIN_TIMEOUT"])
        assert DEFAULT_TIMEOUT < drain_timeout < grace_period


def test_the_image_is_built_once_and_never_pulled(services):
    assert [name for name, service in services.items() if "build" in service] == ["registry"]
    assert [services[name]["pull_policy"] for name in ("invoker", "bridge")] == ["never"] * 2


def test_no_image_has_registry_host_or_latest_tag(services):
    images = [service["image"] for service in services.values()]
    images += re.findall(r"ARG BASE=(\S+)", (DEPLOY / "Dockerfile").read_text())
    for variant in VARIANTS:
        for deployment in get_objects(variant, "Deployment").values():
            images += [c["image"] for c in deployment["spec"]["template"]["spec"]["containers"]]
    for image in images:
        assert re.fullmatch(r"([a-z]+/)?[a-z-]+:v?\d[\w.-]*", image)


@pytest.mark.slow
def test_image_build_context_can_build_wheel(tmp_path):
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", tmp_path], check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    packages = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    services = {"registry_service", "invoker_service", "mcp_bridge", "mesh_config"}
    assert packages >= {"toolmesh", "mesh_core", "tooluniverse", *services}
