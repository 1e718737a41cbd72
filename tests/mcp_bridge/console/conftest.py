"""Chromium, and `tu up` with 3,000 tools and a tunnel agent."""

import json
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from tests.support.browser import (
    BIG_INTEGER,
    MARKUP,
    create_key,
    launch_chromium,
    sign_in,
    start_tunnel_agent,
)
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.upstream import MockUpstream, Status, build_error_result, current_request, hang
from tests.support.waiting import wait_until

TIMEOUT_MS = 30_000
ECHO_SCHEMA = {
    "type": "object",
    "required": ["text"],
    "properties": {
        "text": {"type": "string"},
        "size": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "mode": {"$ref": "#/$defs/mode"},
        "exact": {"type": "boolean"},
        "items": {"type": "array"},
    },
    "$defs": {"mode": {"enum": ["fast", BIG_INTEGER]}},
}

expect.set_options(timeout=TIMEOUT_MS)


async def echo(**arguments):
    return current_request().arguments


async def fail():
    """Always fails."""
    return build_error_result(MARKUP)


async def raise_bad_gateway():
    raise Status(502)


async def get_long_result():
    return "x" * 300_000


async def fold_protein(sequence: str):
    """Predicts a protein's structure."""
    return {"length": len(sequence)} if sequence != "bad" else build_error_result("Not a protein.")


def build_mock_upstreams():
    main_upstream, failing_upstream, shared_upstream = (
        MockUpstream(fail, hang, get_long_result),
        MockUpstream(raise_bad_gateway),
        MockUpstream(),
    )
    main_upstream.add_tool(
        echo, inputSchema=ECHO_SCHEMA, description="Repeats the supplied arguments."
    )
    field = {"description": MARKUP, "enum": [MARKUP], "default": MARKUP}
    schema = {"type": "object", "properties": {MARKUP: field}}
    for upstream in (main_upstream, shared_upstream):
        upstream.add_tool(echo, name=MARKUP, description=MARKUP, inputSchema=schema)
    for number in range(3000):
        main_upstream.add_tool(echo, name=f"bulk_{number:04}", inputSchema={"type": "object"})
    for name in ("fold", "changing"):
        shared_upstream.add_tool(fold_protein, name=name)
    return main_upstream, failing_upstream, shared_upstream


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with Processes(directory) as processes:
        main_upstream, failing_upstream, shared_upstream = map(
            processes.enter_context, build_mock_upstreams()
        )
        breaker = {"failures": 1, "cooldown": 600, "max_cooldown": 600}
        policy = {"breaker": breaker, "recovery_timeout": 0}
        upstreams = [
            {"name": "main", "url": main_upstream.url},
            {"name": "flaky", "url": failing_upstream.url, "policy": policy},
        ]
        (directory / "mesh.yaml").write_text(json.dumps({"upstreams": upstreams}))
        node = start_tu_up(processes, directory / "mesh.yaml", home=directory / "home")
        admin_key = (directory / "home/admin.key").read_text().strip()
        start_tunnel_agent(
            processes, shared_upstream, "lab", node.url, create_key(node, "lab", "computer")
        )
        http = processes.enter_context(requests.Session())
        http.headers["Authorization"] = f"Bearer {admin_key}"
        api_url = f"{node.url}/console/api"
        wait_until(lambda: http.get(f"{api_url}/tools").json()["total"] == 3009)
        yield SimpleNamespace(
            up=node,
            admin=admin_key,
            main=main_upstream,
            shared=shared_upstream,
            http=http,
            api=api_url,
        )


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def anonymous_page(browser, mesh):
    """A signed-out page. Fails on a script error, CSP violation or cross-origin request."""
    errors = []
    with browser.new_context(base_url=f"{mesh.up.url}/console/") as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda r: mesh.up.url in r.url or errors.append(r.url))
        yield page
    assert errors == []


@pytest.fixture
def page(anonymous_page, mesh):
    sign_in(anonymous_page, mesh.admin)
    expect(anonymous_page.get_by_role("heading", name="Overview")).to_be_visible()
    return anonymous_page
