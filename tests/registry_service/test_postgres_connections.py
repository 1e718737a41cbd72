"""Connection poolers, and the URL forms that libpq documents."""

import asyncio
import contextlib
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from registry_service.postgres_url import parse_postgres_url
from registry_service.service import RegistryService
from tests.support.postgres import Postgres
from tests.support.processes import find_free_port
from tests.support.records import build_tool_record
from tests.support.waiting import wait_until_async


@contextlib.asynccontextmanager
async def open_registry(url):
    registry = RegistryService(url)
    try:
        yield registry
    finally:
        await registry.close()


async def test_replicas_read_and_write_through_pgbouncer_in_transaction_mode(postgres, processes):
    port = postgres.start_pgbouncer(processes)
    url = postgres.create_database().replace(str(postgres.port), str(port))

    async def write_and_read(index):
        async with open_registry(url) as replica:
            revisions = []
            for step in range(12):
                revisions.append(
                    (await replica.apply([build_tool_record(f"t{index}", step=step)])).revision
                )
                assert (await replica.get(Kind.TOOL, f"t{index}")).revision == revisions[-1]
                assert await replica.get_revision() >= revisions[-1]
            return revisions

    results = await asyncio.gather(*map(write_and_read, range(4)))

    assert sorted(revision for revisions in results for revision in revisions) == list(range(1, 49))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://mesh:{password}@127.0.0.1:{closed},127.0.0.1:{port}/{name}",
        "postgres://mesh:{password}@127.0.0.1:{port},[::1]:{closed}/{name}"
        "?target_session_attrs=primary&load_balance_hosts=random",
        "postgresql:///{name}?host=127.0.0.1,127.0.0.1&port={closed},{port}"
        "&user=mesh&password={password}",
        "postgresql+psycopg://mesh:{password}@127.0.0.1:{port}/{name}?options=-c%20work_mem%3D8MB",
    ],
)
async def test_a_libpq_url_connects(postgres, template):
    name = postgres.create_database().rpartition("/")[2]
    url = template.format(
        password=postgres.password, port=postgres.port, closed=find_free_port(), name=name
    )
    async with open_registry(url) as registry:
        assert (await registry.apply([build_tool_record("a")])).revision == 1


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://", {}),
        ("postgresql://%2Fvar%2Frun/my%20db", {"host": "/var/run", "dbname": "my db"}),
        ("postgresql://[2001:db8::1]:5433", {"host": "2001:db8::1", "port": "5433"}),
        ("postgresql://a,b:2", {"host": "a,b", "port": ",2"}),
        ("postgresql://h:1?user=me@example", {"host": "h", "port": "1", "user": "me@example"}),
        ("postgresql://?password=a+b", {"password": "a+b"}),
        ("postgresql://me:a/b+c?d=@h", {"user": "me", "password": "a/b+c?d=", "host": "h"}),
        ("postgresql://me:100%@h", {"user": "me", "password": "100%", "host": "h"}),
    ],
)
def test_url_is_parsed_into_libpq_parameters(url, expected):
    assert parse_postgres_url(url) == expected


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_encoded_password_is_read_unchanged(password):
    url = f"postgresql://me:{quote(password, safe='')}@a:1,b:2/mesh"
    assert parse_postgres_url(url)["password"] == password


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://mesh:hunter2,127.0.0.1/mesh",
        "postgresql://mesh:x@127.0.0.1/hunter2@127.0.0.1/mesh",
        "postgresql://127.0.0.1/mesh?password=hunter2%",
        "postgresql://127.0.0.1/mesh?password=a&hunter2=b",
        "postgresql://mesh:hunter2@[::1/mesh",
    ],
)
def test_invalid_url_is_rejected_and_omitted_from_the_error(url):
    with pytest.raises(ConfigError, match="URL") as exc_info:
        RegistryService(url)
    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))


@pytest.mark.slow
async def test_writes_use_the_writable_host_before_and_after_a_failover():
    with Postgres() as first_server, Postgres() as second_server:
        url = second_server.get_url().replace("@", f"@127.0.0.1:{first_server.port},")
        first_server.configure(default_transaction_read_only="on")
        async with open_registry(url) as registry:
            await registry.apply([build_tool_record("before")])
            watch_task = asyncio.create_task(RegistryWatcher(registry).run())
            await wait_until_async(lambda: registry.is_healthy)
            async with open_registry(second_server.get_url()) as single_host_registry:
                single_host_task = asyncio.create_task(RegistryWatcher(single_host_registry).run())
                await wait_until_async(lambda: single_host_registry.is_healthy)

                second_server.configure(default_transaction_read_only="on")
                await wait_until_async(
                    lambda: not (registry.is_healthy or single_host_registry.is_healthy)
                )
                assert await single_host_registry.list(Kind.TOOL)
                single_host_task.cancel()

            first_server.configure(default_transaction_read_only="off")
            async with open_registry(first_server.get_url()) as promoted_registry:
                # Simulates replication.
                await promoted_registry.apply([build_tool_record("before")])
                await wait_until_async(lambda: registry.is_healthy)
                await registry.apply([build_tool_record("after")])
                assert [record.name for record in await promoted_registry.list(Kind.TOOL)] == [
                    "after",
                    "before",
                ]
            watch_task.cancel()
