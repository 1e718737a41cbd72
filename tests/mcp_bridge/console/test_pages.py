"""The console's sign-in, navigation and pages, in Chromium."""

import json
import re

import pytest
import requests
from aiohttp import web
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    create_key,
    get_button,
    sign_in,
)
from tests.support.processes import find_free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def call_tool(mesh, tool):
    return mesh.http.post(f"{mesh.api}/call", json={"tool": tool, "arguments": {}}).json()


def test_printed_link_is_single_use_and_contains_no_api_key(anonymous_page, browser, mesh):
    link = wait_until(lambda: re.search(r"http\S+/sign-in/\S+", mesh.up.output))[0]
    anonymous_page.goto(link)
    expect(anonymous_page.get_by_role("heading", name="Overview")).to_be_visible()
    assert anonymous_page.url.endswith("#/overview")
    stored_values = anonymous_page.evaluate("Object.values({...localStorage, ...sessionStorage})")
    assert mesh.admin not in mesh.up.output + str(stored_values)

    with browser.new_context() as context:
        second_page = context.new_page()
        second_page.goto(link)
        expect(second_page.get_by_role("alert")).to_contain_text("has been used")

    session_headers = {"Authorization": f"Bearer {stored_values[0]}"}
    assert requests.get(f"{mesh.api}/me", headers=session_headers).json()["name"] == "admin"
    get_button(anonymous_page, "Sign out").click()
    expect(anonymous_page.get_by_label("Key")).to_be_visible()
    assert requests.get(f"{mesh.api}/me", headers=session_headers).status_code == 401


def test_caller_lists_permitted_tools_until_its_api_key_is_revoked(anonymous_page, mesh):
    sign_in(anonymous_page, "tu_wrong")
    expect(anonymous_page.get_by_role("alert")).to_contain_text("unknown or revoked")
    key = create_key(mesh.up, "reader", "caller", "--allow", "main_echo")
    wait_until(lambda: requests.get(f"{mesh.api}/me", headers={"Authorization": f"Bearer {key}"}))
    sign_in(anonymous_page, key)
    expect(anonymous_page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Overview", "Tools", "Discover"]
    )
    anonymous_page.get_by_role("link", name="Tools").click()
    expect(anonymous_page.locator(".search-results .name")).to_have_text(["main_echo"])
    anonymous_page.get_by_role("link", name="Overview").click()
    mesh.up.run_tu("key", "revoke", "reader")
    expect(anonymous_page.get_by_label("Key")).to_be_visible()


def test_overview_shows_traffic_breakers_and_failures(page, mesh):
    row = page.get_by_role("row").filter(has=page.get_by_text("flaky", exact=True))
    expect(row).to_contain_text("closed")
    assert call_tool(mesh, "flaky_raise_bad_gateway")["reason"] == "outcome_unknown"
    nonzero_point = re.compile(r",\d\d?\.")
    expect(page.locator(".chart .danger polyline")).to_have_attribute("points", nonzero_point)
    expect(row.locator(".badge")).to_have_text(["degraded", "open"])
    expect(page.locator(".chart polyline")).to_have_count(4)
    for _ in range(4):
        call_tool(mesh, "flaky_raise_bad_gateway")
    expect(row.locator(".badge")).to_have_text(["down", "open"])
    expect(row).to_contain_text("server_error")
    expect(row.locator(".cause")).to_contain_text("HTTP 502")
    expect(page.get_by_role("row").filter(has_text="outcome_unknown")).to_contain_text("502")


def test_charts_sum_invokers_and_handle_counter_resets(anonymous_page):
    anonymous_page.goto("")
    points = anonymous_page.evaluate("""async () => {
        const traffic = new (await import("./traffic.js")).TrafficHistory();
        const addSample = (invoker, calls, at) => traffic.add(
            {invoker, upstreams: [{name: "u", calls, failures: 0, latency_counts: [0, calls, 0]}]},
            [1, 2], at);
        addSample("a", 1000, 0); addSample("b", 50, 1); addSample("a", 1020, 2);
        addSample("b", 60, 3); addSample("a", 4, 4);
        return traffic.points.map(({ calls, p50 }) => [calls, p50]);
    }""")
    assert points == [[10, 1.5], [15, 1.5], [7, 1.5]]


def test_tool_list_is_paginated(page):
    page.goto("#/tools")
    expect(page.get_by_role("status")).to_have_text("3,009 tools")
    expect(page.locator(".search-results li")).to_have_count(50)
    get_button(page, "Show more").click()
    expect(page.locator(".search-results li")).to_have_count(100)
    for query, first_match in [("ulk_2999", "main_bulk_2999"), ("repeats supplied", "main_echo")]:
        page.get_by_label("Search tools").fill(query)
        expect(page.locator(".search-results .name").first).to_have_text(first_match)
    page.get_by_label("Category").select_option("flaky")
    expect(page.get_by_role("status")).to_have_text("No tools found")


def test_tool_is_found_and_run_by_keyboard_alone(page):
    page.get_by_role("link", name="Tools").press("Enter")
    expect(page.get_by_label("Search tools")).to_be_visible()
    page.keyboard.type("/main_echo")
    expect(page.locator(".search-results .name").first).to_have_text("main_echo")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".detail")).to_be_focused()
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type("hello")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".result pre")).to_contain_text('"text": "hello"')


