import bz2
import gzip
import io
import json
import lzma
import zipfile
from compression import zstd

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from invoker_service.backends.rest.config import RestFields
from invoker_service.backends.rest.redirects import HttpRequest
from invoker_service.backends.rest.response import RestResponse
from invoker_service.backends.rest.truncation import find_truncation
from mesh_core.model.outcome import Failure, Fault, Reason

CSV_BODY = b"id,value\n" + b"".join(b"%d,%d\n" % (index, index**3) for index in range(30))
XML = '<?xml version="1.0"?><a x="1"><a>é &amp; <![CDATA[<b>]]></a><!-- c --><c/></a>'.encode()
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17) + b"\0\0\0\0IEND\xaeB`\x82"
JPEG = b"\xff\xd8\xff\xe1 thumbnail \xff\xd9 \xff\xda\0\x0c scan \xff\xd9"


def build_zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("table.csv", CSV_BODY)
    return buffer.getvalue()


async def is_truncated(body, media_type, charset=None):
    headers = {"Content-Length": str(len(body))}
    response = RestResponse(
        HttpRequest("GET", URL("/"), {}, None), 200, headers, media_type, charset, body, ()
    )
    return await find_truncation(response, RestFields("/")) is not None


def build_close_delimited_writer(body, media_type):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nConnection: close\r\n\r\n" % media_type.encode()
    return lambda writer: writer.write(head + body)


def assert_transport_failure(outcome):
    assert isinstance(outcome, Failure), outcome
    assert (outcome.reason, outcome.fault) == (Reason.UNAVAILABLE, Fault.ENDPOINT_FAILED)
    assert "incomplete" in outcome.message


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(
    scalars,
    lambda children: st.lists(children) | st.dictionaries(st.text(max_size=2), children),
    max_leaves=6,
)


@settings(max_examples=60)
@given(values, st.booleans(), st.sampled_from([None, 1]))
async def test_every_prefix_of_a_json_document_is_detected(value, ensure_ascii, indent):
    body = json.dumps({"k": value}, ensure_ascii=ensure_ascii, indent=indent).encode()
    for media_type, start in (("application/geo+json", 1), ("text/plain", body.index(b"k"))):
        assert not await is_truncated(body, media_type)
        for length in range(start, len(body)):
            assert await is_truncated(body[:length], media_type), body[:length]


