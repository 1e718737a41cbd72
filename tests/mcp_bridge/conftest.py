import asyncio

import pytest

from tests.support.bridge_client import PROTOCOLS, BridgedMesh
from tests.support.upstream import MockUpstream, current_request


@pytest.fixture
async def mesh():
    async with BridgedMesh() as bridged_mesh:
        yield bridged_mesh


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    """Whether the client uses a stateless or a handshake-based protocol version."""
    return request.param


@pytest.fixture
async def blocking_upstream(mesh):
    """Its tool `block` reports progress if requested, and returns 1 after `release()`."""
    upstream, release_event = MockUpstream(), asyncio.Event()
    upstream.release = release_event.set

    @upstream.add_tool
    async def block():
        await current_request().report_progress(1)
        await release_event.wait()
        return 1

    return await mesh.start_upstream(upstream)
