"""FastMCP's proxy, tuned: one connected client, uvloop, httptools and plain JSON responses.

Usage: fastmcp_proxy.py PORT|stdio PROTOCOL NAME=URL...
"""

import contextlib
import sys

import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server import create_proxy


async def main(port, protocol, *upstreams):
    async with contextlib.AsyncExitStack() as stack:
        proxies = {}
        for name, _, url in (upstream.partition("=") for upstream in upstreams):
            client = Client(url, mode="legacy" if protocol == "legacy" else "auto")
            proxies[name] = create_proxy(await stack.enter_async_context(client))
        if len(proxies) == 1:
            [server] = proxies.values()
        else:
            server = FastMCP()
            for name, proxy in proxies.items():
                server.mount(proxy, namespace=name)
        if port == "stdio":
            await server.run_stdio_async(show_banner=False, log_level="warning")
            return
        await server.run_http_async(
            host="127.0.0.1",
            port=int(port),
            json_response=True,
            show_banner=False,
            log_level="warning",
            uvicorn_config={"access_log": False},
        )


uvloop.run(main(*sys.argv[1:]))
