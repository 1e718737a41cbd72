import pytest

from tests.support.redis import RedisServer
from tests.support.task_mesh import TaskMesh


@pytest.fixture
async def mesh():
    async with TaskMesh() as mesh:
        yield mesh


@pytest.fixture
async def redis_mesh(processes):
    async with TaskMesh(RedisServer(processes)) as mesh:
        yield mesh


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
async def any_mesh(request, processes):
    async with TaskMesh(RedisServer(processes) if request.param == "redis" else None) as mesh:
        yield mesh
