import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_core.model.outcome import Failure, JsonResult, McpResult, NativeResult, Reason
from mesh_core.secrets.redaction import (
    redact_failure,
    redact_json,
    redact_secrets,
    redact_tail,
    redact_url,
    strip_url_credentials,
)

SECRET = "k3y/Marker+9876=="
ENCODERS = (
    str,
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe="")),
    lambda text: repr(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
)


@settings(max_examples=60)
@given(st.text("a1/+= %\\\"'\n\0é😀", max_size=6), st.sampled_from(ENCODERS))
def test_every_encoded_form_is_redacted(infix, encode):
    secret = f"Head{infix}Tail"
    text = f"<{encode(secret)}>"
    assert redact_secrets(text, [secret]) == "<***>"
    assert redact_secrets(text.encode(), [secret]) == b"<***>"
    assert json.loads(redact_json(json.dumps({text: [text]}).encode(), [secret])) == {
        "<***>": ["<***>"]
    }


def test_containers_keep_their_type():
    value = {"tuple": (SECRET, 1), "list": [SECRET], "set": {SECRET}, "error": OSError(SECRET)}
    expected = {"tuple": ("***", 1), "list": ["***"], "set": {"***"}, "error": "***"}
    assert redact_secrets(value, [SECRET]) == expected
    assert redact_secrets(value, ["absent", "k3y"]) is value


def test_overlapping_secrets_are_redacted_completely():
    assert redact_secrets("<abcdefgh>", ["abcde", "defgh", "bcde"]) == "<***>"


def test_json_outside_a_redacted_string_is_unchanged():
    body = rb'{"a": "\u00312345678", "a": [1.10, 1e400, 12345678, "\u00e9"]}'
    assert redact_json(body, ["12345678"]) == body.replace(rb"\u00312345678", b"***")
    assert redact_json(b'["democracy"]', ["demo"]) == b'["democracy"]'


@pytest.mark.parametrize("result_type", [McpResult, JsonResult, NativeResult])
def test_every_field_of_a_failure_is_redacted(result_type):
    def build_failure(text):
        result = result_type(json.dumps([text]).encode())
        fields = {"next_steps": (text,), "details": {text: text}, "warnings": (text,)}
        return Failure(Reason.TOOL_ERROR, text, result=result, **fields)

    assert redact_failure(build_failure("demo"), ["demo"]) == build_failure("***")


def test_tail_has_no_part_of_a_secret():
    output = f"start {quote(SECRET)} end".encode()
    for size in range(5, len(output) - 5):
        assert redact_tail(output, [SECRET], size) == b"*** end"
    assert redact_tail(output, [SECRET], 4) == b" end"


def test_short_secret_is_redacted_only_as_a_whole_url_component():
    assert redact_url("/demo/democracy?key=demo", ["demo"]) == "/***/democracy?key=***"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://api.test/@team/mcp?key=1", "https://api.test/@team/mcp"),
        ("https://user:p@ss@api.test/@team", "https://api.test/@team"),
        ("redis://:p/@ss@cache.test/0?password=1", "redis://cache.test/0"),
        ("redis://user:1234?tail@cache.test/0", "redis://***"),
    ],
)
def test_url_credentials_are_stripped(url, expected):
    assert strip_url_credentials(url) == expected


@pytest.mark.timeout(5)
@pytest.mark.parametrize("unit", ["\\", "/", '\\"', "%", "\n"])
def test_partial_secret_does_not_cause_backtracking(unit):
    text = json.dumps("Head" + unit * 50)
    assert redact_secrets(text, ["Head" + unit * 50 + "!"]) is text
