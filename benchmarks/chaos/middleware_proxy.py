"""FastMCP's proxy with its own opt-in middleware. Runs in FastMCP's environment.

Usage: middleware_proxy.py PORT CONFIG_AS_JSON
"""

import contextlib
import json
import logging
import ssl
import sys

import uvloop
from fastmcp import Client, FastMCP
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from fastmcp.server import create_proxy
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.server.middleware.error_handling import RetryMiddleware
from fastmcp.server.middleware.rate_limiting import RateLimitingMiddleware


def build_middleware(cache_ttl=None, per_second=None):
    if cache_ttl:
        yield ResponseCachingMiddleware(call_tool_settings={"ttl": cache_ttl})
    # By default it would not retry a 503 or a 429.
    yield RetryMiddleware(max_retries=3, base_delay=0.05, retry_exceptions=(Exception,))
    if per_second:
        yield RateLimitingMiddleware(per_second, burst_capacity=1, global_limit=True)


async def main(port, config):
    # Rendering a traceback for each failed attempt would saturate the CPU.
    logging.disable()
    features = json.loads(config)
    # Each target is a URL, or the command of a stdio server.
    targets = features.pop("targets")
    # A persistent client is much faster, but never recovers from a lost connection.
    reconnect = features.pop("reconnect", False)
    server = FastMCP(middleware=list(build_middleware(**features)))
    async with contextlib.AsyncExitStack() as stack:
        for index, target in enumerate(targets):
            if isinstance(target, list):
                target = StdioTransport(target[0], target[1:])
            else:
                # Otherwise each connection loads the CA certificates, even for plain HTTP.
                target = StreamableHttpTransport(target, verify=ssl.create_default_context())
            if not reconnect:
                target = await stack.enter_async_context(Client(target))
            server.mount(create_proxy(target), namespace=f"up{index}")
        await server.run_http_async(
            host="127.0.0.1", port=int(port), json_response=True, log_level="error"
        )


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
