from urllib.parse import parse_qsl, unquote, urlsplit

from hypothesis import given, settings
from hypothesis import strategies as st

from invoker_service.backends.rest.url_template import ArgumentError, UrlTemplate
from mesh_core.errors import ConfigError

TOKENS = [*"./\\?#&=%@:;{} \r\n", "..", "%2e", "%2F", "é", "a", "{a}", "${env:X}", "//", "[", "]"]
special_strings = st.lists(st.sampled_from(TOKENS), max_size=6).map("".join)
values = special_strings | st.text(st.characters(codec="utf-8"), max_size=8)


@settings(max_examples=300)
@given(values, values)
def test_value_round_trips_in_its_placeholder_or_is_rejected(path_value, query_value):
    try:
        path, query = UrlTemplate("https://h/v1/{a}/end?q={b}&z=1", {}).fill(
            {"a": path_value, "b": query_value}, str
        )
    except ArgumentError:
        assert not path_value or "." in path_value
        return
    url = urlsplit(f"https://h{path}?{query}")
    assert [unquote(segment) for segment in url.path.split("/")] == ["", "v1", path_value, "end"]
    assert parse_qsl(url.query, keep_blank_values=True) == [("q", query_value), ("z", "1")]


@settings(max_examples=300)
@given(values, special_strings)
def test_value_cannot_escape_placeholder_with_any_safe_characters(value, safe_characters):
    template = UrlTemplate("https://h/v1/{a}?q={a}", {"a": safe_characters})
    try:
        path, query = template.fill({"a": value}, str)
    except ArgumentError:
        return
    url = urlsplit(f"https://h{path}?{query}")
    assert (url.netloc, url.path, url.fragment) == ("h", path, "")
    assert path.startswith("/v1/") and ".." not in unquote(path).split("/")
    assert [key for key, _ in parse_qsl(url.query)] == ["q"]


@settings(max_examples=300)
@given(
    st.sampled_from(["", "https://", "https://h", "https://h/"]), special_strings, special_strings
)
def test_any_template_is_rejected_or_yields_a_valid_request_target(start, middle, end):
    try:
        template = UrlTemplate(start + middle + end, {})
        path, query = template.fill(dict.fromkeys(template.arguments, "x"), lambda _: "s")
    except ConfigError, ArgumentError:
        return
    assert path.startswith("/") and "{" not in template.origin
    assert all(33 <= ord(character) < 127 for character in path + query)
