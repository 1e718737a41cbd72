from urllib.parse import quote

import pytest

from mesh_core.model.outcome import Fault
from tests.support.processes import find_free_port

API_KEY = "k3y/Marker+9876=="


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ('</g?page=2>; rel="next"', "/g?page=2"),
        ("<?page=2>;REL=Next", "/v1/g?page=2"),
        ('<g?f=a,b&c=%2f>; title="x, <y>; rel=prev"; rel="last next"', "/v1/g?f=a,b&c=%2f"),
        ('</style>; rel=preload, </1>; rel="prev", </3>; rel="next"', "/3"),
        ('</caf\xe9>; rel="next"', "/caf%E9"),
    ],
)
async def test_a_next_link_marks_the_result_as_partial(rest, api, header, expected):
    api.queue_response([1], Link=header)
    result = await rest("/v1/g")()
    assert (result["links"]["next"], result["truncated"]) == (api.url + expected, True)


async def test_the_last_page_and_irrelevant_headers_add_no_warning(rest, api):
    ignored_headers = {
        "Set_Cookie": "a=b",
        "X_Auth_Token": "t",
        "X_RateLimit_Total": 9,
        "X_Next_Page": "",
    }
    api.queue_response([1], Link='</1>; rel="first", </a>; rel="next-archive"', **ignored_headers)
    expected = {"status": "success", "data": [1], "url": api.url + "/", "count": 1}
    assert await rest()() == expected | {"links": {"first": api.url + "/1"}}


@pytest.mark.parametrize(
    ("status", "name", "value", "is_truncated"),
    [
        (200, "x-total-count", "9", True),
        (200, "x-total-results", "2", False),
        (200, "x-next-page", "2", True),
        (200, "x-ms-continuation", "abc", True),
        (200, "content-range", "items 0-1/9", True),
        (200, "content-range", "0-1/*", False),
        (206, "content-range", "0-1/9", True),
        (206, "next-range", "]2..", True),
        (200, "etag", '"v1"', False),
    ],
)
async def test_pagination_headers_are_in_the_result(rest, api, status, name, value, is_truncated):
    api.queue_response([1, 2], status, **{name: value})
    result = await rest()()
    assert (result["headers"], result.get("truncated", False)) == ({name: value}, is_truncated)


async def test_next_link_takes_precedence_over_a_total_in_the_body(rest, api):
    api.queue_response({"total": 1, "rows": [1]}, Link="</2>; rel=next")
    paths = {"total_path": ["total"], "rows_path": ["rows"]}
    assert (await rest(pagination_disclosure=paths)())["truncated"] is True


async def test_a_write_reports_its_status_and_location(rest, api):
    call = rest("/orders/", method="POST")
    for body in (b"", b"<html>Created</html>"):
        api.queue_response(body, 201, Location="7", Content_Type="text/html")
        result = await call()
        assert (result["status_code"], result["location"]) == (201, f"{api.url}/orders/7")
    api.queue_response(status=303, Location="/orders/8")
    assert (await call())["location"] == f"{api.url}/orders/8"
    assert "Content-Type" not in api.last_request.headers
    api.queue_response(status=204)
    assert (await call())["status_code"] == 204


async def test_an_accepted_request_is_not_reported_as_finished(rest, api):
    api.queue_response(status=202, Operation_Location="https://api.test/jobs/1", Retry_After=5)
    result = await rest(method="POST")()
    assert result["status_code"] == 202 and "not finished" in result["note"]
    assert result["headers"] == {
        "operation-location": "https://api.test/jobs/1",
        "retry-after": "5",
    }


async def test_head_returns_the_headers_that_describe_the_resource(rest, api):
    api.queue_response(b"12345", Content_Type="application/json")
    result = await rest(method="HEAD")()
    assert result["headers"] == {"content-type": "application/json", "content-length": "5"}


async def test_not_modified_is_a_success_only_for_a_conditional_request(rest, api):
    call = rest(header_params={"etag": "If-None-Match"})
    api.queue_response(status=304)
    assert (await call(etag='"v1"'))["status_code"] == 304
    api.queue_response(status=304)
    assert (await call()).fault is Fault.ANSWERED


@pytest.mark.parametrize(
    ("secret", "encoded_secret"),
    [
        (API_KEY, API_KEY),
        (API_KEY, quote(API_KEY, safe="")),
        (API_KEY, "k3y/Marker%2b9876%3d="),
        (API_KEY, quote(quote(API_KEY, safe=""))),
        ("k3y1", "k3y1"),
    ],
)
async def test_secrets_are_redacted_from_links(rest, api, monkeypatch, secret, encoded_secret):
    monkeypatch.setenv("API_KEY", secret)
    call = rest("/${env:API_KEY}/genes", auth_param={"env_var": "API_KEY"}, method="POST")
    link = f"?token={encoded_secret}&page=2"
    api.queue_response(status=201, Link=f"<{link}>; rel=next", Location=link, X_Next_Url=link)
    result = await call()
    assert result["links"]["next"] == f"{api.url}/***/genes?token=***&page=2"
    api.queue_response(status=302, Location=link)
    assert "k3y" not in repr((result, await call()))


