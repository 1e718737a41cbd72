"""Authorization over gRPC. These tests use the generated stubs, like a third-party client."""

import asyncio
import json

import grpc
import pytest

from mesh_core.errors import ForbiddenError, UnauthenticatedError
from mesh_core.interfaces.registry import Kind
from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.principal import ANONYMOUS, LOCAL, Principal, Role
from tests.support.records import (
    build_key_record,
    build_lease_record,
    build_manifest_record,
    build_ref,
    build_tool_record,
    build_upstream_record,
    get_token,
)
from tests.support.waiting import wait_until_async
from toolmesh.v1 import invoker_pb2, registry_pb2, status_pb2
from toolmesh.v1.invoker_pb2_grpc import InvokerStub
from toolmesh.v1.registry_pb2_grpc import RegistryStub

ECHO_REQUEST = invoker_pb2.InvokeRequest(tool="echo")
TOOL_RECORD = registry_pb2.Record(kind="KIND_TOOL", name="t", spec=b'{"name": "t"}')

# Each RPC, with a sample request and the roles that may call it.
RPCS = {
    "Registry.Apply": ([registry_pb2.ApplyRequest(puts=[TOOL_RECORD])], {"admin"}),
    "Registry.Delete": (registry_pb2.Ref(kind="KIND_TOOL", name="t"), {"admin"}),
    "Registry.Accept": (registry_pb2.AcceptRequest(), {"admin"}),
    "Registry.Get": (registry_pb2.Ref(kind="KIND_KEY", name="admin"), {"admin", "service"}),
    "Registry.List": (registry_pb2.ListRecordsRequest(kind="KIND_KEY"), {"admin", "service"}),
    "Registry.Watch": (registry_pb2.WatchRequest(), {"admin", "service"}),
    "Invoker.Invoke": (ECHO_REQUEST, {"admin", "caller"}),
    "Invoker.InvokeWithNotices": (ECHO_REQUEST, {"admin", "caller"}),
    "Invoker.Exchange": ([], {"admin", "service", "caller"}),
    "Invoker.Forward": (invoker_pb2.ForwardRequest(method="prompts/list"), {"admin", "caller"}),
    "Invoker.AnswerInput": (invoker_pb2.AnswerInputRequest(responses=b"{}"), {"admin", "caller"}),
    "Invoker.GetTask": (invoker_pb2.GetTaskRequest(id="none"), {"admin", "caller"}),
    "Invoker.ListTasks": (invoker_pb2.ListTasksRequest(), {"admin", "caller"}),
    "Invoker.UpdateTask": (
        invoker_pb2.UpdateTaskRequest(id="none", responses=b"{}"),
        {"admin", "caller"},
    ),
    "Invoker.CancelTask": (invoker_pb2.CancelTaskRequest(id="none"), {"admin", "caller"}),
    "Invoker.List": (invoker_pb2.ListToolsRequest(), {"admin", "service", "caller"}),
    "Invoker.Search": (invoker_pb2.SearchRequest(query="x"), {"admin", "service", "caller"}),
    "Invoker.Status": (status_pb2.StatusRequest(), {"admin", "service", "caller"}),
    "Invoker.WatchVersions": (invoker_pb2.WatchVersionsRequest(), {"admin", "service", "caller"}),
}


@pytest.fixture
async def start_rpc(mesh):
    """A function that starts the named RPC with the named API key."""
    await mesh.apply(
        build_key_record("caller"),
        build_key_record("computer", "computer"),
        build_key_record("revoked", "admin", revoked=True),
    )
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(mesh.nodes[0].address, options) as channel:
        stubs = {"Registry": RegistryStub(channel), "Invoker": InvokerStub(channel)}

        def start_rpc(rpc, name, request):
            service, method = rpc.split(".")
            metadata = [("authorization", f"Bearer {get_token(name)}")] if name else []
            return getattr(stubs[service], method)(request, metadata=metadata)

        yield start_rpc


async def get_status_code(call):
    """Returns the name of the status code, or `OK` after the first response."""
    try:
        await (call.read() if hasattr(call, "read") else call)
    except grpc.aio.AioRpcError as error:
        return error.code().name
    finally:
        call.cancel()
    return "OK"


async def get_authorization_code(call):
    """As `get_status_code`. Only an authorized request learns that its task or state is unknown."""
    code = await get_status_code(call)
    return "OK" if code == "NOT_FOUND" else code


