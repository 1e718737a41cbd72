import pytest

from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Fault, Reason

API_KEY = "k3y/Marker+9876=="


async def test_arguments_fill_the_path_and_then_the_query(rest, api):
    params = {"format": "json", "limit": 5}
    call = rest("/genes/{id}?v={v}", properties={"limit": {}}, params=params)
    result = await call(id="10.1/é x", v="a&b", limit=9, tag=["x", "y z"], on=True, none=None)
    assert (
        api.last_request.target
        == "/genes/10.1%2F%C3%A9%20x?v=a%26b&format=json&limit=9&tag=x&tag=y+z&on=true"
    )
    url = f"{api.url}/genes/10.1%2F%C3%A9%20x?v=a%26b"
    assert result == {"status": "success", "data": {}, "url": url}


async def test_defaults_apply_to_arguments_unset_by_caller_and_config(rest, api):
    defaults = {name: {"default": 1} for name in ("page", "size", "fixed", "nulled")}
    await rest("/{page}", properties=defaults, params={"fixed": 7})(nulled=None)
    assert api.last_request.target == "/1?fixed=7&size=1"
    await rest("/{page}", properties=defaults, send_defaults=False)()
    assert api.last_request.target == "/1"


async def test_arguments_are_case_converted_aliased_and_renamed(rest, api):
    call = rest(
        "/{dataset}/{symbol}",
        path_aliases={"gene": "symbol"},
        path_param_safe={"dataset": "/"},
        uppercase_params=["gene"],
        lowercase_params=["name"],
        param_mapping={"top": "$top"},
    )
    await call(dataset="acs/acs5", gene="tp53", name="Aspirin", top=3)
    assert api.last_request.target == "/acs/acs5/TP53?name=aspirin&%24top=3"
    await call(dataset="d", gene="tp53", symbol="BRCA1")
    assert api.last_request.target == "/d/BRCA1"


@pytest.mark.parametrize(
    ("style", "value", "query"),
    [
        ("comma", [1, True], "f=1%2Ctrue"),
        ("pipe", ["a", "b"], "f=a%7Cb"),
        ("space", ["a", "b"], "f=a+b"),
        ("explode", {"x": 1, "y": 2}, "x=1&y=2"),
        ("deep", {"x": {"y": 1}}, "f%5Bx%5D%5By%5D=1"),
        ("json", ["a"], "f=%5B%22a%22%5D"),
    ],
)
async def test_lists_and_objects_are_serialized_in_their_style(rest, api, style, value, query):
    await rest(param_styles={"f": style})(f=value)
    assert api.last_request.target == f"/?{query}"


async def test_json_body_preserves_numbers_and_nulls(rest, api):
    call = rest("/{id}", method="patch", query_params=["dry"], header_params={"tag": "If-Match"})
    await call(id=1, dry=1, tag="v1", a=1.0, b=2**70, c=None, d="é")
    assert (api.last_request.method, api.last_request.target) == ("PATCH", "/1?dry=1")
    assert api.last_request.body.decode() == '{"a":1.0,"b":1180591620717411303424,"c":null,"d":"é"}'
    assert api.last_request.headers["Content-Type"] == "application/json"
    assert api.last_request.headers["If-Match"] == "v1"


async def test_a_body_can_be_a_form_text_or_one_argument(rest, api):
    await rest(method="POST", body="form")(q="a b&c", ids=[1, 2])
    assert api.last_request.body == b"q=a+b%26c&ids=1&ids=2"
    assert api.last_request.headers["Content-Type"] == "application/x-www-form-urlencoded"
    await rest(method="PUT", body_param="rows")(rows=[1, 2], mode="x")
    assert (api.last_request.target, api.last_request.body) == ("/?mode=x", b"[1,2]")
    headers = {"content-type": "text/x-fasta"}
    await rest(method="POST", body="text", body_param="s", headers=headers)(s=">a\nACGT")
    assert api.last_request.body == b">a\nACGT"
    assert api.last_request.headers.get_all("Content-Type") == ["text/x-fasta"]


