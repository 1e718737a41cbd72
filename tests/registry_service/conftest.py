import pytest

from registry_service.service import RegistryService
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """The URL of an empty database, parametrized over SQLite and PostgreSQL."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/registry.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
async def open_replica(database):
    replicas = []

    def open_replica():
        replicas.append(RegistryService(database))
        return replicas[-1]

    yield open_replica
    for replica in replicas:
        await replica.close()


@pytest.fixture
def registry(open_replica):
    return open_replica()