@pytest.mark.parametrize(
    ("body", "media_type", "min_detectable_length"),
    [
        (b'"a\\ud83d\\ude00\\n"', "application/json", 1),
        (b'{"a": 1}\n{"b": [true, -1.5e-3]}', "application/x-ndjson", 10),
        (b'{"a": 1}\n{"b": null}', "application/json", 10),
        (b'\x1e{"a": 1}\n\x1e{"b": "c"}', "application/json-seq", 12),
        (XML, "application/atom+xml", 1),
        (XML, "text/plain", 6),
        (b"data: 1\n\nevent: e\r\ndata: 2\n\n", "text/event-stream", 10),
        (b"--b\r\n\r\ntext\r\n--b--", "multipart/mixed", 3),
        (gzip.compress(CSV_BODY), "application/gzip", 3),
        (bz2.compress(CSV_BODY), "application/octet-stream", 10),
        (lzma.compress(CSV_BODY), "application/x-xz", 6),
        (zstd.compress(CSV_BODY), "application/zstd", 4),
        (build_zip(), "application/zip", 4),
        (PNG, "image/png", 16),
        (JPEG, "image/jpeg", JPEG.index(b" scan")),
        (b"%PDF-1.7\n1 0 obj\nendobj\n%%EOF\n2 0 obj\nendobj\n%%EOF", "application/pdf", 37),
        (b"PAR1\x15 pages \x10\0\0\0PAR1", "application/vnd.apache.parquet", 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_every_distinguishable_prefix_is_detected(body, media_type, min_detectable_length):
    assert not await is_truncated(body, media_type)
    for length in range(min_detectable_length, len(body)):
        assert await is_truncated(body[:length], media_type), body[:length]


@pytest.mark.parametrize(
    ("body", "media_type", "fields"),
    [
        (b'[{"a": 1}, {"a": 2', "application/json", {}),
        (b'{"rows": [1, 2', "text/html", {}),
        ('["é"]'.encode("utf-16")[:-1], "application/json; charset=utf-16", {}),
        (b'a;b\n1;"x\ny', "text/csv", {}),
        (b'a|b\n1|"x""', "text/plain", {"parse_csv": True, "csv_delimiter": "|"}),
        ("naïve café".encode()[:-1], "text/plain", {}),
        ("café".encode()[:-1], "text/plain; charset=utf-8", {}),
        (gzip.compress(CSV_BODY) + gzip.compress(CSV_BODY)[:-9], "text/csv", {"parse_csv": True}),
        (b"<a>" + b"<b>1</b>" * 20_000, "application/xml", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_incomplete_body_is_a_transport_failure(rest, api, body, media_type, fields):
    api.queue_response(body, Content_Type=media_type)
    api.queue_response(build_close_delimited_writer(body, media_type))
    assert_transport_failure(await rest(**fields)())
    assert_transport_failure(await rest(**fields)())


async def test_incomplete_remote_tool_body_is_a_transport_failure(remote_tool, api):
    api.queue_response(b'{"result": "a', Content_Type="application/json")
    assert_transport_failure(await remote_tool())


@pytest.mark.parametrize(
    ("body", "media_type"), [(b"a,b,c\n1,2,3\n4,5", "text/csv"), (b"", "application/json")]
)
async def test_ambiguous_truncation_is_reported_only_without_http_framing(
    rest, api, body, media_type
):
    api.queue_response(build_close_delimited_writer(body, media_type))
    assert_transport_failure(await rest()())
    api.queue_response(body, Content_Type=media_type)
    assert (await rest()())["data"] == body.decode()


@pytest.mark.parametrize(
    ("body", "media_type"),
    [
        ("OK", "application/json"),
        ('{"a": NaN, "b": "line\nbreak"}', "application/json"),
        ("{'a': 1}", "application/json"),
        ('{"a": 1,}', "application/json"),
        ('{"a": 1}\n{"a": 2}\n', "application/json"),
        ('callback({"a": 1});', "application/json"),
        ("[0, 1", "text/plain"),
        ("[[wiki link", "text/plain"),
        ('"an open quote', "text/plain"),
        ("<b>bold", "text/plain"),
        ("<a>&nbsp;<br></a>", "text/xml"),
        ("<a/><a/>", "text/xml"),
        ("Not found", "application/xml"),
        ('a,b\n5" disk,"x ""y"""\n1,2', "text/csv"),
        ('a;b\n1;"x,"\n', "text/csv"),
        ('# export\na;b\n1;"x,"\n', "text/csv"),
        ('a\tb\n"x\t1', "text/tab-separated-values"),
        ("data: 1\n\n: comment\n", "text/event-stream"),
        ("data: 1\n\ndata: [DONE]", "text/event-stream"),
    ],
)
async def test_complete_body_from_a_nonconforming_server_is_accepted(rest, api, body, media_type):
    api.queue_response(build_close_delimited_writer(body.encode(), media_type))
    assert (await rest()())["data"] == body


async def test_a_tsv_that_ends_inside_a_row_is_a_transport_failure(rest, api):
    api.queue_response(
        build_close_delimited_writer(b"a\tb\tc\n1\t2\t3\n4\t5", "text/tab-separated-values")
    )
    assert_transport_failure(await rest()())


async def test_an_unrequested_byte_range_is_a_transport_failure(rest, api):
    for headers in ({"Content_Range": "bytes 0-2/9"}, {"Content_Range": "bytes 0-2/*"}, {}):
        api.queue_response(b"123", 206, **headers)
        assert_transport_failure(await rest()())
    api.queue_response(b"123", 206, Content_Range="bytes 0-2/3")
    result = await rest()()
    assert result["data"] == "123" and "truncated" not in result


async def test_a_requested_byte_range_is_returned_as_partial(rest, api):
    api.queue_response(b"[1,", 206, Content_Range="bytes 0-2/9", Content_Type="application/json")
    result = await rest(header_params={"span": "Range"})(span="bytes=0-2")
    assert (result["data"], result["truncated"]) == ("[1,", True)
