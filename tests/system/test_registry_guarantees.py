"""The registry's guarantees, tested by killing `tu registry` processes under load."""

import asyncio
import itertools
import json
import signal

import pytest

from mesh_core.auth.bootstrap_keys import ADMIN_KEY, read_service_token
from mesh_core.errors import ForbiddenError, UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.rpc.registry_client import RegistryClient
from tests.support.change_recorder import ChangeRecorder
from tests.support.mesh import start_registry
from tests.support.postgres import Postgres
from tests.support.processes import find_free_port, run_tu
from tests.support.records import (
    build_key_record,
    build_lease_record,
    build_ref,
    build_tool_record,
    build_upstream_record,
    get_token,
)
from tests.support.waiting import wait_until_async


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
async def connect():
    clients = []

    def create_client(*services, token=None):
        addresses = ",".join(service.address for service in services)
        clients.append(RegistryClient(addresses, token or ADMIN_KEY.read_token()))
        return clients[-1]

    yield create_client
    for client in clients:
        await client.close()


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_an_acknowledged_write_survives_kill_9(processes, connect, request, kind):
    flags = []
    if kind == "postgres":
        flags = ["--database", request.getfixturevalue("postgres").create_database()]
    registry = start_registry(processes, *flags)
    client, numbers, acknowledged_ids = connect(registry), itertools.count(), set()

    async def write_until_unavailable():
        with pytest.raises(UnavailableError):
            for number in numbers:
                await client.apply(
                    [build_tool_record(f"{number}-{suffix}", pad="x" * 9000) for suffix in "ab"]
                )
                acknowledged_ids.add(number)

    writers = asyncio.gather(*(write_until_unavailable() for _ in range(4)))
    await wait_until_async(lambda: len(acknowledged_ids) >= 20)
    registry.stop(signal.SIGKILL)
    await writers
    registry.start()

    stored_names = {record.name for record in await client.list(Kind.TOOL)}
    committed_ids = {int(name.partition("-")[0]) for name in stored_names}
    assert acknowledged_ids <= committed_ids
    assert len(stored_names) == 2 * len(committed_ids), "a write was partially committed"


async def test_a_watch_resumes_on_another_replica_without_gaps_or_repeats(
    processes, connect, postgres
):
    flags = ("--database", postgres.create_database())
    replicas = [start_registry(processes, *flags, wait=False) for _ in range(2)]
    writer = connect(*[replica.wait_ready() for replica in replicas])

    async with ChangeRecorder(connect(*replicas, token=read_service_token())) as recorder:
        # Kill each replica in sequence, so that the one serving the watch is killed.
        for index, replica in enumerate(replicas):
            await writer.apply(
                [build_tool_record(f"kept-{index}"), build_tool_record(f"dropped-{index}")]
            )
            await wait_until_async(lambda index=index: f"dropped-{index}" in recorder.tools)
            replica.stop(signal.SIGKILL)
            await writer.apply(
                [build_tool_record(f"missed-{index}")],
                [build_ref(build_tool_record(f"dropped-{index}"))],
            )
            await wait_until_async(lambda index=index: f"missed-{index}" in recorder.tools)
            if index == 0:
                await asyncio.to_thread(replica.start)

    assert recorder.tools == {record.name: record for record in await writer.list(Kind.TOOL)}
    first_changes, *later_changes = recorder.history
    assert first_changes.reset and not any(changes.reset for changes in later_changes)
    delivered_names = [
        item.name for changes in later_changes for item in (*changes.puts, *changes.deletes)
    ]
    expected_names = [
        f"{prefix}-{n}" for n in "01" for prefix in ("kept", "dropped", "missed", "dropped")
    ]
    assert sorted(delivered_names) == sorted(expected_names)


async def test_watch_that_cannot_resume_receives_a_reset(processes, connect, home):
    registry = start_registry(processes)
    client = connect(registry)
    await client.apply([build_tool_record("old")])

    async with ChangeRecorder(client) as recorder:
        registry.stop(signal.SIGKILL)
        (home / "registry.db").unlink()
        # The new store reaches the same revision that the watch last received.
        registry.start()
        await client.apply([build_tool_record("new")])
        await wait_until_async(lambda: "new" in recorder.tools)

    assert [changes.reset for changes in recorder.history[:2]] == [True, True]
    assert list(recorder.tools) == ["new"]


async def test_admin_changes_and_rejections_are_audited_by_name_only(processes, connect):
    registry = start_registry(processes)
    admin, service = connect(registry), connect(registry, token=read_service_token())
    await admin.apply(
        [
            build_tool_record("t", description="marker-spec"),
            build_upstream_record("pc", owner="ann"),
        ]
    )
    await admin.apply([build_key_record("ann")], [build_ref(build_tool_record("t"))])
    await admin.apply([build_key_record("ann")])
    await service.apply([build_lease_record("l", "pc")])
    with pytest.raises(ForbiddenError):
        await service.apply([build_tool_record("u")])
    assert await asyncio.to_thread(registry.stop) == 0

    lines = [json.loads(line) for line in registry.output.splitlines() if '"audit"' in line]
    assert [(e["principal"], e["outcome"], e["puts"], e["deletes"]) for e in lines] == [
        ("admin", "ok", ["tool/t", "upstream/pc"], []),
        ("admin", "ok", ["key/ann"], ["tool/t"]),
        ("service", "permission_denied", ["tool/u"], []),
    ]
    for secret in ("marker-spec", ADMIN_KEY.read_token(), read_service_token(), get_token("ann")):
        assert secret not in registry.output


def test_second_registry_on_a_port_in_use_exits_with_a_one_line_error(processes):
    port = start_registry(processes).grpc_port

    result = run_tu("registry", f"--grpc-port={port}", f"--ops-port={find_free_port()}")

    assert result.returncode != 0
    [line] = result.stderr.strip().splitlines()
    assert str(port) in line
