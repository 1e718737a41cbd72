"""An MCP server whose responses make the mesh learn a rate limit and a pause."""

import itertools

from tests.support.upstream import MockUpstream, Status, echo


def build_throttling_upstream():
    """`metered` announces a quota of 1 call/s, and `paused` requests a pause of 300 s."""
    upstream, remaining_counts = MockUpstream(echo), itertools.cycle((1, 0))

    async def fail_with_quota_headers():
        values = {"Limit": 2, "Remaining": next(remaining_counts), "Reset": 2}
        raise Status(422, {f"X-RateLimit-{name}": str(value) for name, value in values.items()})

    async def request_pause():
        raise Status(429, {"Retry-After": "300"})

    upstream.add_tool(fail_with_quota_headers, name="metered")
    upstream.add_tool(request_pause, name="paused")
    return upstream
