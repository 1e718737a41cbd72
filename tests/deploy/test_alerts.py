import re
import subprocess
from pathlib import Path

import yaml

import invoker_service.telemetry  # noqa: F401 - defines the invoker's metrics
from mesh_core.telemetry.metrics import METRICS, Counter
from tests.support.manifests import DEPLOY, get_objects
from tests.support.processes import ROOT, find_program

RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}
CASES = Path(__file__).with_name("alert_cases.yaml")


def run_promtool(*args):
    process = subprocess.run([find_program("promtool"), *args], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_promtool_accepts_the_config_and_its_rules():
    run_promtool("check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml")


def test_each_alert_fires_only_when_its_condition_is_met():
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == set(ALERTS)
    run_promtool("test", "rules", CASES)


def test_alerts_use_only_metrics_that_exist():
    names = {f"toolmesh_{m.name}" + "_total" * isinstance(m, Counter) for m in METRICS}
    for rule in ALERTS.values():
        assert set(re.findall(r"toolmesh_\w+", rule["expr"])) <= names


def test_each_alert_links_to_its_own_runbook_entry():
    entries = re.findall(r"^### (Toolmesh\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert entries == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_generated_kubernetes_rules_are_up_to_date():
    assert get_objects("overlays/production", "PrometheusRule")["toolmesh"]["spec"] == RULES
