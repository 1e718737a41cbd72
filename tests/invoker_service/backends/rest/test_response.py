import base64
import gzip
import json
from urllib.parse import quote

import pytest
from yarl import URL

from invoker_service.backends.rest.redirects import HttpRequest, build_redirect_request
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.outcome import Fault, Reason
from tests.support.processes import find_free_port
from tests.support.recorder import Recorder

API_KEY = "k3y/Marker+9876=="


async def test_json_is_passed_through_verbatim(rest, api):
    body = b'[1.0, 1.10, 9007199254740993, 1180591620717411303424, 1e400, "\xc3\xa9"]'
    api.queue_response(body)
    result = await rest(raw=True)()
    assert body in result
    assert json.loads(result)["count"] == 6


@pytest.mark.parametrize(
    ("body", "content_type", "data"),
    [
        (b"", "text/html", ""),
        (b"@article{a}", "text/plain", "@article{a}"),
        (b'\xef\xbb\xbf{"a": 1}', "application/json", {"a": 1}),
        (b'{"a": 1}', "text/html", {"a": 1}),
        ('["é"]'.encode("utf-16"), "application/json; charset=utf-16", ["é"]),
        (b"caf\xe9", "text/plain; charset=iso-8859-1", "café"),
        (b"caf\xe9", "text/plain", {"content_type": "text/plain", "base64": "Y2Fm6Q=="}),
        (b"\xff\xfeab", "audio/mpeg", {"content_type": "audio/mpeg", "base64": "//5hYg=="}),
        (b"<html>", "text/plain", "<html>"),
        (b"42", "text/html", "42"),
        (b"ok", "text/plain; charset=nonsense", "ok"),
        ('["é"]'.encode(), "application/json; charset=us-ascii", ["é"]),
        (b"\x89PNG", "image/png", {"content_type": "image/png", "base64": "iVBORw=="}),
    ],
)
async def test_other_bodies_are_decoded_without_loss(rest, api, body, content_type, data):
    api.queue_response(body, Content_Type=content_type)
    assert (await rest()())["data"] == data


@pytest.mark.parametrize("fields", [{}, {"parse_csv": True}])
@pytest.mark.parametrize("content_type", ["text/html", "application/xhtml+xml"])
@pytest.mark.parametrize("body", [b"\n<!DOCTYPE html><p>Not found</p>", b"<p>Non trouv\xe9</p>"])
async def test_html_page_is_a_failure(rest, api, fields, content_type, body):
    api.queue_response(body, Content_Type=content_type)
    failure = await rest(**fields)()
    assert failure.fault is Fault.ANSWERED and "HTML" in failure.message


@pytest.mark.parametrize(
    ("content_type", "parse_csv"),
    [("application/json", False), ("text/csv", True), ("text/plain", True)],
)
async def test_html_page_under_a_data_media_type_is_a_failure(rest, api, content_type, parse_csv):
    api.queue_response(b"<!DOCTYPE html><p>Log in</p>", Content_Type=content_type)
    failure = await rest(parse_csv=parse_csv)()
    assert failure.fault is Fault.ANSWERED and "HTML" in failure.message


@pytest.mark.parametrize("content_type", ["text/plain", "text/html", "application/json"])
async def test_api_key_is_redacted_from_undecodable_text(rest, api, monkeypatch, content_type):
    monkeypatch.setenv("API_KEY", API_KEY)
    api.queue_response(b'["d\xe9mo democracy %b"]' % API_KEY.encode(), Content_Type=content_type)
    result = await rest(auth_env="API_KEY", params={"token": "demo"})()
    assert base64.b64decode(result["data"]["base64"]) == b'["d\xe9mo democracy ***"]'


@pytest.mark.parametrize("content_type", ["text/csv", "application/octet-stream"])
async def test_undecodable_csv_is_a_failure(rest, api, content_type):
    api.queue_response(b"name\ncaf\xe9\n", Content_Type=content_type)
    failure = await rest(parse_csv=True)()
    assert failure.fault is Fault.ANSWERED and "charset utf-8" in failure.message


