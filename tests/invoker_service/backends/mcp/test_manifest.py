"""Reading an upstream's lists, and watching them for changes."""

import asyncio
import itertools

import pytest

from invoker_service.catalog import discovery
from tests.support.upstream import (
    STANDARD_TOOLS,
    Drop,
    MockUpstream,
    RpcError,
    Status,
    build_upstream_command,
    hang,
)
from tests.support.waiting import wait_until_async

NAMES = {tool.__name__ for tool in STANDARD_TOOLS}


async def get_new_value():
    return "new"


async def test_every_page_of_every_list_is_read(invoker, upstream):
    upstream.page_size = 2
    upstream.resources = [{"uri": f"a://{n}", "name": str(n)} for n in range(5)]
    upstream.templates = [{"uriTemplate": f"a://{n}/{{x}}", "name": str(n)} for n in range(3)]
    upstream.prompts = [{"name": f"p{n}"} for n in range(4)]

    await invoker.add_upstream(upstream.url)

    manifest = invoker.service.snapshot.upstreams["up"].manifest
    assert manifest.tools == list(upstream.definitions.values())
    assert manifest.resources == upstream.resources
    assert manifest.resource_templates == upstream.templates
    assert manifest.prompts == upstream.prompts


async def test_failed_list_or_invalid_entry_does_not_drop_tools(invoker, stateless_server):
    async def fail_list(_):
        raise RpcError(-32603)

    stateless_server.prompts = [{"name": "p"}]
    stateless_server.handlers["prompts/list"] = fail_list
    stateless_server.definitions["junk"] = "not an object"

    await invoker.add_upstream(stateless_server.url)

    assert invoker.tools == NAMES
    assert invoker.get_status().problems


async def test_unbounded_list_is_rejected(invoker, stateless_server):
    cursors = itertools.count()

    async def list_tools(_):
        return {"tools": [{}] * 30_000, "nextCursor": str(next(cursors))}

    stateless_server.handlers["tools/list"] = list_tools

    assert "100,000" in await invoker.discover(stateless_server.url)


def serve_pages(upstream, pages):
    """`pages` maps a cursor to an exception, or to the names on that page and the next cursor."""

    async def list_tools(params):
        if isinstance(page := pages[params.get("cursor")], Exception):
            raise page
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in page[0]]
        return {"tools": tools, "nextCursor": page[1]}

    upstream.handlers["tools/list"] = list_tools


@pytest.mark.parametrize(
    ("pages", "names", "diagnostic"),
    [
        ({None: ("a", ""), "": ("b", None)}, "ab", None),
        ({None: ("a", 0), 0: ("b", None)}, "ab", None),
        ({None: ("", "1"), "1": ("b", None)}, "b", None),
        # Servers that end a list with an empty cursor.
        ({None: ("a", ""), "": ("a", "")}, "a", None),
        ({None: ("a", "1"), "1": ("b", ""), "": ("a", "1")}, "ab", None),
        ({None: ("a", ""), "": RpcError(-32602)}, "a", None),
        ({None: ("a", "1"), "1": ("b", "1")}, "ab", "repeats a page"),
        ({None: ("a", "1"), "1": RpcError(-32603, "Bad page")}, "a", "Bad page"),
        ({None: ("a", "1"), "1": Status(503)}, "a", "HTTP 503"),
        ({None: ("a", ["1"])}, "a", "tools/list is incomplete"),
    ],
)
async def test_every_readable_page_is_listed(invoker, stateless_server, pages, names, diagnostic):
    serve_pages(stateless_server, pages)

    await invoker.add_upstream(stateless_server.url)

    assert invoker.tools == set(names)
    assert [diagnostic in message for message in invoker.get_status().problems] == (
        [True] if diagnostic else []
    )


async def test_an_interrupted_listing_removes_no_tool_and_is_read_again(invoker, stateless_server):
    pages = {None: ("a", "1"), "1": ("b", None)}
    serve_pages(stateless_server, pages)
    await invoker.add_upstream(stateless_server.url)

    pages["1"] = Status(503)
    invoker.service.start()
    await wait_until_async(lambda: invoker.get_status().problems)
    assert invoker.tools == {"a", "b"}

    pages["1"] = ("c", None)
    await wait_until_async(
        lambda: invoker.tools == {"a", "c"} and not invoker.get_status().problems
    )


async def test_repeatedly_interrupted_listing_is_retried_with_backoff(
    invoker, stateless_server, monkeypatch
):
    delays = {"_INITIAL_BACKOFF_SECONDS": 0.02, "_MAX_BACKOFF_SECONDS": 0.02}
    for name, seconds in (delays | {"_MIN_INTERVAL_SECONDS": 0}).items():
        monkeypatch.setattr(discovery, name, seconds)
    serve_pages(stateless_server, {None: ("a", "1"), "1": Status(503)})
    await invoker.add_upstream(stateless_server.url)
    stateless_server.requests.clear()

    invoker.service.start()
    await asyncio.sleep(0.5)

    # Each round requests two pages.
    assert len(stateless_server.get_requests("tools/list")) <= 2 * 7


