import pytest

from tests.support.sharing import SharingMesh
from tests.support.upstream import STANDARD_TOOLS, MockUpstream


@pytest.fixture
async def mesh():
    async with SharingMesh() as sharing_mesh:
        yield sharing_mesh


@pytest.fixture
async def server():
    """The MCP server on the shared computer."""
    async with MockUpstream(*STANDARD_TOOLS) as mock_server:
        yield mock_server
