"""The console's call form, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    BIG_INTEGER,
    MARKUP,
    get_button,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_form_sends_each_value_type_exactly(page, mesh):
    page.goto("#/tools/main_echo")
    get_button(page, "Run").click()
    expect(page.locator(".result .badge")).to_have_text("invalid_arguments")
    page.get_by_label("text").fill("007")
    page.get_by_label("size").fill(str(BIG_INTEGER))
    page.get_by_label("mode").select_option(str(BIG_INTEGER))
    page.get_by_label("exact").select_option("false")
    page.get_by_label("items").fill("[1,")
    get_button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text("items must be JSON")
    page.get_by_label("items").fill('[1, "a"]')
    get_button(page, "Edit as JSON").click()
    get_button(page, "Edit as a form").click()
    get_button(page, "Run").click()
    expect(page.locator(".result pre")).to_contain_text(f'"size": {BIG_INTEGER}')
    expected = {
        "text": "007",
        "size": BIG_INTEGER,
        "mode": BIG_INTEGER,
        "exact": False,
        "items": [1, "a"],
    }
    assert mesh.main.calls[-1].arguments == expected


def test_json_that_the_form_cannot_represent_is_preserved(page):
    page.goto("#/tools/main_echo")
    get_button(page, "Edit as JSON").click()
    page.get_by_label("Arguments as JSON").fill('{"text": "a", "other": 1}')
    get_button(page, "Edit as a form").click()
    get_button(page, "Run").click()
    expect(page.locator(".result pre")).to_contain_text('"other": 1')


def test_cancellation_propagates_to_the_tool(page, mesh):
    page.goto("#/tools/main_hang")
    get_button(page, "Run").click()
    wait_until(lambda: mesh.main.running)
    get_button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Cancelled")
    wait_until(lambda: not mesh.main.running)


def test_long_result_can_be_downloaded_in_full(page):
    page.goto("#/tools/main_get_long_result")
    get_button(page, "Run").click()
    with page.expect_download() as download:
        get_button(page, "Download all").click()
    assert download.value.path().read_text() == "x" * 300_000


def record_calls(page):
    """Opens the form of `main_echo`, and returns a list that collects each call's request body."""
    bodies = []
    page.on("request", lambda r: r.url.endswith("/api/call") and bodies.append(r.post_data))
    page.goto("#/tools/main_echo")
    return bodies


def wait_for_arguments(page, bodies):
    """Returns the only call's arguments, with each non-integer number as its source text."""
    expect(page.locator(".result .badge")).to_have_text("succeeded")
    [body] = bodies
    return json.loads(body, parse_float=str)["arguments"]


@pytest.mark.parametrize("last_field", ["text", "size", "items"])
def test_enter_runs_the_form_and_shift_enter_adds_a_line(page, last_field):
    bodies = record_calls(page)
    page.get_by_label("size").fill("1")
    page.get_by_label("items").fill("[]")
    page.get_by_label("text").press_sequentially("GGCA")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("TT")

    page.get_by_label(last_field).press("Enter")

    assert wait_for_arguments(page, bodies) == {"text": "GGCA\nTT", "size": 1, "items": []}
    expect(page.get_by_label("text")).to_have_value("GGCA\nTT")


def test_enter_that_confirms_an_ime_composition_does_not_run_the_form(page):
    bodies = record_calls(page)
    page.get_by_label("text").focus()
    devtools = page.context.new_cdp_session(page)
    enter = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}

    devtools.send("Input.imeSetComposition", {"text": "と", "selectionStart": 1, "selectionEnd": 1})
    devtools.send("Input.dispatchKeyEvent", enter)
    devtools.send("Input.dispatchKeyEvent", enter | {"modifiers": 2})
    devtools.send("Input.insertText", {"text": "東"})
    # Safari ends the composition first, and marks the key event only by this code.
    devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})
    devtools.send("Input.insertText", {"text": "京"})
    page.keyboard.press("Enter")

    assert wait_for_arguments(page, bodies) == {"text": "東京"}


@pytest.mark.parametrize("selector", ["#argument-0", "#argument-1", ".call-form .primary"])
def test_holding_enter_runs_the_form_once(page, selector):
    bodies = record_calls(page)
    page.get_by_label("text").fill("once")
    page.locator(selector).focus()

    for _ in range(3):
        page.keyboard.down("Enter")
        expect(page.locator(".result .badge")).to_be_visible()

    assert wait_for_arguments(page, bodies) == {"text": "once"}


def test_numbers_preserve_their_digits_when_the_editor_changes_mode(page):
    bodies = record_calls(page)
    numbers = ["1.0", "0.12345678901234567890", "1e-400", "-0.0"]
    get_button(page, "Edit as JSON").click()
    page.get_by_label("Arguments as JSON").fill('{"text": "a",')
    page.keyboard.press("Enter")
    page.keyboard.insert_text(f'"items": [{", ".join(numbers)}]}}')
    get_button(page, "Edit as a form").click()
    expect(page.get_by_label("items")).to_be_visible()
    get_button(page, "Run").click()

    assert wait_for_arguments(page, bodies) == {"text": "a", "items": numbers}


def test_padded_response_shows_its_warnings_or_its_deferred_status(page):
    result = {"text": "done", "seconds": 11, "warnings": [MARKUP]}
    envelopes = [
        {"status": 200, "body": result},
        {"status": 503, "body": {"detail": "No invoker."}},
    ]

    def fulfill_call(route):
        headers = {"Preference-Applied": route.request.headers["prefer"]}
        route.fulfill(headers=headers, body=f"  {json.dumps(envelopes.pop(0))}")

    page.route("**/api/call", fulfill_call)
    page.goto("#/tools/main_echo")

    get_button(page, "Run").click()
    expect(page.get_by_role("note")).to_have_text(MARKUP)
    expect(page.locator(".result pre")).to_have_text("done")
    get_button(page, "Run").click()
    expect(page.get_by_role("alert")).to_have_text("No invoker.")