@pytest.mark.parametrize(
    ("malformed_field", "is_listed"),
    [
        (rb'"description":"cut \ud83d"', True),
        (b'"description":"caf\xe9"', True),
        (b'"_meta":{"limit":1e999}', False),
        (b'"_meta":' + b'{"a":' * 300 + b"1" + b"}" * 300, False),
    ],
    ids=["lone surrogate", "not UTF-8", "out of range", "too deep"],
)
@pytest.mark.parametrize("upstream", ["stateless-json", "http-sse"], indirect=True)
async def test_malformed_tool_is_reported_and_does_not_drop_others(
    invoker, upstream, malformed_field, is_listed
):
    async def list_tools(_):
        entry = b'{"name":"%b","inputSchema":{"type":"object"},%b}'
        return b'{"tools":[%b,%b]}' % (
            entry % (b"flawed", malformed_field),
            entry % (b"good", b'"x":1'),
        )

    upstream.handlers["tools/list"] = list_tools

    await invoker.add_upstream(upstream.url)

    assert invoker.tools == ({"flawed", "good"} if is_listed else {"good"})
    (diagnostic,) = invoker.get_status().problems
    assert "'flawed'" in diagnostic


@pytest.mark.parametrize("error", [Status(502), Drop(), RpcError(-32603), None])
async def test_failed_prompt_list_is_reported_and_does_not_drop_tools(
    invoker, stateless_server, error
):
    async def fail_list(_):
        raise error or await hang()

    stateless_server.prompts = [{"name": "p"}]
    stateless_server.handlers["prompts/list"] = fail_list

    await invoker.add_upstream(stateless_server.url, **({} if error else {"handshake_timeout": 2}))

    assert invoker.tools == NAMES
    assert "prompts/list is incomplete" in invoker.get_status().problems[0]


async def test_list_request_times_out(invoker, stateless_server):
    stateless_server.handlers["tools/list"] = lambda _: asyncio.sleep(60)

    assert "within 0.5 s" in await invoker.discover(stateless_server.url, handshake_timeout=0.5)


async def test_list_changes_and_unannounced_restarts_are_detected(invoker, upstream):
    invoker.service.start()
    invoker.declare_upstream(upstream.url)
    await wait_until_async(lambda: invoker.tools == NAMES and upstream.listeners)

    upstream.add_tool(get_new_value)
    upstream.remove_tool("add")
    upstream.definitions["echo"]["description"] = "Edited."
    await upstream.notify_list_changed()
    await wait_until_async(lambda: invoker.tools == NAMES - {"add"} | {"get_new_value"})
    assert invoker.service.snapshot.tools["echo"].spec.config["description"] == "Edited."

    await upstream.stop()
    upstream.remove_tool("get_new_value")
    await upstream.start()
    await wait_until_async(lambda: invoker.tools == NAMES - {"add"})


async def test_upstream_that_cannot_start_does_not_block_others(invoker, stateless_server):
    late_upstream = MockUpstream(get_new_value)
    invoker.service.start()
    invoker.declare_upstream(stateless_server.url)
    invoker.declare_upstream(["no-such-program"], "missing", prefix="missing_")
    invoker.declare_upstream(late_upstream.url, "late", prefix="late_")

    await wait_until_async(lambda: invoker.tools and invoker.get_status("missing").problems)
    await wait_until_async(lambda: invoker.get_status("late").problems)
    assert await invoker.call_for_value("count") == 1
    assert "cannot start 'no-such-program'" in invoker.get_status("missing").problems[0]
    assert "refused the connection" in invoker.get_status("late").problems[0]

    async with late_upstream:
        await wait_until_async(lambda: "late_get_new_value" in invoker.tools)


async def test_upstreams_start_concurrently(invoker, tmp_path):
    # Each subprocess responds only after all have started, and upstream "a" never does.
    script = tmp_path / "barrier.py"
    script.write_text(
        "import time\n"
        f"directory = Path({str(tmp_path)!r})\n"
        "(directory / f'{os.getpid()}.here').touch()\n"
        "while len(list(directory.glob('*.here'))) < 4: time.sleep(0.02)\n"
    )
    invoker.service.start()
    invoker.declare_upstream(
        build_upstream_command("--script", script, "--handshake-delay", 600), "a", prefix="a_"
    )
    for name in "bcd":
        invoker.declare_upstream(
            build_upstream_command("--script", script), name, prefix=f"{name}_"
        )

    await wait_until_async(lambda: {"b_add", "c_add", "d_add"} <= invoker.tools)
    assert "a_add" not in invoker.tools