async def test_csv_is_parsed_into_rows(rest, api):
    api.queue_response(b'a;b\r\n1;"x;\ny"\r\n')
    result = await rest(parse_csv=True, csv_delimiter=";")()
    assert result["data"] == [{"a": "1", "b": "x;\ny"}]
    assert (result["columns"], result["count"]) == (["a", "b"], 1)


async def test_client_side_limit_applies_to_the_extracted_rows(rest, api):
    api.queue_response({"rows": [1, 2, 3]})
    result = await rest(extract_path="rows", client_side_limit=True)(limit=2)
    assert (result["data"], result["count"], result["total_before_limit"]) == ([1, 2], 2, 3)
    assert api.last_request.target == "/"
    api.queue_response([["name"], ["a"], ["b"]])
    result = await rest(client_side_limit=True, client_side_limit_preserve_header=True)(limit=1)
    assert (result["data"], result["count"]) == ([["name"], ["a"]], 1)


async def test_partial_and_empty_results_have_a_note(rest, api):
    paths = {"total_path": [0, "total"], "rows_path": [1], "more_hint": "Ask for page 2."}
    call = rest(pagination_disclosure=paths, empty_result_note="Check the spelling.")
    api.queue_response([{"total": 5}, ["a"]])
    result = await call()
    assert (result["count"], result["total_available"], result["truncated"]) == (1, 5, True)
    assert result["truncation_note"].endswith("Ask for page 2.")
    api.queue_response([])
    assert (await call())["note"] == "Check the spelling."


@pytest.mark.parametrize(
    ("status", "retry_after", "fault"),
    [
        (401, 3, Fault.ANSWERED),
        (404, 3, Fault.ANSWERED),
        (429, 3, Fault.THROTTLED),
        (500, 3, Fault.TOOL_FAILED),
        (502, 3, Fault.ENDPOINT_FAILED),
        (503, 3, Fault.THROTTLED),
        (503, None, Fault.ENDPOINT_FAILED),
    ],
)
async def test_an_error_status_is_one_classified_attempt(rest, api, status, retry_after, fault):
    headers = {"Retry_After": retry_after} if retry_after else {}
    api.queue_response(b"no such gene " + b"x" * 1000, status, **headers)
    failure = await rest("/g", unreachable_alternatives="Try the mirror.")(q=1)
    assert (failure.fault, len(api.requests)) == (fault, 1)
    assert "no such gene" in failure.text and failure.text.endswith("Try the mirror.")
    assert (failure.details["status_code"], failure.details["url"]) == (status, api.url + "/g")
    assert len(failure.details["detail"]) == 500
    assert failure.retry_after == (retry_after if fault is Fault.THROTTLED else None)


