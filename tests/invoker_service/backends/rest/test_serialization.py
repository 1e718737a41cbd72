import pytest
from hypothesis import given
from hypothesis import strategies as st

from invoker_service.backends.rest.serialization import Serializer
from mesh_core.errors import ConfigError


@pytest.mark.parametrize(
    ("value", "expected"),
    [(True, "true"), (False, "false"), (0.00001, "0.00001"), (1e16, "1" + "0" * 16), (1.0, "1.0")],
)
async def test_scalar_has_the_same_format_in_every_location(rest, api, value, expected):
    fields = {"query_params": ["q"], "header_params": {"h": "X-H"}, "params": {"fixed": value}}
    call = rest("/{p}?t={t}", method="POST", body="form", **fields)
    await call(p=value, t=value, q=[value], h=value, f=value)
    assert api.last_request.target == f"/{expected}?t={expected}&fixed={expected}&q={expected}"
    assert (api.last_request.headers["X-H"], api.last_request.body.decode()) == (
        expected,
        f"f={expected}",
    )
    await rest(method="POST", body="text", body_param="v")(v=value)
    assert api.last_request.body.decode() == expected
    await rest(properties={"d": {"default": value}})()
    assert api.last_request.target == f"/?d={expected}"


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_float_round_trips_without_an_exponent(value):
    text = Serializer(lowercase_booleans=True).format_value(value)
    assert float(text) == value and "e" not in text.lower()


@pytest.mark.parametrize(("setting", "expected"), [(True, "/?on=true"), (False, "/?on=True")])
async def test_an_explicit_lowercase_booleans_setting_applies(rest, api, setting, expected):
    await rest(lowercase_booleans=setting)(on=True)
    assert api.last_request.target == expected


async def test_null_is_omitted_outside_json(rest, api):
    styles = {"c": "comma", "o": "pipe", "f": "json"}
    fields = {"param_styles": styles, "query_params": ["c", "o"], "header_params": {"h": "X-H"}}
    call = rest("/{p}", method="POST", body="form", **fields)
    await call(p=[1, None], c=[None, 2], o={"a": None, "b": 3}, h=[4, None], f=None, g=5)
    assert api.last_request.target == "/1?c=2&o=b%7C3"
    assert (api.last_request.headers["X-H"], api.last_request.body) == ("4", b"g=5")
    await rest(method="POST", body="text", body_param="v")(v=None)
    assert api.last_request.body == b""


async def test_a_declared_integer_has_no_fraction(rest, api):
    integers = {"type": "array", "items": {"type": "integer"}}
    properties = {"id": {"type": ["integer", "null"]}, "ids": integers, "x": {"type": "number"}}
    await rest("/{id}", properties=properties)(id=10.0, ids=[1.0, 2], x=3.0)
    assert api.last_request.target == "/10?ids=1&ids=2&x=3.0"


async def test_a_style_applies_to_fixed_values_and_renamed_form_fields(rest, api):
    fields = {"param_styles": {"names": "comma"}, "param_mapping": {"names": "$select"}}
    await rest(params={"$select": ["a", "b"]}, **fields)()
    assert api.last_request.target == "/?%24select=a%2Cb"
    await rest(method="POST", body="form", **fields)(names=["a", "b"])
    assert api.last_request.body == b"%24select=a%2Cb"


async def test_references_inside_a_fixed_list_are_resolved(rest, api, monkeypatch):
    monkeypatch.setenv("API_KEY", "marker-0123456789")
    params = {"key": ["env:API_KEY", "b"]}
    result = await rest(params=params, echo_request_url=True)()
    assert (api.last_request.target, result["url"]) == (
        "/?key=marker-0123456789&key=b",
        api.url + "/",
    )
    with pytest.raises(ConfigError, match="allow_http"):
        rest("http://api.test/", params=params)
