"""A scripted MCP server for tests. Its tools are async functions, and it records all requests.

    async with MockUpstream(protocol="legacy", sse=True) as upstream:   # `with` runs it on a thread

        @upstream.add_tool(idempotent=True)
        async def echo_text(text: str):
            if len(upstream.calls) == 1:
                raise Status(503)       # or Drop(), RpcError(code); or `await hang()`
            await current_request().report_progress(1, total=2)
            return {"text": text}       # or text, any JSON value, Result(...), build_error_result()

        ... upstream.url, .calls, .requests, .cancelled, .running, .handshakes, .connections

`await upstream.stop()` and `.start()` keep the port and clear the sessions. On a thread, write
`upstream.run(upstream.stop())`. `MockUpstream(*STANDARD_TOOLS)` has the tools at the end of this
file, as does the subprocess: `build_upstream_command("--port", 8000)`, without flags for stdio, or
`python -m tests.support.upstream`. The subprocess reports its counters through the `stats` tool and
`GET /stats`.
"""

import argparse
import asyncio
import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path

from tests.support.upstream_script import (
    Drop,
    Result,
    RpcError,
    ScriptedServer,
    Status,
    build_error_result,
    current_request,
    encode_json,
    hang,
)

__all__ = [
    "STANDARD_TOOLS",
    "Drop",
    "MockUpstream",
    "Result",
    "RpcError",
    "Status",
    "build_error_result",
    "build_upstream_command",
    "current_request",
    "hang",
]


class MockUpstream(ScriptedServer):
    """Also accepts `protocol` ("modern" or "legacy"), `page_size` and `handshake_delay`.

    `sse` responds to calls with event streams. `expired_status` is the status for an unknown
    session. Without `issues_session_ids`, the handshake-based protocol has no sessions.
    """

    def __init__(
        self,
        *tools,
        port=None,
        sse=False,
        expired_status=404,
        ssl=None,
        issues_session_ids=True,
        **options,
    ):
        super().__init__(*tools, **options)
        if port is None:
            from tests.support.processes import find_free_port

            port = find_free_port()
        self.port, self.sse, self.expired_status, self.ssl = port, sse, expired_status, ssl
        origin = f"{'https' if ssl else 'http'}://127.0.0.1:{port}"
        self.url = f"{origin}/mcp"
        # The deprecated HTTP+SSE transport, for the handshake-based protocol.
        self.sse_url = f"{origin}/sse"
        self.messages_url = "/messages"
        self.issues_session_ids = issues_session_ids
        # An async function from an aiohttp request to a response, or to None for default handling.
        self.intercept = None
        # Added to every response of /mcp that has a JSON-RPC result or error.
        self.response_headers = {}
        self.connections = set()
        self.sessions, self.state = {}, {}
        self._http = None

    def get_stats(self):
        return {
            "calls": Counter(request.name for request in self.calls),
            "cancelled": len(self.cancelled),
            "running": self.running,
            "handshakes": self.handshakes,
            "connections": len(self.connections),
        }

    async def start(self):
        # Imported lazily, so that the stdio subprocess starts quickly.
        from tests.support.upstream_http import HttpTransport

        self._http = HttpTransport(self)
        await self._http.start()
        return self

    async def stop(self):
        http, self._http = self._http, None
        if http:
            await http.stop()
        self.sessions.clear()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.stop()

    def run(self, coroutine):
        """Runs a coroutine on the server's thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self.run(self.start())

    def __exit__(self, *_):
        self.run(self.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def serve_stdio(self):
        async def send(message):
            sys.stdout.buffer.write(message if isinstance(message, bytes) else encode_json(message))
            sys.stdout.buffer.write(b"\n")
            sys.stdout.buffer.flush()

        async def handle_line(line):
            try:
                if data := await self.receive(json.loads(line), self.state, send):
                    await send(data)
            except Drop, Status:
                os._exit(1)

        if self.protocol == "legacy":
            self.listeners.append(send)
        tasks = set()
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            tasks.add(task := asyncio.create_task(handle_line(line)))
            task.add_done_callback(tasks.discard)


def build_upstream_command(*flags):
    """Returns the server's command line, which works in any directory and environment."""
    root = str(Path(__file__).resolve().parents[2])
    code = f"import sys; sys.path.insert(0, {root!r}); from {__name__} import main; main()"
    return (sys.executable, "-c", code, *map(str, flags))


async def echo(**arguments):
    """Returns its arguments."""
    return arguments


async def add(a: int, b: int):
    """Adds two integers."""
    return a + b


async def sleep(seconds: float, steps: int = 0):
    """Waits, reporting progress `steps` times."""
    for step in range(steps):
        await current_request().report_progress(step, total=steps)
        await asyncio.sleep(seconds / steps)
    await asyncio.sleep(0 if steps else seconds)
    return "slept"


async def count():
    """Counts its calls in this session."""
    state = current_request().state
    state = state.get("shared", state)
    state["count"] = state.get("count", 0) + 1
    return state["count"]


async def fail(status: int = 0):
    """Responds with the HTTP `status`, or else with an error result."""
    if status:
        raise Status(status)
    return build_error_result("It failed.")


async def drop():
    """Closes the connection."""
    raise Drop


async def blob(size: int):
    """Returns a string of `size` characters."""
    return "x" * size


async def whoami():
    """Returns the server's PID and the request's Authorization header."""
    return {"pid": os.getpid(), "authorization": current_request().headers.get("Authorization")}


STANDARD_TOOLS = (echo, add, sleep, count, fail, drop, blob, whoami)


def main():
    parser = argparse.ArgumentParser(description="A scripted MCP server.")
    parser.add_argument("--port", type=int, default=0, help="Without it, serves on stdio.")
    parser.add_argument("--protocol", choices=["modern", "legacy"], default="modern")
    parser.add_argument("--sse", action="store_true")
    parser.add_argument("--page-size", type=int)
    parser.add_argument("--handshake-delay", type=float, default=0.0)
    parser.add_argument("--idempotent", action="store_true", help="Marks all tools idempotent.")
    parser.add_argument("--script", type=Path, help="Python code to run, with `upstream` set.")
    options = vars(parser.parse_args())
    idempotent, script = options.pop("idempotent"), options.pop("script")
    upstream = MockUpstream(**options)

    async def get_stats():
        """Returns the server's counters."""
        return upstream.get_stats()

    for function in STANDARD_TOOLS:
        upstream.add_tool(function, idempotent=idempotent)
    upstream.add_tool(get_stats, name="stats", idempotent=idempotent)
    if script:
        exec(script.read_text(), {**globals(), "upstream": upstream})

    async def serve_http():
        async with upstream:
            await hang()

    asyncio.run(serve_http() if upstream.port else upstream.serve_stdio())


if __name__ == "__main__":
    main()