async def test_a_refused_connection_differs_from_a_dropped_one(rest, api):
    assert (await rest(f"http://127.0.0.1:{find_free_port()}/")()).fault is Fault.UNREACHABLE
    api.queue_response(lambda writer: None)
    api.queue_response(
        lambda writer: writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[1,")
    )
    call = rest()
    assert [(await call()).fault, (await call()).fault] == [Fault.ENDPOINT_FAILED] * 2
    assert len(api.requests) == 2


@pytest.mark.parametrize("status", [200, 403, 500])
@pytest.mark.parametrize(
    "encoded_key",
    [
        API_KEY,
        quote(API_KEY, safe=""),
        API_KEY.replace("/", "\\/"),
        API_KEY.replace("+", "\\u002B"),
    ],
)
async def test_api_key_echoed_by_the_server_is_redacted(
    rest, api, monkeypatch, status, encoded_key
):
    monkeypatch.setenv("API_KEY", API_KEY)
    # In an error, the API key spans the offset at which `detail` is truncated.
    api.queue_response(f'{{"n": 1.0, "next": "{"x" * 465}?key={encoded_key}"}}'.encode(), status)
    outcome = await rest("/${env:API_KEY}", auth_env="API_KEY")()
    assert "k3y" not in repr(outcome) and "xxx" in repr(outcome)


async def test_non_secret_environment_value_is_not_redacted(rest, api, monkeypatch):
    monkeypatch.setenv("SPECIES", "homo_sapiens")
    api.queue_response(["homo_sapiens", "democracy"])
    result = await rest(params={"species": "env:SPECIES", "token": "demo"})()
    assert result["data"] == ["homo_sapiens", "democracy"]


def build_oversized_writer(status):
    def write_response(writer):
        writer.write(b"HTTP/1.1 %d X\r\nConnection: close\r\n\r\n" % status)
        for _ in range(2 * MAX_MESSAGE_BYTES >> 20):
            writer.write(b"x" * (1 << 20))

    return write_response


async def test_bodies_that_exceed_the_limits_are_rejected(rest, api):
    api.queue_response(gzip.compress(bytes(MAX_MESSAGE_BYTES + 1), 1), Content_Encoding="gzip")
    api.queue_response(build_oversized_writer(200))
    api.queue_response(b"[" * 200 + b"]" * 200)
    api.queue_response(b"[" * 200_000)
    call = rest()
    for _ in range(4):
        failure = await call()
        assert (failure.reason, failure.fault) == (Reason.TOO_LARGE, Fault.ANSWERED)
    api.queue_response(build_oversized_writer(404))
    assert (await call()).details["status_code"] == 404


async def test_credentials_follow_a_redirect_only_within_their_origin(rest, api, monkeypatch):
    monkeypatch.setenv("API_KEY", API_KEY)
    call = rest(auth_env="API_KEY", headers={"X-Team": "lab", "Accept": "text/csv"})
    with Recorder() as other_api:
        api.queue_response(status=301, Location="/moved?sig=a%2Fb")
        api.queue_response(status=302, Location=f"{other_api.url}/file")
        other_api.queue_response([1])
        assert (await call())["data"] == [1]
    assert api.last_request.target == "/moved?sig=a%2Fb"
    assert api.last_request.headers["Authorization"] == f"Bearer {API_KEY}"
    assert not {"Authorization", "X-Team"} & set(other_api.last_request.headers)
    assert other_api.last_request.headers["Accept"] == "text/csv"


async def test_redirect_loop_stops_at_max_redirects(rest, api):
    for _ in range(20):
        api.queue_response(status=302, Location="/")
    assert (await rest()()).details["status_code"] == 302
    assert len(api.requests) == 11


async def test_a_write_is_never_sent_again_after_a_redirect(rest, api):
    call = rest(method="POST")
    api.queue_response(status=302, Location="/elsewhere")
    assert (await call(a=1)).fault is Fault.ANSWERED
    api.queue_response(status=303, Location="/receipt")
    api.queue_response(status=429)
    assert (await call(a=1)).fault is Fault.TOOL_FAILED
    assert [request.method for request in api.requests] == ["POST", "POST", "GET"]


@pytest.mark.parametrize(
    ("method", "location", "is_followed"),
    [
        ("GET", "https://cdn.test/x", True),
        ("POST", "/x", True),
        ("POST", "https://cdn.test/x", False),
        ("GET", "http://api.test/x", False),
        ("GET", "https://localhost/x", False),
        ("GET", "https://10.0.0.1/x", False),
        ("GET", "https://user:pw@cdn.test/", False),
        ("GET", "file:///x", False),
        ("GET", "https://[", False),
        ("GET", "https://a..b/", False),
        ("GET", f"https://cdn.test/x?key={quote(API_KEY, safe='')}", False),
    ],
)
def test_only_safe_redirects_are_followed(method, location, is_followed):
    request = HttpRequest(method, URL("https://api.test/a"), {}, None)
    assert (build_redirect_request(request, 307, location, [API_KEY]) is not None) is is_followed


async def test_a_remote_tool_posts_its_arguments_and_returns_the_body(rest, api):
    call = rest(
        config={"type": "RemoteTool", "remote_info": {"server_type": "REST", "url": api.url}}
    )
    api.queue_response({"result": "HI", "success": True})
    assert await call(text="hi", n=1.0) == {"result": "HI", "success": True}
    assert (api.last_request.method, api.last_request.body) == ("POST", b'{"text":"hi","n":1.0}')
    for status in (200, 400):
        api.queue_response({"error": "Unknown operation", "success": False}, status)
        failure = await call()
        assert failure.fault is Fault.ANSWERED
        assert json.loads(failure.result.json) == {"error": "Unknown operation", "success": False}
    api.queue_response(status=204)
    assert await call() is None