def test_shared_tool_is_tested_published_called_and_unpublished(page, browser):
    page.get_by_role("link", name="My Computers").click()
    page.get_by_role("link", name="fold").click()
    access = page.locator(".access")
    page.get_by_label("sequence").fill("bad")
    get_button(page, "Test and publish").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was published")
    page.get_by_label("sequence").fill("MKV")
    get_button(page, "Test").click()
    expect(page.locator(".result pre")).to_contain_text('"length": 3')
    expect(access.locator(".badge")).to_have_text("private")
    page.get_by_label("Public name").fill("Folding")
    get_button(page, "Test and publish").click()
    public_url = access.get_by_role("link").inner_text()

    page.get_by_role("link", name="Discover", exact=True).click()
    page.get_by_role("link", name="Folding").click()
    page.get_by_label("sequence").fill("MKVL")
    get_button(page, "Run").click()
    expect(page.locator(".result pre")).to_contain_text('"length": 4')

    with browser.new_context() as context:
        public_page = context.new_page()
        public_page.goto(public_url)
        expect(public_page.get_by_role("heading", name="Folding")).to_be_visible()
        expect(public_page.locator("main")).not_to_contain_text(re.compile(r"\blab\b|changing"))
        expect(get_button(public_page, "Run")).to_have_count(0)

        page.goto("#/computers/lab/fold")
        page.once("dialog", lambda dialog: dialog.accept())
        get_button(page, "Unpublish").click()
        expect(access.locator(".badge")).to_have_text("private")
        public_page.reload()
        expect(public_page.get_by_role("alert")).to_contain_text("No published tool")


def test_changed_tool_shows_as_suspended(page, mesh):
    request = {"computer": "lab", "tool": "changing", "arguments": {"sequence": "M"}}
    uuid = mesh.http.post(f"{mesh.api}/publish", json=request).json()["id"]
    page.goto("#/computers")
    badge = page.get_by_role("row").filter(has_text="changing").locator(".badge")
    expect(badge).to_have_text("published")
    mesh.shared.definitions["changing"]["description"] = "Does something else."
    mesh.shared.run(mesh.shared.notify_list_changed())
    expect(badge).to_have_text("suspended")
    page.goto(f"#/discover/{uuid}")
    expect(page.get_by_role("alert")).to_contain_text("Calls are rejected")


def test_markup_is_rendered_as_text_on_every_page(page, mesh):
    def assert_rendered_as_text(selector):
        expect(page.locator(selector).filter(has_text=MARKUP).first).to_be_visible()
        expect(page.locator("main img, #injected")).to_have_count(0)

    call_tool(mesh, "main_fail")
    assert_rendered_as_text("td")
    page.goto("#/tools")
    page.get_by_label("Search tools").fill("main_<img")
    page.locator(".search-results a").filter(has_text=f"main_{MARKUP}").click()
    page.locator(".call-form select").select_option(label=MARKUP)
    get_button(page, "Run").click()
    expect(page.locator(".result pre")).to_contain_text("<img src=x onerror=alert(1)>")
    for selector in (".search-results a", ".title", ".prose", "label"):
        assert_rendered_as_text(selector)

    page.goto("#/computers")
    assert_rendered_as_text("td")
    page.get_by_role("link", name=MARKUP).click()
    get_button(page, "Test and publish").click()
    page.locator(".access a").click()
    expect(page.get_by_role("heading", name="Use it")).to_be_visible()
    assert_rendered_as_text("h1")
    page.goto("#/discover")
    assert_rendered_as_text(".grid h2")
    # As a second defence, Trusted Types makes the browser reject `innerHTML` assignments.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_another_origin_can_neither_submit_nor_frame(page, mesh):
    async def serve_blank_page(_request):
        return web.Response(text="<!doctype html><body>", content_type="text/html")

    app, port = web.Application(), find_free_port()
    app.router.add_get("/", serve_blank_page)
    runner = web.AppRunner(app)
    mesh.main.run(runner.setup())
    mesh.main.run(web.TCPSite(runner, "127.0.0.1", port).start())
    call_count = len(mesh.main.calls)
    other_page = page.context.new_page()
    other_page.goto(f"http://127.0.0.1:{port}/")
    mesh.main.run(runner.cleanup())

    other_page.set_content(f'<iframe src="{mesh.up.url}/console/"></iframe>')
    assert other_page.frames[1].url.startswith("chrome-error:")
    body = json.dumps({"tool": "main_echo", "arguments": {"text": "x"}})
    with pytest.raises(Exception, match="Failed to fetch"):
        other_page.evaluate(
            "([url, body, headers]) => fetch(url, {method: 'POST', body, headers})",
            [f"{mesh.api}/call", body, {"Authorization": f"Bearer {mesh.admin}"}],
        )
    other_page.set_content(
        f'<form method=post enctype=text/plain action="{mesh.api}/call">'
        f"""<input name='{body[:-1]}, "pad": "' value='"}}'><button>Go</button></form>"""
    )
    with other_page.expect_response(f"{mesh.api}/call") as response_info:
        get_button(other_page, "Go").click()
    assert response_info.value.status == 403
    assert len(mesh.main.calls) == call_count


def test_theme_defaults_to_the_system_setting_until_one_is_selected(anonymous_page):
    anonymous_page.emulate_media(color_scheme="dark")
    anonymous_page.goto("")
    expect(anonymous_page.locator("header")).to_have_css("background-color", "rgb(22, 27, 34)")
    get_button(anonymous_page, "Light theme").click()
    anonymous_page.reload()
    expect(anonymous_page.locator("header")).to_have_css("background-color", "rgb(255, 255, 255)")
