import pytest

from tests.support.upstream import STANDARD_TOOLS, MockUpstream

_SERVER_VARIANTS = {
    "stateless-json": {"protocol": "modern"},
    "stateless-events": {"protocol": "modern", "sse": True},
    "handshake-json": {"protocol": "legacy"},
    "handshake-events": {"protocol": "legacy", "sse": True},
    "http-sse": {"protocol": "legacy"},
}


@pytest.fixture(params=_SERVER_VARIANTS)
async def upstream(request):
    """A server of each variant. Select a subset with indirect parametrization."""
    async with MockUpstream(*STANDARD_TOOLS, **_SERVER_VARIANTS[request.param]) as upstream:
        if request.param == "http-sse":
            upstream.url = upstream.sse_url
        yield upstream


@pytest.fixture
async def stateless_server():
    async with MockUpstream(*STANDARD_TOOLS) as upstream:
        yield upstream


@pytest.fixture
async def handshake_server():
    async with MockUpstream(*STANDARD_TOOLS, protocol="legacy") as upstream:
        yield upstream