async def test_a_secret_in_a_link_in_the_body_is_redacted_in_any_encoding(rest, api, monkeypatch):
    monkeypatch.setenv("API_KEY", API_KEY)
    api.queue_response(b'{"cut": "\\ud83d", "next": "?key=k3y%2fMarker\\u002b9876%3d%3d"}')
    assert (await rest(auth_env="API_KEY")())["data"]["next"] == "?key=***"


@pytest.mark.parametrize(
    ("body", "media_type", "expected"),
    [
        (b"1.10", "text/plain", "1.10"),
        (b"12345\n", "text/plain; charset=utf-8", "12345\n"),
        (b"null", "text/plain", "null"),
        (b'"quoted"', "text/csv", '"quoted"'),
        (b"true", "application/octet-stream", "true"),
        (b"42", "text/html", "42"),
        (b"[1]", "text/markdown", "[1]"),
        (b'{"a": 1}\n', "application/x-ndjson", '{"a": 1}\n'),
        ("é".encode("utf-16"), "text/plain; charset=utf-16", "é"),
        ("é".encode("utf-16"), "text/plain", "é"),
        (b' {"a": 1}', "text/plain", {"a": 1}),
        (b"[1]", "text/javascript", [1]),
        (b"1.5", "application/json", 1.5),
        (b'"a"', "application/problem+json", "a"),
        (b'{"a": ["x\\ud83d"], "\\udc00": 1}', "application/json", {"a": ["x�"], "�": 1}),
    ],
)
async def test_media_type_selects_text_or_json(rest, remote_tool, api, body, media_type, expected):
    for _ in range(2):
        api.queue_response(body, Content_Type=media_type)
    assert ((await rest()())["data"], await remote_tool()) == (expected, expected)


async def test_remote_tool_error_with_a_lone_surrogate_is_preserved(remote_tool, api):
    api.queue_response(b'{"error": "cut \\ud83d"}', 400)
    assert (await remote_tool()).result.json == b'{"error": "cut \\ufffd"}'


async def test_remote_tool_result_includes_http_metadata(remote_tool, api):
    metadata = {"status_code": 201, "location": f"{api.url}/7"}
    api.queue_response(status=201, Location="/7")
    assert await remote_tool() == {"data": None, "_http": metadata}
    api.queue_response({"location": "Oslo"}, 201, Location="/7")
    assert await remote_tool() == {"location": "Oslo", "_http": metadata}
    api.queue_response([1], Link="</2>; rel=next")
    result = await remote_tool()
    assert (result["data"], result["_http"]["links"]) == ([1], {"next": f"{api.url}/2"})
    api.queue_response([1], 201, ETag="v1")
    assert await remote_tool() == [1]


@pytest.mark.parametrize("status", [307, 308])
@pytest.mark.parametrize(
    "locations", [["/a?x=1&y=2"], ["/%61?y=2&x=1#f"], ["#f"], ["/b", "/a?x=1&y=2"], ["/b", "/b"]]
)
async def test_write_is_not_redirected_to_a_url_that_received_it(rest, api, status, locations):
    for location in locations:
        api.queue_response(status=status, Location=location)
    failure = await rest("/a?x=1&y=2", method="POST")()
    assert (failure.fault, len(api.requests)) == (Fault.ANSWERED, len(locations))
    assert "may have run" in failure.message


async def test_a_write_follows_a_redirect_to_a_new_url_and_a_303_to_its_own(rest, api):
    api.queue_response(status=307, Location="/a/")
    api.queue_response(status=303, Location="/a/")
    assert (await rest("/a", method="POST")())["status"] == "success"
    requests = [(request.method, request.target) for request in api.requests]
    assert requests == [("POST", "/a"), ("POST", "/a/"), ("GET", "/a/")]


async def test_write_may_have_run_if_it_fails_after_a_redirect(rest, api):
    call = rest(method="POST")
    api.queue_response(status=307, Location="/b")
    api.queue_response(status=429, Retry_After=1)
    assert (await call()).fault is Fault.TOOL_FAILED
    api.queue_response(status=303, Location=f"http://127.0.0.1:{find_free_port()}/")
    assert (await call()).fault is Fault.TOOL_FAILED
    api.queue_response(status=303, Location="/receipt")
    api.queue_response(status=404)
    failure = await call()
    assert "may have run" in failure.message
    assert failure.details["location"] == f"{api.url}/receipt"


async def test_a_get_that_is_not_repeatable_is_treated_as_a_write(rest, api):
    call = rest("/send", repeatable=False)
    api.queue_response(status=302, Location="/send")
    assert ((await call()).fault, len(api.requests)) == (Fault.ANSWERED, 1)
    api.queue_response(status=302, Location="/sent")
    api.queue_response(status=429, Retry_After=1)
    assert not (await call()).never_ran