async def test_every_rpc_authorizes_by_api_key_and_role(start_rpc):
    services = [
        *registry_pb2.DESCRIPTOR.services_by_name.values(),
        *invoker_pb2.DESCRIPTOR.services_by_name.values(),
    ]
    assert set(RPCS) == {f"{s.name}.{method.name}" for s in services for method in s.methods}

    for rpc, (request, allowed_roles) in RPCS.items():
        expected = dict.fromkeys(["", "revoked", "unknown"], "UNAUTHENTICATED")
        expected |= {r.value: "OK" if r in allowed_roles else "PERMISSION_DENIED" for r in Role}
        codes = {
            name: await get_authorization_code(start_rpc(rpc, name, request)) for name in expected
        }
        assert codes == expected, rpc


async def test_only_a_service_key_may_set_principal(start_rpc):
    for rpc, (request, _) in RPCS.items():
        if not hasattr(request, "principal"):
            continue

        async def get_delegated_status(sender, principal_name, rpc=rpc, request=request):
            delegated_request = type(request)(principal=principal_name)
            delegated_request.MergeFrom(request)
            return await get_authorization_code(start_rpc(rpc, sender, delegated_request))

        assert await get_delegated_status("service", "caller") == "OK"
        for sender, principal_name in [
            ("caller", "admin"),
            ("admin", "caller"),
            ("service", "computer"),
        ]:
            assert await get_delegated_status(sender, principal_name) == "PERMISSION_DENIED", rpc
        for principal_name in ("local", "revoked", "unknown", "anonymous"):
            assert await get_delegated_status("service", principal_name) == "UNAUTHENTICATED", rpc


async def test_calls_on_a_shared_stream_are_authorized_per_principal(mesh, mock):
    await mesh.apply(
        build_key_record("ann", allow=["echo"]), build_key_record("bob", allow=["add"])
    )
    bridge, ann_client = mesh.create_invoker_client("service"), mesh.create_invoker_client("ann")

    def build_principal(name):
        # Only the name is sent: the invoker resolves the permissions itself.
        return Principal(name, Role.ADMIN)

    attempts = [
        (bridge, build_principal("bob")),
        (bridge, build_principal("nobody")),
        (bridge, build_principal("service")),
        (bridge, LOCAL),
        (ann_client, build_principal("admin")),
        (mesh.create_invoker_client("unknown"), LOCAL),
    ]
    for client, principal in attempts:
        assert (await client.invoke(Call("echo", {}, principal))).reason is Reason.FORBIDDEN
    assert not mock.calls
    assert isinstance(await bridge.invoke(Call("echo", {}, build_principal("ann"))), Success)
    assert [config["name"] for config in (await bridge.list(build_principal("bob"))).tools] == [
        "add"
    ]
    assert (await bridge.list(LOCAL)).tools == []


async def test_calls_require_an_api_key_once_one_exists_and_the_registry_always_does(mesh):
    anonymous_client, bridge = (
        mesh.create_invoker_client(None),
        mesh.create_invoker_client("service"),
    )
    routes = [(anonymous_client, Call("echo", {}, LOCAL)), (bridge, Call("echo", {}, ANONYMOUS))]
    for client, call in routes:
        assert isinstance(await client.invoke(call), Success)
    with pytest.raises(UnauthenticatedError, match="TOOLUNIVERSE_ADMIN_KEY"):
        await mesh.create_registry_client(None).list(Kind.TOOL)

    await mesh.apply(build_key_record("ann"))

    for client, call in routes:
        assert "needs an API key" in (await client.invoke(call)).message


async def test_revoking_a_key_ends_its_open_streams_and_their_calls(mesh, mock, start_rpc):
    await mesh.apply(build_key_record("second", "admin"))
    streams = [
        start_rpc("Registry.Watch", "second", registry_pb2.WatchRequest()),
        start_rpc("Invoker.WatchVersions", "second", invoker_pb2.WatchVersionsRequest()),
        start_rpc("Invoker.InvokeWithNotices", "second", invoker_pb2.InvokeRequest(tool="write")),
    ]
    await streams[0].read(), await streams[1].read()
    call = asyncio.create_task(
        mesh.create_invoker_client("second").invoke(Call("write", {}, LOCAL))
    )
    await wait_until_async(lambda: mock.running == 2)

    await mesh.apply(build_key_record("second", "admin", revoked=True))

    for stream in streams:
        with pytest.raises(grpc.aio.AioRpcError, match="revoked"):
            while await stream.read() is not grpc.aio.EOF:
                pass
    assert (await call).reason is Reason.FORBIDDEN
    await wait_until_async(lambda: not mock.running)


