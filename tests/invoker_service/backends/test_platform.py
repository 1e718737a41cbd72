"""`PlatformBackend`, against a mock of the hosted platform and against a mesh."""

import asyncio
import json
import uuid

import pytest
from aiohttp import web

from invoker_service.service import InvokerService
from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import to_plain_value
from mesh_core.sharing.platform import trust_origin
from tests.support.processes import find_free_port
from tests.support.records import get_token
from tests.support.sharing import SharingMesh
from tests.support.upstream import STANDARD_TOOLS, MockUpstream
from tests.support.waiting import wait_until_async

RESOURCE_ID = str(uuid.UUID(int=7, version=4))
JOB = {"job_id": "j1", "status_url": "/remote-tool-jobs/j1"}


class MockPlatform:
    """Returns `responses` in order, and then repeats the last one."""

    def __init__(self):
        self.responses, self.requests = [{"result": 1}], []
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def methods(self):
        return [method for method, *_ in self.requests]

    async def handle_request(self, request):
        authorization = request.headers.get("Authorization")
        self.requests.append((request.method, request.path, authorization, await request.read()))
        response = self.responses.pop(0) if len(self.responses) > 1 else self.responses[0]
        status, body, headers = response if isinstance(response, tuple) else (200, response, {})
        return web.json_response(body, status=status, headers=headers)


@pytest.fixture
async def platform(monkeypatch):
    mock = MockPlatform()
    runner = web.ServerRunner(web.Server(mock.handle_request))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", mock.port).start()
    monkeypatch.setenv("TU_API_KEY", "marker-api-key")
    monkeypatch.setenv("TU_BASE_URL", mock.url)
    yield mock
    await runner.cleanup()


async def call_tool(base_url, arguments=None, resource_id=RESOURCE_ID):
    fields = {"base_url": base_url, "resource_id": resource_id}
    invoker = InvokerService()
    invoker.update_overlay(tools=[{"name": "remote_x", "type": "PlatformTool", "fields": fields}])
    try:
        return await invoker.invoke(Call("remote_x", arguments or {}, LOCAL))
    finally:
        await invoker.close()


@pytest.mark.parametrize(
    ("responses", "value"),
    [
        ([{"result": [2**70, 1.0]}], [2**70, 1.0]),
        ([{"result": None}], None),
        ([{"score": 1}], {"score": 1}),
        ([(429, {}, {"Retry-After": "0.01"}), {"result": 5}], 5),
        ([JOB, {"status": "running"}, {"status": "succeeded", "result": {"value": 5}}], 5),
        ([JOB, (503, {}, {}), {"status": "succeeded", "result": {"n": 5}}], {"n": 5}),
    ],
)
async def test_direct_responses_and_polled_jobs_return_the_tool_result(platform, responses, value):
    platform.responses = list(responses)

    outcome = await call_tool(platform.url, {"a": 1})

    assert to_plain_value(outcome.result) == value
    assert len(platform.requests) == len(responses)
    _, path, authorization, body = platform.requests[0]
    assert (path, authorization) == ("/tools/call", "Bearer marker-api-key")
    assert json.loads(body) == {"tool": RESOURCE_ID, "arguments": {"a": 1}}


@pytest.mark.parametrize(
    ("responses", "reason", "text"),
    [
        ([JOB, {"status": "failed", "error": "out of memory"}], Reason.TOOL_ERROR, "out of memory"),
        ([(401, {"detail": "marker-api-key expired"}, {})], Reason.TOOL_ERROR, "*** expired"),
        ([JOB, {"status": "failed", "error": "bad marker-api-key"}], Reason.TOOL_ERROR, "bad ***"),
        ([(503, {"detail": "busy"}, {})], Reason.OUTCOME_UNKNOWN, "busy"),
        ([(307, {}, {"Location": "/elsewhere"})], Reason.TOOL_ERROR, "307"),
        ([JOB | {"status_url": "/elsewhere"}], Reason.TOOL_ERROR, "or `status_url`"),
        ([{"job_id": "../x", "status_url": "/remote-tool-jobs/../x"}], Reason.TOOL_ERROR, "job"),
        ([[1]], Reason.TOOL_ERROR, "not an object"),
    ],
)
async def test_failure_reports_its_cause_and_is_not_retried(platform, responses, reason, text):
    platform.responses = list(responses)

    failure = await call_tool(platform.url)

    assert failure.reason is reason and text in failure.text
    assert len(platform.requests) == len(responses)


async def test_job_is_cancelled_with_its_call(platform):
    platform.responses = [JOB, {"status": "running"}]
    pending_call = asyncio.create_task(call_tool(platform.url))
    await wait_until_async(lambda: "GET" in platform.methods)

    pending_call.cancel()
    await asyncio.wait([pending_call])

    assert platform.requests[-1][:2] == ("DELETE", JOB["status_url"])


async def test_a_job_that_cannot_be_polled_is_cancelled_and_not_started_again(platform):
    platform.responses = [JOB, (429, {}, {})]

    assert (await call_tool(platform.url)).reason is Reason.OUTCOME_UNKNOWN
    assert (platform.methods.count("POST"), platform.methods[-1]) == (1, "DELETE")


async def test_api_key_is_sent_only_to_a_trusted_origin(platform, monkeypatch):
    other_url = f"http://127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("TU_BASE_URL", other_url)
    trust_origin(other_url)

    failure = await call_tool(platform.url)

    assert failure.reason is Reason.FORBIDDEN and f"--service {platform.url}" in failure.text
    assert not platform.requests
    trust_origin(platform.url)
    assert to_plain_value((await call_tool(platform.url)).result) == 1


async def test_service_key_is_a_fallback_only_for_its_own_service_url(platform, monkeypatch):
    monkeypatch.delenv("TU_API_KEY")
    monkeypatch.setenv("TOOLUNIVERSE_SERVICE_KEY", "marker-computer-key")
    await call_tool(platform.url)
    monkeypatch.setenv("TOOLUNIVERSE_SERVICE_URL", f"http://127.0.0.1:{find_free_port()}")

    assert "Set TU_API_KEY" in (await call_tool(platform.url)).text
    assert [authorization for _, _, authorization, _ in platform.requests] == [
        "Bearer marker-computer-key"
    ]


async def test_mesh_results_and_failure_reasons_are_returned_to_the_caller(monkeypatch):
    async with SharingMesh() as mesh, MockUpstream(*STANDARD_TOOLS) as server:
        monkeypatch.setenv("TU_BASE_URL", mesh.url)
        monkeypatch.setenv("TU_API_KEY", get_token("customer"))
        await mesh.set_policy(recovery_timeout=0)
        await mesh.share(server)
        tool = (await mesh.publish("add", {"a": 0, "b": 0})).id

        assert to_plain_value((await call_tool(mesh.url, {"a": 1, "b": 2}, tool)).result) == 3
        assert (await call_tool(mesh.url, {"a": 1}, tool)).reason is Reason.INVALID_ARGUMENTS
        await server.stop()
        assert (await call_tool(mesh.url, {"a": 1, "b": 2}, tool)).reason is Reason.UNAVAILABLE
