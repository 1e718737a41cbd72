"""The conversion of handlers' return values and typed lines to elicitation responses."""

import contextlib
import io
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp_types import ElicitResult

from tests.support.sdk import build_call, build_schema
from tooluniverse import ElicitationRequest, ToolUniverse
from tooluniverse.cli.forms import FormField
from tooluniverse.cli.prompts import prompt_user
from tooluniverse.cli.terminal import escape_unsafe
from tooluniverse.elicitation import build_response
from tooluniverse.exceptions import ConfigError

FORM = ElicitationRequest("tool", "Who?", build_schema("name", name="string"))
TITLED = [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green, dark"}]
MULTIPLE = {"type": "array", "items": {"anyOf": TITLED}, "maxItems": 2}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"name": "Ada", "age": None}, {"action": "accept", "content": {"name": "Ada"}}),
        ("accept", {"action": "accept", "content": {}}),
        ("cancel", {"action": "cancel"}),
        (None, {"action": "decline"}),
        ({"action": "decline"}, {"action": "decline"}),
        (ElicitResult(action="cancel"), {"action": "cancel"}),
        (
            ElicitResult(action="accept", content={"a": 1}),
            {"action": "accept", "content": {"a": 1}},
        ),
    ],
)
def test_return_value_becomes_a_response(value, expected):
    assert build_response(FORM, value) == expected


def test_field_named_action_is_content():
    request = ElicitationRequest("tool", "", build_schema(action="string"))
    assert build_response(request, {"action": "cancel"})["content"] == {"action": "cancel"}


@pytest.mark.parametrize("value", [False, "no", ["a"], {"action": "no"}, {"name": object()}])
def test_invalid_return_value_accepts_nothing(value):
    with pytest.raises(TypeError):
        build_response(FORM, value)


@pytest.mark.parametrize("handler", ["accept", lambda message, schema: None])
def test_handler_with_another_signature_is_rejected_at_construction(handler):
    with pytest.raises(TypeError, match="function of one argument"):
        ToolUniverse(elicitation_handler=handler)


def test_tasks_need_a_mesh(universe):
    with pytest.raises(ConfigError, match="tu up"):
        universe.submit(build_call("tool"))
    with pytest.raises(ConfigError, match="tu up"):
        universe.get_task("id")


def create_field(schema):
    return FormField("x", build_schema("x", x=schema) | {"$defs": {"Size": {"enum": ["S", "L"]}}})


@pytest.mark.parametrize(
    ("schema", "line", "expected"),
    [
        ("string", "007", "007"),
        ("string", '""', ""),
        ("number", "1.5", 1.5),
        ("integer", "1e3", 1000),
        ("boolean", "No", False),
        ({"type": "boolean", "default": False}, "", False),
        ({"type": "string", "format": "date"}, "2030-02-28", "2030-02-28"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"$ref": "#/$defs/Size"}, "l", "L"),
        ({"enum": ["a", "b"], "enumNames": ["b", "a"]}, "a", "b"),
        ({"enum": ["2", "1"]}, "1", "1"),
        ({"oneOf": TITLED}, "2", "g"),
        (MULTIPLE, "2, red, r", ["g", "r"]),
        (MULTIPLE, "Green, dark", ["g"]),
        (MULTIPLE, "", []),
    ],
)
def test_line_is_parsed_by_the_fields_schema(schema, line, expected):
    value = create_field(schema).parse_line(line)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("schema", "line", "message"),
    [
        ("boolean", "", "required"),
        ("boolean", "maybe", "y or n"),
        ("integer", "1.5", "integer"),
        ("number", "nan", "not a number"),
        ({"type": "string", "pattern": "^a"}, "b", "match"),
        ({"type": "string", "format": "email"}, "ada", "email address"),
        ({"type": "string", "format": "date"}, "2030-02-30", "date"),
        ({"oneOf": TITLED}, "3", "choices"),
        (MULTIPLE | {"minItems": 1}, "", "1 item"),
    ],
)
def test_invalid_line_is_rejected_with_its_cause(schema, line, message):
    with pytest.raises(ValueError, match=message):
        create_field(schema).parse_line(line)


def run_prompt(request, text):
    """Returns the action and the output."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as output:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"))
        return build_response(request, prompt_user(request))["action"], output.getvalue()


@pytest.mark.parametrize(
    ("text", "action"),
    [("Ada\n", "accept"), (":decline\n", "decline"), (":cancel\n", "cancel"), ("", "cancel")],
)
def test_form_can_be_declined_and_cancelled(text, action):
    assert run_prompt(FORM, text)[0] == action


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("https://bank.example@other.example/a", "other.example\n"),
        ("https://other.example\\@bank.example/", "other.example\n"),
        ("https://b\u0430nk.example/", "xn--bnk-6cd.example (Punycode"),
        ("https://[", "none"),
    ],
)
def test_url_prompt_shows_the_real_host_and_defaults_to_no(url, host):
    request = ElicitationRequest("tool", "Sign in", url=url)
    action, output = run_prompt(request, "\n")
    assert (action, run_prompt(request, "y\n")[0]) == ("decline", "accept")
    assert f"URL:  {url}\nHost: {host}" in output


KEYWORDS = (
    "type title description default enum enumNames oneOf anyOf const items format $ref minimum"
)
TEXTS = st.sampled_from(["array", "integer", "string", "date", "#", "1", "y", "", "\x1b[2J", "[1]"])
SCHEMAS = st.recursive(
    TEXTS | st.integers(0, 3) | st.booleans() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(SCHEMAS, st.lists(TEXTS, max_size=3))
def test_any_schema_gives_a_response_and_emits_no_escape(schema, lines):
    request = ElicitationRequest("\x1b", "\x1b", {"properties": {"\x1b": schema}})
    _, output = run_prompt(request, "\n".join(lines))
    assert output == escape_unsafe(output)
