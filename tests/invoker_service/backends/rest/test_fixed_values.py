import pytest
from hypothesis import given
from hypothesis import strategies as st

from invoker_service.backends.rest.key_conflicts import KeyIndex
from mesh_core.model.outcome import Fault, Reason

MONTH = {"month": {"type": "string"}}
FIXED_TENANT_FIELDS = [{"params": {"tenant": "acme"}}, {"endpoint": "/?tenant=acme"}]


def assert_rejected(failure, api, name):
    assert (failure.reason, failure.fault) == (Reason.INVALID_ARGUMENTS, Fault.REFUSED)
    assert repr(name) in failure.message and not api.requests


@pytest.mark.parametrize("fixed_fields", FIXED_TENANT_FIELDS)
async def test_an_undeclared_argument_cannot_override_a_fixed_value(rest, api, fixed_fields):
    keys = ["tenant", "TENANT", "tenant[]", "tenant[ne]", "[tenant]", "tenant.id", " tenant"]
    for location in ({}, {"method": "POST"}, {"method": "POST", "body": "form"}):
        for properties in (MONTH, {}):
            call = rest(properties=properties, **fixed_fields, **location)
            for key in (*keys, "tenant\0x", "$tenant"):
                assert_rejected(await call(month="1", **{key: "other"}), api, "tenant")
            assert_rejected(await call(tenant=[]), api, "tenant")


@pytest.mark.parametrize("fixed_fields", FIXED_TENANT_FIELDS)
@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"param_mapping": {"org": "tenant"}}, {"org": "other"}),
        ({"path_aliases": {"org": "tenant"}}, {"org": "other"}),
        ({"param_styles": {"more": "explode"}}, {"more": {"tenant": "other"}}),
        ({"param_styles": {"tenant": "deep"}}, {"tenant": {"0": "other"}}),
        ({"method": "POST", "body_param": "more"}, {"more": {"tenant": "other"}}),
        ({"method": "POST", "body": "form", "body_param": "more"}, {"more": {"Tenant": "other"}}),
        ({"method": "POST"}, {"tenant": None}),
    ],
)
async def test_the_key_that_is_sent_is_checked(rest, api, fixed_fields, fields, arguments):
    call = rest(properties={"more": {"type": "object"}}, **fixed_fields, **fields)
    assert_rejected(await call(**arguments), api, "tenant")


@pytest.mark.parametrize("fixed_fields", FIXED_TENANT_FIELDS)
@pytest.mark.parametrize(
    ("schema", "fields", "arguments"),
    [
        ({"properties": {"tenant": True}}, {}, {"tenant": "other"}),
        ({"properties": {"org": {}}}, {"param_mapping": {"org": "tenant"}}, {"org": "other"}),
        (
            {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"properties": {"tenant": {}}}}},
            {},
            {"tenant": "other"},
        ),
        (
            {"properties": {"more": {"properties": {"tenant": {}}}}},
            {"param_styles": {"more": "explode"}},
            {"more": {"tenant": "other"}},
        ),
    ],
)
async def test_a_declared_argument_may_use_the_key_of_a_fixed_value(
    rest, api, fixed_fields, schema, fields, arguments
):
    fields = fields | fixed_fields | {"endpoint": api.url + fixed_fields.get("endpoint", "/")}
    call = rest(config={"type": "BaseRESTTool", "parameter": schema, "fields": fields})
    result = await call(**arguments)
    # A filter in the endpoint is never dropped.
    fixed_query = "" if "params" in fixed_fields else "tenant=acme&"
    assert api.last_request.target == f"/?{fixed_query}tenant=other"
    assert ("acme" in result["url"]) == bool(fixed_query)


@pytest.mark.parametrize("fixed_fields", FIXED_TENANT_FIELDS)
async def test_other_arguments_and_the_fixed_value_itself_are_accepted(rest, api, fixed_fields):
    await rest(properties=MONTH, **fixed_fields)(tenant="acme", tenant_name="x", _tenant="y")
    assert api.last_request.target == "/?tenant=acme&tenant_name=x&_tenant=y"
    await rest(properties={"tenant": {"default": "other"}}, **fixed_fields)()
    assert api.last_request.target == "/?tenant=acme"


