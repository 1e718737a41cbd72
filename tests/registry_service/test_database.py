"""Storage failures: a full disk, missing permissions, corruption and outages."""

import asyncio
import contextlib
import os
import stat
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import psutil
import pytest

from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.runtime.thread_pool import run_on_thread
from registry_service.database import open_database
from registry_service.default_path import get_default_path
from registry_service.service import RegistryService
from tests.support.records import build_tool_record


def run_script(code):
    prelude = "from registry_service.service import *\nimport sys\nr = RegistryService()\n"
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextlib.contextmanager
def drop_root_privileges():
    """Root ignores permissions."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_local_database_is_created_on_first_use_with_owner_only_permissions(tmp_path, monkeypatch):
    home = tmp_path / "an odd?#%20 hôme"
    monkeypatch.setenv("TOOLUNIVERSE_HOME", str(home))
    registry = RegistryService()
    assert not home.exists()

    registry.apply_sync([build_tool_record("a")])

    assert list(home.iterdir()) == [get_default_path()]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (home, get_default_path())] == [0o700, 0o600]


def test_creating_or_reading_a_database_does_not_import_alembic():
    script = "r.get_changes_since(); print(r.created_database, 'alembic' in sys.modules)"
    assert run_script(script) == "True False\n"
    RegistryService().apply_sync([build_tool_record("a")])

    assert (
        run_script("print(len(r.get_changes_since().puts), 'alembic' in sys.modules)")
        == "1 False\n"
    )


def test_write_to_a_full_disk_raises_one_error_and_loses_no_data():
    registry = RegistryService()
    registry.apply_sync([build_tool_record("a")])
    initial_state = registry.get_changes_since()

    output = run_script(
        "import resource\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        """spec = b'{"name": "a", "text": "%s"}' % (b"x" * 500_000)\n"""
        "try: r.apply_sync([Record(Kind.TOOL, 'a', spec)])\n"
        "except MeshError as error: print(error)"
    )

    assert str(get_default_path()) in output and "space" in output
    assert registry.get_changes_since() == initial_state


def test_read_only_data_directory_is_readable_and_write_errors_name_the_cause():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "registry.db")
        RegistryService(f"sqlite:///{path}").apply_sync([build_tool_record("a")])
        existing_registry, new_registry = (
            RegistryService(f"sqlite:///{p}") for p in (path, f"{path}2")
        )
        path.chmod(0o444)
        path.parent.chmod(0o555)

        with drop_root_privileges():
            for registry in (existing_registry, new_registry):
                with pytest.raises(UnavailableError, match="writable"):
                    registry.apply_sync([build_tool_record("b")])
            assert [record.name for record in existing_registry.get_changes_since().puts] == ["a"]


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data.replace(b"the description", b"the decsription"),
    ],
    ids=["another file", "truncated", "zeroed", "one value"],
)
def test_corrupt_database_is_reported_and_unmodified(corrupt_bytes):
    RegistryService().apply_sync([build_tool_record("a", description="the description")])
    corrupted_data = corrupt_bytes(get_default_path().read_bytes())
    get_default_path().write_bytes(corrupted_data)

    with pytest.raises(UnavailableError, match=r"corrupt.*backup"):
        RegistryService().get_changes_since()
    assert get_default_path().read_bytes() == corrupted_data


def test_database_deleted_while_the_registry_runs_raises_an_error():
    registry = RegistryService()
    registry.apply_sync([build_tool_record("a")])
    get_default_path().unlink()

    with pytest.raises(UnavailableError, match="exists"):
        registry.get_changes_since()


async def test_postgres_outage_raises_one_error_without_the_password_and_recovers(postgres):
    registry = RegistryService(postgres.create_database())
    await registry.apply([build_tool_record("a")])
    watch = registry.watch()
    await anext(watch)

    postgres.stop()
    try:
        for attempt in (registry.apply([build_tool_record("b")]), anext(watch)):
            with pytest.raises(UnavailableError, match=str(postgres.port)) as exc_info:
                await attempt
            assert postgres.password not in "".join(traceback.format_exception(exc_info.value))
            assert "\n" not in str(exc_info.value)
        assert not registry.is_healthy
    finally:
        postgres.start()

    await registry.apply([build_tool_record("c")])
    assert [record.name for record in await registry.list(Kind.TOOL)] == ["a", "c"]
    await registry.close()


async def test_blocked_writers_do_not_exhaust_the_default_executor():
    registry = RegistryService()
    await registry.apply([build_tool_record("first")])

    with open_database(None).begin_transaction(write=True):
        writes = [
            asyncio.create_task(registry.apply([build_tool_record(f"t{n}")])) for n in range(40)
        ]
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.to_thread(int), 20)
        assert not any(write.done() for write in writes)

    assert len({result.revision for result in await asyncio.gather(*writes)}) == 40


@pytest.mark.slow
async def test_unresponsive_postgres_times_out_and_recovers(postgres):
    registry = RegistryService(postgres.create_database())
    await registry.apply([build_tool_record("a")])
    server = psutil.Process(postgres.process.pid)

    with contextlib.ExitStack() as resume_stack:
        for process in (server, *server.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                resume_stack.callback(process.resume)
        with pytest.raises(UnavailableError, match="timed out"):
            await registry.list(Kind.TOOL)

    assert await registry.list(Kind.TOOL)
    await registry.close()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://mesh:hunter2@127.0.0.1:{port}/postgres",
        "postgres://mesh@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://mesh:a@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://mesh:hunter2/postgres",
        "mysql://mesh:hunter2@127.0.0.1/mesh",
        "host=127.0.0.1 password=hunter2",
        "sqlite://",
    ],
)
def test_invalid_url_error_omits_the_password(postgres, url):
    with pytest.raises((ConfigError, UnavailableError), match="URL") as exc_info:
        RegistryService(url.format(port=postgres.port)).get_changes_since()

    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))


async def test_read_cancelled_as_its_query_completes_is_still_cancelled(monkeypatch):
    def run_and_record(function):
        queries.append(run_on_thread(function))
        return queries[-1]

    registry, queries = RegistryService(), []
    await registry.apply([build_tool_record("a")])
    monkeypatch.setattr("registry_service.service.run_on_thread", run_and_record)

    for step_count in range(5):
        read_task = asyncio.create_task(registry.list(Kind.TOOL))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        # Blocks the event loop until the query has its result.
        queries.pop().result()
        for _ in range(step_count):
            await asyncio.sleep(0)
        if read_task.cancel():
            await asyncio.wait([read_task])
            # A watcher that missed its cancellation would block its process's shutdown.
            assert read_task.cancelled()
