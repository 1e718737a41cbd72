import asyncio

import pytest

from mesh_core.errors import (
    ConfigError,
    ConflictError,
    NotFoundError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from mesh_core.interfaces.registry import Kind, Record
from mesh_core.limits import MAX_MESSAGE_BYTES, MAX_TOOLS
from tests.support.grpc_servers import GrpcMesh
from tests.support.processes import find_free_port
from tests.support.records import (
    build_manifest_record,
    build_ref,
    build_tool_record,
    build_upstream_record,
)


@pytest.fixture
async def mesh():
    async with GrpcMesh() as mesh:
        await mesh.start_node(expose_tools=False)
        yield mesh


async def test_client_results_match_the_in_process_service(mesh):
    client, service = mesh.create_registry_client(), mesh.registry
    tool_record = build_tool_record("é", parameter={"maxLength": 5, "default": [1.0, 2**70]})

    result = await client.apply([tool_record, build_upstream_record("u")], if_revision=1)

    assert (result.revision, result.changed) == (
        2,
        (build_ref(tool_record), build_ref(build_upstream_record("u"))),
    )
    assert (await client.get(Kind.TOOL, "é")).spec == tool_record.spec
    assert await client.get(Kind.TOOL, "none") is await client.get(Kind.TOOL, "\ud800") is None
    for kind in Kind:
        assert await client.list(kind) == await service.list(kind)
    assert await anext(client.watch()) == service.get_changes_since()


async def test_errors_preserve_their_type_and_message(mesh):
    client = mesh.create_registry_client()
    oversized_record = Record(Kind.TOOL, "big", b" " * (MAX_MESSAGE_BYTES + 1))
    writes = [
        ({"puts": [build_upstream_record("é", urls=["no"])]}, ConfigError),
        ({"puts": [build_manifest_record("none")]}, NotFoundError),
        ({"puts": [build_tool_record("a")], "if_revision": 0}, ConflictError),
        ({"puts": [oversized_record]}, TooLargeError),
    ]
    for write, error in writes:
        with pytest.raises(error) as remote_error:
            await client.apply(**write)
        with pytest.raises(error) as local_error:
            await mesh.registry.apply(**write)
        assert str(remote_error.value) == str(local_error.value)

    with pytest.raises(ConfigError, match="unknown field"):
        await client.apply([build_upstream_record("u", **{"é" * 50_000: 1})])


@pytest.mark.parametrize(
    ("count", "size"), [(2500, 2500), pytest.param(MAX_TOOLS, 1000, marks=pytest.mark.slow)]
)
async def test_a_large_write_is_one_revision_and_one_change(mesh, count, size):
    client = mesh.create_registry_client()
    watch = client.watch()
    await anext(watch)
    tools = [build_tool_record(f"t{n:06}", description="x" * size) for n in range(count)]

    assert len((await client.apply(tools)).changed) == count

    changes = await anext(watch)
    assert (changes.revision, changes.reset) == (2, False)
    for records in (changes.puts, await client.list(Kind.TOOL)):
        assert [record.spec for record in records] == [record.spec for record in tools]
    await watch.aclose()


@pytest.mark.parametrize(("chunk_count", "repeat_count"), [(1, 200), (8, 10)])
async def test_write_rejected_during_upload_reports_the_cause(mesh, chunk_count, repeat_count):
    client = mesh.create_registry_client("unknown")
    tools = [build_tool_record("small")] + [
        build_tool_record(f"t{n}", pad="x" * 900_000) for n in range(chunk_count - 1)
    ]

    for _ in range(repeat_count):
        with pytest.raises(UnauthenticatedError):
            await client.apply(tools)


async def test_pages_end_exactly_at_the_last_object(mesh):
    await mesh.apply(*(build_tool_record(f"t{n:04}") for n in range(2000)))

    records = await mesh.create_registry_client().list(Kind.TOOL)

    assert [record.name for record in records] == [f"t{n:04}" for n in range(2000)]


async def test_reads_writes_and_watches_fail_over_to_a_healthy_replica(mesh):
    first_node, port = mesh.nodes[0], find_free_port()
    client = mesh.create_registry_client(address=f"{first_node.address},127.0.0.1:{port}")
    watch = client.watch()
    initial_changes = await anext(watch)
    await mesh.start_node(port=port, expose_tools=False)

    await asyncio.wait_for(first_node.server.stop(60), 30)

    with pytest.raises(UnavailableError, match="stopping"):
        await anext(watch)
    await client.apply([build_tool_record("a")])
    resumed_changes = await anext(client.watch(initial_changes.revision, initial_changes.store_id))
    assert (resumed_changes.reset, resumed_changes.puts) == (False, await client.list(Kind.TOOL))