async def test_nested_fixed_key_does_not_conflict_with_its_siblings(rest, api):
    fields = {"params": {"filter[tenant]": "acme"}, "param_styles": {"filter": "deep"}}
    call = rest(properties={"filter": {"type": "object"}}, **fields)
    for value in ({"tenant": "other"}, {"Tenant": {"ne": "acme"}}, {"tenant][": "other"}):
        assert_rejected(await call(filter=value), api, "filter[tenant]")
    assert_rejected(await call(Filter="x"), api, "filter[tenant]")
    await call(filter={"state": "open"})
    assert api.last_request.target == "/?filter%5Btenant%5D=acme&filter%5Bstate%5D=open"


async def test_a_placeholder_in_a_key_cannot_name_a_fixed_key(rest, api):
    call = rest("/?tenant=acme&{field}={value}", properties={"field": {}, "value": {}})
    assert_rejected(await call(field="Tenant", value="other"), api, "tenant")
    await call(field="state", value="open")
    assert api.last_request.target == "/?tenant=acme&state=open"


async def test_a_placeholder_adds_a_value_to_a_fixed_key(rest, api):
    await rest("/?fq=public&fq={fq}", properties={"fq": {}})(fq="open")
    assert api.last_request.target == "/?fq=public&fq=open"


async def test_argument_that_conflicts_with_a_reference_is_rejected(rest, api, monkeypatch):
    monkeypatch.setenv("TENANT", "acme")
    call = rest(properties={"tenant": {}}, params={"tenant": "env:TENANT"})
    assert_rejected(await call(tenant="other"), api, "tenant")


async def test_credential_parameter_name_is_allowed_only_in_a_json_body(rest, api, monkeypatch):
    monkeypatch.setenv("API_KEY", "marker-0123456789")
    fields = {"method": "POST", "auth_param": {"env_var": "API_KEY", "param": "key"}}
    assert_rejected(await rest(body="form", **fields)(key="mine"), api, "key")
    assert_rejected(await rest(body="none", **fields)(**{"key[]": "mine"}), api, "key")
    await rest(**fields)(key="color")
    assert api.last_request.body == b'{"key":"color"}'


async def test_an_argument_cannot_override_the_method(rest, api):
    call = rest(method="POST", body="form")
    assert_rejected(await call(_method="DELETE"), api, "_method")
    await call(method="blast")
    assert api.last_request.body == b"method=blast"


async def test_undeclared_argument_cannot_bypass_the_schema_of_a_declared_one(rest, api):
    call = rest(
        properties={"org": {"enum": ["acme"]}, "limit": {"maximum": 9}, "more": {}},
        param_mapping={"org": "tenant"},
        param_styles={"more": "explode"},
        path_aliases={"company": "org"},
    )
    assert_rejected(await call(org="acme", tenant="other"), api, "org")
    assert_rejected(await call(**{"Tenant[]": "other"}), api, "org")
    assert_rejected(await call(more={"limit": 10}), api, "limit")
    assert_rejected(await call(company="other"), api, "company")
    await call(company="acme")
    assert api.last_request.target == "/?tenant=acme"


async def test_trace_context_cannot_set_other_headers(rest, api):
    trace = {"X-Tenant": "other", "Host": "other", "traceparent": "00-1", "tracestate": "a\r\nb"}
    await rest(headers={"X-Tenant": "acme"}, trace=trace)()
    headers = [api.last_request.headers[name] for name in trace]
    assert headers == ["acme", api.url.removeprefix("http://"), "00-1", None]


words = st.text("abc", min_size=1, max_size=3)


@given(words, words, st.sampled_from(["_", ".", " ", "-", "[", ""]), st.sampled_from(["", "[]"]))
def test_every_variant_of_a_two_word_key_conflicts(first_word, second_word, separator, suffix):
    index = KeyIndex([f"{first_word}_{second_word}"])
    assert index.find_conflict(f"{first_word}{separator}{second_word.title()}{suffix}")
    assert not index.find_conflict(f"{first_word}_{second_word}x")
