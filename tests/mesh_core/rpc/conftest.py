import asyncio

import pytest

from tests.support.grpc_servers import GrpcMesh
from tests.support.records import build_upstream_record
from tests.support.upstream import STANDARD_TOOLS, MockUpstream


@pytest.fixture
async def mock():
    """`read` is idempotent and `write` is not. Both wait until `mock.release_event` is set."""
    async with MockUpstream(*STANDARD_TOOLS) as mock:
        mock.release_event = asyncio.Event()

        async def wait_and_echo(**arguments):
            await mock.release_event.wait()
            return arguments

        mock.add_tool(wait_and_echo, name="read", idempotent=True)
        mock.add_tool(wait_and_echo, name="write")
        yield mock


@pytest.fixture
async def mesh(mock):
    """A mesh of one node, which exposes the mock's tools without a prefix."""
    async with GrpcMesh() as mesh:
        await mesh.apply(build_upstream_record("mock", urls=[mock.url], prefix=""))
        await mesh.start_node()
        yield mesh
