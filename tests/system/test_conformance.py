"""Runs the official MCP conformance suite against `tu up` with mock upstreams."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.bridge_client import wait_until_listed
from tests.support.conformance.content import add_content_fixtures
from tests.support.conformance.input_required import add_input_required_fixtures
from tests.support.conformance.server_requests import add_server_request_fixtures
from tests.support.conformance.tasks import add_task_fixtures
from tests.support.mesh import start_tu_up
from tests.support.npm_packages import build_node_command
from tests.support.processes import ROOT
from tests.support.upstream import MockUpstream
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Scenarios that need features the mesh lacks. See docs/mcp-clients.md.
EXPECTED_FAILURES = {"server-sse-polling"}
# The suite skips this scenario for every server.
SKIPPED_SCENARIOS = {"tasks-status-notifications"}
# The suite accepts any text from these tools, even an error, so the upstream's calls are checked.
REQUIRED_TOOL_CALLS = {"test_simple_text", "test_error_handling", "test_tool_with_progress"}
ACTIVE_STATUSES = {"working", "input_required"}
REQUIRED_SCENARIOS = {
    "tools-list",
    "tools-call-mixed-content",
    "json-schema-2020-12",
    "resources-templates-read",
    "prompts-get-with-args",
    "dns-rebinding-protection",
}


def run_suite(url, revision, output_directory):
    """Returns the checks of each scenario, by scenario name."""
    command = [
        *build_node_command("conformance"),
        "server",
        "--url",
        url,
        "--requirements",
        revision,
    ]
    subprocess.run([*command, "-o", output_directory], capture_output=True, timeout=500)
    return {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: json.loads(
            path.read_text()
        )
        for path in output_directory.glob("*/checks.json")
    }


@pytest.fixture
def upstream():
    with MockUpstream() as upstream:
        add_content_fixtures(upstream)
        yield upstream


@pytest.fixture
def check_revision(processes, tmp_path, upstream):
    build_node_command("conformance")

    def check_revision(revision, tools_by_url, policies=None):
        """Returns the names of the scenarios that passed. `tools_by_url` has a tool of each."""
        specs = [
            {"name": f"fixture{index}", "url": url, "prefix": ""}
            for index, url in enumerate(tools_by_url)
        ]
        specs[0]["tools"] = policies or {}
        (tmp_path / "mesh.yaml").write_text(yaml.safe_dump({"upstreams": specs}))
        node = start_tu_up(processes, tmp_path / "mesh.yaml")
        for tool in tools_by_url.values():
            wait_until_listed(node.mcp_url, tool)
        scenarios = run_suite(node.mcp_url, revision, tmp_path / "results")

        failures = {
            (name, check["id"]): check.get("errorMessage")
            for name, checks in scenarios.items()
            for check in checks
            if check["status"] in ("FAILURE", "WARNING") and name not in EXPECTED_FAILURES
        }
        passed_scenarios = {
            name
            for name, checks in scenarios.items()
            if any(check["status"] == "SUCCESS" for check in checks)
        }
        assert failures == {}
        assert passed_scenarios >= REQUIRED_SCENARIOS
        assert passed_scenarios >= scenarios.keys() - EXPECTED_FAILURES - SKIPPED_SCENARIOS
        assert {call.name for call in upstream.calls} >= REQUIRED_TOOL_CALLS
        return passed_scenarios

    return check_revision


def test_the_handshake_based_scenarios_pass(check_revision, upstream):
    with MockUpstream(protocol="legacy") as handshake_upstream:
        responses = add_server_request_fixtures(handshake_upstream)
        check_revision(
            "2025-11-25",
            {upstream.url: "test_simple_text", handshake_upstream.url: "test_sampling"},
        )

    # The suite accepts any result from these tools, even an error.
    results = {name: response["result"] for name, response in responses.items()}
    assert results["test_sampling"]["content"]["text"] == "This is a test response from the client"
    assert results["test_elicitation"]["content"]["username"] == "testuser"
    assert results["test_elicitation_sep1034_defaults"]["content"]["verified"] is False
    assert results["test_elicitation_sep1330_enums"]["content"]["titledMulti"] == [
        "value1",
        "value2",
    ]


def test_the_stateless_scenarios_pass(check_revision, upstream):
    completed_names = add_input_required_fixtures(upstream)
    tasks = add_task_fixtures(upstream)
    # By default a task-only tool also serves a client without the extension, whereas
    # `tasks-required-task-error` expects the upstream's refusal.
    policies = {"failing_job": {"await_tasks": False}}

    passed_scenarios = check_revision("2026-07-28", {upstream.url: "greet"}, policies)

    assert sum(name.startswith("input-required-result-") for name in passed_scenarios) == 14
    assert sum(name.startswith("tasks-") for name in passed_scenarios) == 9
    # The suite accepts an error result as a complete result.
    assert {name.removeprefix("test_input_required_result_") for name in completed_names} == {
        "elicitation",
        "sampling",
        "list_roots",
        "request_state",
        "multiple_inputs",
        "multi_round",
        "prompt",
    }
    assert "test_missing_capability" in {call.name for call in upstream.calls}
    check_upstream_tasks(tasks.values())


def check_upstream_tasks(tasks):
    """The suite sees only the mesh's tasks, so this checks that it drove the upstream's."""
    wait_until(lambda: {task.state["status"] for task in tasks}.isdisjoint(ACTIVE_STATUSES))
    long_tasks = [task for task in tasks if task.arguments.get("seconds") == 60]
    assert [task.state["status"] for task in long_tasks] == ["cancelled"] * 5
    confirmation, two_inputs = (task.responses for task in tasks if task.responses)
    assert confirmation == {"confirm": {"action": "accept", "content": {"confirm": True}}}
    assert {item["content"]["name"] for item in two_inputs.values()} == {"partial-1", "partial-2"}


def test_the_docs_name_each_expected_failure():
    page = (ROOT / "docs/mcp-clients.md").read_text(encoding="utf-8")

    assert [name for name in EXPECTED_FAILURES if f"`{name}`" not in page] == []
