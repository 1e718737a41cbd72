"""The console API on two bridges that have only the service key."""

import json
from types import SimpleNamespace

import pytest
import requests

from tests.support.browser import create_key, start_tunnel_agent
from tests.support.mesh import start_bridge, start_cluster
from tests.support.processes import Processes
from tests.support.upstream import MockUpstream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


async def fold_protein():
    return {"folded": True}


async def align_sequences():
    return {}


def request_api(bridge, key, name, body=None, **headers):
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    url, data = (
        f"{bridge.url}/console/api/{name}",
        json.dumps(body) if isinstance(body, dict) else body,
    )
    return requests.request("GET" if body is None else "POST", url, data=data, headers=headers)


def find_audit_records(service, event, **fields):
    lines = [json.loads(line) for line in service.output.splitlines() if '"audit"' in line]
    return [line for line in lines if line.items() >= {"audit": event, **fields}.items()]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with Processes(directory) as processes:
        cluster = start_cluster(processes, home=directory / "home")
        second_bridge = start_bridge(
            processes, cluster.invoker, cluster.registry, home=directory / "home"
        )
        keys = {
            "admin": create_key(cluster, "ada", "admin"),
            "caller": create_key(
                cluster, "customer", "caller", "--allow", "published_fold_protein"
            ),
            "computer": create_key(cluster, "lab", "computer"),
            "service": (directory / "home/service.key").read_text().strip(),
        }
        shared_upstream = processes.enter_context(MockUpstream(fold_protein, align_sequences))
        start_tunnel_agent(processes, shared_upstream, "lab", cluster.bridge.url, keys["computer"])
        for bridge in (cluster.bridge, second_bridge):
            wait_until(
                lambda b=bridge: (
                    "lab_fold_protein" in request_api(b, keys["admin"], "computers").text
                )
            )
        yield SimpleNamespace(
            registry=cluster.registry, one=cluster.bridge, two=second_bridge, **keys
        )


def publish_tool(mesh, tool, key=None):
    body = {"computer": "lab", "tool": tool, "arguments": {}}
    return request_api(mesh.two, key or mesh.admin, "publish", body)


def test_api_key_signed_in_on_one_bridge_works_on_another(mesh):
    assert request_api(mesh.one, mesh.admin, "sign-in", {}).json()["name"] == "ada"
    assert (
        request_api(mesh.two, mesh.admin, "status").json()["status"]["upstreams"][0]["name"]
        == "lab"
    )
    wait_until(lambda: find_audit_records(mesh.one, "sign_in", principal="ada", outcome="ok"))


def test_changes_are_made_and_audited_as_the_admin(mesh):
    uuid = publish_tool(mesh, "align_sequences").json()["id"]
    wait_until(lambda: uuid in request_api(mesh.one, mesh.admin, "published").text)
    assert request_api(mesh.one, mesh.admin, "unpublish", {"id": uuid}).ok
    expected_fields = {"principal": "ada", "outcome": "ok", "name": "published_align_sequences"}
    wait_until(
        lambda: (
            find_audit_records(mesh.two, "publish", **expected_fields)
            and find_audit_records(mesh.one, "unpublish", **expected_fields)
        )
    )

    def get_apply_principals():
        return [
            line["principal"]
            for line in find_audit_records(mesh.registry, "apply")
            if uuid in str(line)
        ]

    wait_until(lambda: get_apply_principals() == ["ada", "ada"])
    assert mesh.admin not in mesh.one.output + mesh.two.output + mesh.registry.output


def test_api_key_for_one_published_tool_cannot_access_anything_else(mesh):
    uuid, other_uuid = (
        publish_tool(mesh, tool).json()["id"] for tool in ("fold_protein", "align_sequences")
    )
    wait_until(lambda: other_uuid in request_api(mesh.one, mesh.admin, "published").text)
    wait_until(lambda: "published_fold_protein" in request_api(mesh.one, mesh.caller, "tools").text)
    assert [tool["id"] for tool in request_api(mesh.one, mesh.caller, "published").json()] == [uuid]
    for name in ("tools", "tools?q=align_sequences", "status"):
        assert "align_sequences" not in request_api(mesh.one, mesh.caller, name).text
    assert request_api(mesh.one, mesh.caller, "tool?name=lab_align_sequences").status_code == 404
    response = request_api(
        mesh.one, mesh.caller, "call", {"tool": "lab_align_sequences", "arguments": {}}
    )
    assert response.json()["reason"] == "unknown_tool"

    assert request_api(mesh.one, mesh.caller, "computers").status_code == 403
    assert request_api(mesh.one, mesh.caller, "unpublish", {"id": uuid}).status_code == 403
    assert publish_tool(mesh, "fold_protein", mesh.caller).status_code == 403
    wait_until(
        lambda: find_audit_records(mesh.two, "publish", principal="customer", outcome="refused")
    )


@pytest.mark.parametrize(("role", "status"), [("nobody", 401), ("computer", 403), ("service", 403)])
def test_only_admin_and_caller_roles_are_authorized(mesh, role, status):
    key = getattr(mesh, role, "")
    for name in ("me", "status", "tools", "tool", "computers", "published"):
        assert request_api(mesh.one, key, name).status_code == status
    for name in ("sign-in", "sign-out", "call", "publish", "unpublish"):
        assert request_api(mesh.one, key, name, {}).status_code == status


def test_cross_origin_request_is_rejected_even_with_an_api_key(mesh):
    body = {"tool": "lab_fold_protein", "arguments": {}}
    assert request_api(mesh.one, mesh.admin, "call", body, Origin=mesh.one.url).ok
    assert request_api(mesh.one, mesh.admin, "call", body, Origin=mesh.two.url).status_code == 403


@pytest.mark.parametrize(
    ("name", "body", "status", "cause"),
    [
        ("call", b"{", 400, "Invalid request body"),
        ("call", b'{"tool": "\xff"}', 400, "Invalid request body"),
        ("call", {"tool": 1}, 400, "tool"),
        ("call", b"[" * 1000, 413, "nested deeper"),
        ("tools?offset=x", None, 400, "an integer"),
        ("publish", {"computer": "lap", "tool": "fold_protein", "arguments": {}}, 404, "'lab'"),
        ("unpublish", {"id": "x"}, 404, "No published tool"),
        ("sign-in", {"code": "x"}, 401, "has expired"),
    ],
)
def test_invalid_request_reports_its_cause(mesh, name, body, status, cause):
    response = request_api(mesh.one, mesh.admin, name, body)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_only_console_static_files_are_served(mesh):
    page = requests.get(mesh.one.url)
    assert page.url == f"{mesh.one.url}/console/"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    for name in ("static_files.py", "..%2Fstatic_files.py", "..%5Cstatic_files.py"):
        assert requests.get(page.url + name).status_code == 404