@pytest.mark.parametrize("value", [None, "", ".", "..", "../admin", "a/../..", "..\\x", "..;/x"])
@pytest.mark.parametrize("safe", ["", "/"])
async def test_empty_or_path_traversal_argument_is_rejected(rest, api, value, safe):
    failure = await rest("/items/{id}", method="DELETE", path_param_safe={"id": safe})(id=value)
    assert (failure.reason, failure.fault) == (Reason.INVALID_ARGUMENTS, Fault.REFUSED)
    assert not api.requests


async def test_missing_path_argument_is_reported(rest):
    assert "'id'" in (await rest("/items/{id}")()).message


async def test_an_argument_cannot_add_a_header_or_fill_another_placeholder(rest, api, monkeypatch):
    monkeypatch.setenv("API_KEY", API_KEY)
    call = rest("/{a}/{b}", header_params={"tag": "X-Tag"})
    failure = await call(a=1, b=2, tag="x\r\nX-Admin: 1")
    assert failure.reason is Reason.INVALID_ARGUMENTS
    await call(a="{b}", b="${env:API_KEY}", tag="env:API_KEY")
    assert [request.target for request in api.requests] == ["/%7Bb%7D/%24%7Benv%3AAPI_KEY%7D"]
    assert api.last_request.headers["X-Tag"] == "env:API_KEY"


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        ("/", {"auth_param": {"env_var": "API_KEY", "param": "key"}}),
        ("/", {"params": {"key": "env:API_KEY"}}),
        ("/", {"params": {"key": API_KEY}}),
        ("/?key=${env:API_KEY}", {}),
    ],
)
async def test_an_argument_cannot_replace_a_credential(rest, api, monkeypatch, endpoint, fields):
    monkeypatch.setenv("API_KEY", API_KEY)
    call = rest(endpoint, param_styles={"more": "explode"}, echo_request_url=True, **fields)
    result = await call(key="mine", KEY="mine", more={"key": "mine"})
    assert api.last_request.target == "/?key=k3y%2FMarker%2B9876%3D%3D"
    assert "Marker" not in result["url"]


async def test_credentials_are_read_at_each_call(rest, api, monkeypatch):
    auth = {"env_var": "API_KEY", "header": "x-api-key", "register_url": "https://keys.test"}
    call = rest(auth_header=auth, auth_env="TOKEN")
    monkeypatch.setenv("TOKEN", "t1\n")
    failure = await call()
    assert "API_KEY" in failure.message and "https://keys.test" in failure.message
    assert failure.fault is Fault.REFUSED and not api.requests
    monkeypatch.setenv("API_KEY", "k1")
    await call()
    assert api.last_request.headers["Authorization"] == "Bearer t1"
    assert api.last_request.headers["x-api-key"] == "k1"


async def test_optional_credentials_are_omitted_when_unset(rest, api):
    header = {"env_var": "UNSET_KEY", "header": "X-Key", "required": False}
    await rest(auth_header=header, auth_param={"env_var": "UNSET_KEY"}, params={"token": "demo"})()
    assert api.last_request.target == "/?token=demo"
    assert "X-Key" not in api.last_request.headers


@pytest.mark.parametrize(
    ("endpoint", "fields", "cause"),
    [
        ("https://{host}/x", {}, "host"),
        ("https://api.test{path}", {}, "host"),
        ("https://u:p@api.test/", {}, "password"),
        ("https://a..b/", {}, "host"),
        ("ftp://api.test/", {}, "not an http"),
        ("/a/../b", {}, "segments"),
        ("/", {"method": "FETCH"}, "method"),
        ("/", {"header_params": {"h": "Host"}}, "cannot set"),
        ("/", {"auth_env": "T", "header_params": {"a": "authorization"}}, "cannot set"),
        ("/", {"headers": {"A B": "c"}}, "header name"),
        ("http://api.test/", {"auth_env": "T"}, "allow_http"),
        ("http://api.test/", {"auth_param": {"env_var": "T"}}, "allow_http"),
        ("http://api.test/?api_key=abc", {}, "allow_http"),
    ],
)
async def test_invalid_config_is_rejected_by_bind(rest, endpoint, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        rest(endpoint, **fields)