async def test_service_key_writes_manifests_and_leases_but_not_config(mesh):
    await mesh.apply(build_upstream_record("tuned", owner="ann", policy={"retries": 1}))
    service = mesh.create_registry_client("service")
    placeholder_record = build_upstream_record("laptop", owner="ann")
    await service.apply(
        [
            placeholder_record,
            build_manifest_record("laptop"),
            build_lease_record("l", "laptop"),
            build_manifest_record("tuned"),
        ]
    )
    initial_state = mesh.registry.get_changes_since()

    puts = [
        build_tool_record("t"),
        build_key_record("mine", "admin"),
        build_upstream_record("new"),
        build_upstream_record("new", owner="ann", command=["program"]),
        build_upstream_record("new", owner="ann", prefix=""),
        build_upstream_record("laptop", owner="bob"),
        build_upstream_record("mock", owner="ann"),
        build_upstream_record("tuned", owner="ann"),
    ]
    deletes = [
        build_ref(build_upstream_record("mock")),
        build_ref(build_upstream_record("tuned")),
        build_ref(build_key_record("admin")),
    ]
    for write in [*(([put], []) for put in puts), *(([], [delete]) for delete in deletes)]:
        with pytest.raises(ForbiddenError, match="admin key"):
            await service.apply([build_manifest_record("laptop", 1), *write[0]], write[1])

    assert mesh.registry.get_changes_since() == initial_state
    assert len((await service.apply(deletes=[build_ref(placeholder_record)])).changed) == 3


async def test_cancelling_an_invoke_rpc_cancels_the_call(mock, start_rpc):
    for rpc in ("Invoker.Invoke", "Invoker.InvokeWithNotices"):
        call = start_rpc(rpc, "caller", invoker_pb2.InvokeRequest(tool="read"))
        await wait_until_async(lambda: mock.running)
        call.cancel()
        await wait_until_async(lambda: not mock.running)

    assert len(mock.calls) == len(mock.cancelled) == 2


async def test_invoke_rpc_streams_notifications_and_then_the_outcome(start_rpc):
    request = invoker_pb2.InvokeRequest(tool="sleep", arguments=b'{"seconds": 0, "steps": 2}')

    *notifications, last_event = [
        e async for e in start_rpc("Invoker.InvokeWithNotices", "caller", request)
    ]

    assert [json.loads(event.notice.params)["progress"] for event in notifications] == [0, 1]
    assert b"slept" in last_event.outcome.mcp_result


async def test_malformed_requests_are_rejected_and_change_nothing(mesh, start_rpc):
    initial_state = mesh.registry.get_changes_since()
    duplicate_frame = invoker_pb2.CallerFrame(calls=[{"number": 1, "request": ECHO_REQUEST}] * 2)
    requests = [
        ("Registry.Apply", [registry_pb2.ApplyRequest(puts=[TOOL_RECORD], more=True)]),
        ("Registry.Get", registry_pb2.Ref(name="no kind")),
        ("Registry.List", registry_pb2.ListRecordsRequest(kind="KIND_TOOL", page_token="\0")),
        ("Invoker.Invoke", invoker_pb2.InvokeRequest(tool="echo", meta=b"[]")),
        ("Invoker.Forward", invoker_pb2.ForwardRequest(method="prompts/list", params=b"{")),
    ]
    for rpc, request in requests:
        assert await get_status_code(start_rpc(rpc, "admin", request)) == "INVALID_ARGUMENT", rpc
    # Repeated, since the rejection races with the stream's first frame.
    for _ in range(200):
        stream = start_rpc("Invoker.Exchange", "admin", [duplicate_frame])
        with pytest.raises(grpc.aio.AioRpcError, match="`number` must exceed"):
            while await asyncio.wait_for(stream.read(), 20) is not grpc.aio.EOF:
                pass
    assert mesh.registry.get_changes_since() == initial_state
