"""Remote tools return the same results in embedded mode and through a running mesh."""

import asyncio
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fastmcp
import pytest
import requests

from tests.support.mesh import start_tu_up
from tests.support.processes import TU, Processes, find_free_port, run_tu
from tests.support.sdk import (
    build_call,
    build_schema,
    get_error_reason,
    get_error_type,
    run_script,
    write_file,
)
from tests.support.upstream import (
    STANDARD_TOOLS,
    MockUpstream,
    Result,
    Status,
    build_error_result,
    current_request,
)
from tests.support.waiting import wait_until
from tooluniverse import Stale, StaleResultWarning, ToolUniverse, remote_tool
from tooluniverse.exceptions import MeshError
from tooluniverse.mcp_tool_registry import load_mcp_tools_to_tooluniverse

WEB_APP = '''
    import sys

    import uvicorn
    from fastapi import FastAPI

    from tooluniverse.smcp import SMCP

    app = FastAPI()
    mcp = SMCP()

    @mcp.tool("convert_case")
    def convert_case(text: str, how: str = "upper") -> dict:
        """Changes the case of a text."""
        if how not in ("upper", "lower"):
            raise ValueError(f"No such case: {how}")
        return {"result": getattr(text, how)(), "success": True}

    @mcp.tool("check_health")
    def check_health() -> dict:
        return {"status": "healthy"}

    app.mount("/mcp", mcp.app)
    uvicorn.run(app, port=int(sys.argv[1]))
'''
MODEL = """
    from tooluniverse import remote_tool

    @remote_tool
    def predict(sequence: str, threshold: float = 0.5) -> dict:
        if not sequence:
            return {"success": False, "error": "Nothing to score.", "code": 7}
        return {"binds": len(sequence) / 10 > threshold}
"""
TEXT = {"type": "text", "text": "plain"}
IMAGE = {"type": "image", "data": "AA==", "mimeType": "image/png"}


def build_remote_config(name, url, server_type="MCP"):
    return {
        "type": "RemoteTool",
        "name": name,
        "description": "Changes the case of a text.",
        "parameter": build_schema("text", text={"type": "string", "maxLength": 5}, how="string"),
        "remote_info": {"server_type": server_type, "transport": "http", "url": url},
        "tags": ["text"],
    }


def build_mock_upstream():
    upstream = MockUpstream(*STANDARD_TOOLS)
    results = {}

    @upstream.add_tool
    async def return_result(result: dict):
        return Result(result)

    @upstream.add_tool
    async def report_progress():
        for step, message in enumerate(["folding", "docking"]):
            await current_request().report_progress(step, message=message)
        return {"done": True}

    @upstream.add_tool
    async def succeed_once(key: str):
        if key in results:
            raise Status(503)
        return results.setdefault(key, {"key": key})

    @upstream.add_tool
    async def reject_call():
        return build_error_result("No such gene.")

    return upstream


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Three upstreams, a data directory with their connections, and a mesh that uses it."""
    directory = tmp_path_factory.mktemp("site")
    env = {"TOOLUNIVERSE_HOME": str(directory / "home"), "HOME": str(directory)}
    web_port, model_port = find_free_port(), find_free_port()
    web_url = f"http://127.0.0.1:{web_port}"
    with Processes(directory) as processes, build_mock_upstream() as mock:
        web_app = processes.start(
            sys.executable, write_file(directory / "web.py", WEB_APP), web_port
        )
        model_file = write_file(directory / "my_model.py", MODEL)
        model = processes.start(TU, "serve", model_file, "--port", model_port, env=env)
        tool_policies = {"succeed_once": {"cache": {"ttl": 0, "stale_if_error": 600}}}
        config = {
            "upstreams": [
                {"name": "mock", "url": mock.url, "tools": tool_policies},
                {"name": "my-model", "url": f"http://127.0.0.1:{model_port}/mcp"},
            ],
            "tools": [
                build_remote_config("convert_case", f"{web_url}/mcp"),
                build_remote_config(
                    "convert_case_by_rest", f"{web_url}/mcp/tools/convert_case", "REST"
                ),
            ],
        }
        apply_result = run_tu("apply", write_file(directory / "mesh.yaml", config), env=env)
        assert apply_result.returncode == 0, apply_result.stderr
        web_app.wait_for_port(web_port)
        model.wait_for_port(model_port)
        mesh = start_tu_up(processes, env=env)
        with ToolUniverse(mesh=mesh.address, load_workspace=False) as client:
            for name in ("mock_echo", "my_model_predict"):
                wait_until(lambda: client.load_tools() or name in client.list_tools())  # noqa: B023
        yield SimpleNamespace(upstream=mock, web=web_url, mesh=mesh, home=env["TOOLUNIVERSE_HOME"])


@pytest.fixture(params=["embedded", "mesh"])
def mode(request, deployment, monkeypatch):
    if request.param == "mesh":
        monkeypatch.setenv("TOOLUNIVERSE_MESH", deployment.mesh.address)
    else:
        monkeypatch.setenv("TOOLUNIVERSE_HOME", deployment.home)
    return request.param


@pytest.fixture
def universe(mode):
    with ToolUniverse() as instance:
        yield instance


def test_served_function_is_listed_under_its_connection_prefix(universe, capfd):
    universe.load_tools()
    assert "my_model_predict" in universe.list_tools()
    assert universe.tools.my_model_predict(sequence="MKTAYIAK") == {"binds": True}
    error_dict = {"success": False, "error": "Nothing to score.", "code": 7}
    assert universe.tools.my_model_predict(sequence="") == error_dict
    assert universe.get_required_parameters("my_model_predict") == ["sequence"]
    assert universe.find_tools("predict")[0]["name"] == "my_model_predict"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["convert_case", "convert_case_by_rest"])
def test_remote_tool_config_calls_its_server(universe, name):
    assert name in universe.list_tools()
    success, failure = universe.run(
        [build_call(name, text="acgt"), build_call(name, text="x", how="sideways")]
    )
    assert success == {"result": "ACGT", "success": True}
    assert failure["success"] is False
    assert "No such case: sideways" in failure["error"]
    assert repr(universe.all_tool_dict[name]["parameter"]["properties"]["text"]["maxLength"]) == "5"


def test_error_type_is_preserved_through_an_smcp_server(universe):
    assert (
        get_error_type(universe.run(build_call("convert_case", text="x", how="?")))
        == "ToolValidationError"
    )


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [TEXT], "structuredContent": {"a": 1}}, {"a": 1}),
        ({"content": [], "structuredContent": {}}, {}),
        ({"content": [{"type": "text", "text": "[1, 2]"}]}, [1, 2]),
        ({"content": [TEXT]}, "plain"),
        ({"content": [TEXT, IMAGE]}, {"content": [TEXT, IMAGE]}),
    ],
)
def test_an_mcp_result_is_unwrapped(universe, result, expected):
    assert universe.tools.mock_return_result(result=result) == expected


def test_numbers_and_strings_round_trip_with_and_without_the_cache(universe, mode):
    arguments = {"n": [1, 1.0, {"big": [9007199254740993, 2**70]}], "text": f"π😀 {mode}"}
    for cache in ("miss", "hit"):
        call_result = universe.run(
            build_call("mock_echo", **arguments), use_cache=True, explain=True
        )
        assert (repr(call_result.result), call_result.report.cache) == (repr(arguments), cache)


def test_arguments_are_coerced_or_rejected_before_they_are_sent(universe, deployment):
    assert universe.tools.mock_return_result(result=json.dumps({"content": [TEXT]})) == "plain"
    universe.tools.mock_sleep(seconds="0", steps=None)
    assert deployment.upstream.calls[-1].arguments == {"seconds": 0}
    call_count = len(deployment.upstream.calls)
    assert "status" in universe.tools.mock_fail(staus=1)["error"]
    assert get_error_reason(universe.tools.mock_echo(value=object())) == "invalid_arguments"
    assert len(deployment.upstream.calls) == call_count


def test_failures_are_identical_in_embedded_and_mesh_modes(deployment, monkeypatch):
    calls = [
        build_call("mock_reject_call"),
        build_call("mock_add", a="x", b=1),
        build_call("mock_drop"),
        build_call("mock_ad"),
    ]
    with ToolUniverse(mesh=deployment.mesh.address) as mesh_universe:
        mesh_results = mesh_universe.run(calls)
    monkeypatch.setenv("TOOLUNIVERSE_HOME", deployment.home)
    with ToolUniverse() as embedded_universe:
        assert embedded_universe.run(calls) == mesh_results
    reasons = ["tool_error", "invalid_arguments", "outcome_unknown", "unknown_tool"]
    assert [get_error_reason(result) for result in mesh_results] == reasons
    assert "No such gene." in mesh_results[0]["error"]


def test_progress_deadlines_and_idempotency_keys_work(universe, deployment, mode):
    messages = []
    result = universe.run(build_call("mock_report_progress"), stream_callback=messages.append)
    assert result == {"done": True}
    assert messages == ["folding", "docking"]
    assert (
        get_error_reason(universe.run(build_call("mock_sleep", seconds=60), timeout=0.2))
        == "deadline_exceeded"
    )
    options = {"idempotency_key": mode, "explain": True}
    first_call, second_call = (universe.run(build_call("mock_count"), **options) for _ in range(2))
    assert (second_call.result, second_call.report.cache) == (first_call.result, "replayed")


def test_stale_result_is_marked(universe, mode):
    assert universe.tools.mock_succeed_once(key=mode) == {"key": mode}
    with pytest.warns(StaleResultWarning):
        stale_result = universe.tools.mock_succeed_once(key=mode)
    assert (stale_result, isinstance(stale_result, Stale)) == ({"key": mode}, True)


def test_stale_result_from_an_upstream_mesh_is_marked(deployment):
    with ToolUniverse() as universe:
        universe.load_mcp_tools(deployment.mesh.url, tool_prefix="far_")
        universe.tools.far_mock_succeed_once(key="far")
        with pytest.warns(StaleResultWarning):
            assert universe.tools.far_mock_succeed_once(key="far") == {"key": "far"}


def test_filters_apply_to_connected_tools(universe):
    universe.load_tools(include_tools=["my_model_predict"])
    assert universe.list_tools() == ["my_model_predict"]
    assert get_error_reason(universe.run(build_call("mock_add", a=1, b=1))) == "unknown_tool"
    universe.load_tools(categories=[])
    assert universe.tools.mock_add(a=1, b=1) == 2


def test_locally_loaded_tools_run_in_process(universe, deployment, home, tmp_path):
    remote_tool(name="convert_case")(lambda text: "my own")
    config = build_remote_config("check_health", f"{deployment.web}/mcp")
    write_file(tmp_path / "lab/remote_tools/web.json", [config])
    with ToolUniverse(workspace=tmp_path / "lab") as universe:
        assert {"convert_case", "check_health", "mock_echo"} <= set(universe.list_tools())
        assert universe.tools.convert_case(text="x") == "my own"
        assert universe.run(build_call("check_health"), validate=False) == {"status": "healthy"}
        assert universe.status()["total_tools"] == len(universe.tools)
        remote_tool(name="run_late")(lambda: "declared after loading")
        assert universe.run(build_call("run_late")) == "declared after loading"


def test_a_servers_tools_can_be_loaded_for_one_instance(universe, deployment):
    universe.load_tools()
    report = load_mcp_tools_to_tooluniverse(
        universe, mcp_server_url=deployment.web, tool_prefix="web_"
    )
    assert (report["total_tools"], report["servers_connected"], report["errors"]) == (2, 1, [])
    assert universe.tools.web_convert_case(text="AB", how="lower")["result"] == "ab"
    universe.close()
    assert universe.run(build_call("web_check_health")) == {"status": "healthy"}
    with ToolUniverse() as other_universe:
        assert "web_check_health" not in other_universe.list_tools()


def test_unreachable_server_is_reported_and_the_others_are_loaded(deployment):
    unreachable_url = f"http://127.0.0.1:{find_free_port()}"
    with ToolUniverse() as universe:
        report = universe.load_mcp_tools(
            [deployment.web, deployment.upstream.url, unreachable_url], selected_tools=["add"]
        )
        assert universe.list_tools() == ["mcp_add"]
    assert [server["success"] for server in report["servers"].values()] == [True, True, False]
    assert report["errors"] == [report["servers"][unreachable_url]["discovery_error"]]


def test_auto_loader_config_loads_tools_and_is_not_listed(mode, deployment, tmp_path):
    loader = {"name": "loader", "type": "MCPAutoLoaderTool", "server_url": deployment.web}
    with ToolUniverse({"web": write_file(tmp_path / "loader.json", [loader])}) as universe:
        assert universe.run(build_call("mcp_check_health")) == {"status": "healthy"}
        assert "loader" not in universe.list_tools()


def test_mounted_server_serves_rest_and_mcp(deployment):
    tools = requests.get(f"{deployment.web}/mcp/tools").json()["tools"]
    assert [tool["name"] for tool in tools] == ["check_health", "convert_case"]
    assert (
        requests.post(f"{deployment.web}/mcp/tools/convert_case", json={"text": "a"}).json()[
            "result"
        ]
        == "A"
    )
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    headers = {"Accept": "application/json, text/event-stream"}
    response = requests.post(f"{deployment.web}/mcp", json=ping, headers=headers)
    assert (response.status_code, response.url) == (200, f"{deployment.web}/mcp/")
    assert [redirect.status_code for redirect in response.history] == [307]


@pytest.mark.parametrize("protocol_mode", ["auto", "legacy"])
async def test_mcp_client_follows_the_redirect_of_a_mounted_server(deployment, protocol_mode):
    async with fastmcp.Client(f"{deployment.web}/mcp", mode=protocol_mode) as client:
        assert (await client.call_tool("convert_case", {"text": "a"})).data["result"] == "A"


def test_mesh_client_imports_no_service(deployment, tmp_path):
    program = f"""
        import asyncio, sys
        from tooluniverse import BaseTool, ToolUniverse

        def list_services():
            return [*sys.modules.keys() & ["invoker_service", "registry_service", "mcp_bridge"]]

        async def call_async():
            return [await universe.run(call), await universe.tools.mock_add(a=1, b=2)]

        class Local(BaseTool):
            def run(self, arguments):
                return "local"

        call = dict(name="mock_add", arguments=dict(a=1, b=2))
        with ToolUniverse(mesh={deployment.mesh.address!r}) as universe:
            print(universe.run(call), universe.tools.mock_add(a=1, b=2), asyncio.run(call_async()))
            print(universe.run([call, call], max_workers=2))
            universe.load_tools()
            assert "mock_add" in universe.list_tools()
            assert universe.find_tools("add") and universe.status()["upstreams"]
            assert universe.get_required_parameters("mock_add") == ["a", "b"]
            assert universe.run(dict(name="list_tools"))["tools"]
            assert "not found" in universe.run(dict(name="missing"))["error"]
            universe.refresh_tools()
            print(list_services())
            universe.register_custom_tool(Local, tool_config=dict(name="local"))
            print(universe.tools.local(), universe.run(call), list_services())
    """
    expected = "3 3 [3, 3]\n[3, 3]\n[]\nlocal 3 ['invoker_service']\n"
    assert run_script(tmp_path, program) == expected


def test_one_instance_serves_threads_and_several_event_loops(universe):
    async def call_async(n):
        blocking_result = universe.run_one_function(build_call("mock_add", a=n, b=0))
        return [
            blocking_result,
            *await universe.run([build_call("mock_add", a=n, b=b) for b in (1, 2)]),
        ]

    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda n: asyncio.run(call_async(n)), range(16)))
    assert results == [[n, n + 1, n + 2] for n in range(16)]


@pytest.mark.parametrize(
    "mode", [pytest.param("embedded", marks=pytest.mark.slow), "mesh"], indirect=True
)
def test_workers_of_every_start_method_can_call_and_exit_cleanly(mode, tmp_path):
    program = """
        import asyncio, multiprocessing, threading, time
        from tooluniverse import ToolUniverse, remote_tool

        universe = ToolUniverse()

        @remote_tool(timeout=60)
        def double_number(n: int):
            return 2 * n

        def run_calls(n):
            messages = []
            universe.run({"name": "mock_report_progress"}, stream_callback=messages.append)
            return universe.tools.mock_add(a=universe.tools.double_number(n=n), b=len(messages))

        async def call_async(n):
            return await universe.tools.mock_add(a=n, b=0)

        if __name__ == "__main__":
            print(run_calls(0), asyncio.run(call_async(1)), asyncio.run(call_async(2)))
            for method in ("fork", "forkserver", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(run_calls, [1, 2]))
            threading.Thread(target=lambda: time.sleep(0.1) or print(run_calls(3))).start()
    """
    env = {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
    assert run_script(tmp_path, program, env) == "2 1 2\n[4, 6]\n[4, 6]\n[4, 6]\n8\n"


@pytest.mark.parametrize(("mode", "max_workers"), [("embedded", 1), ("mesh", 2)], indirect=["mode"])
def test_ctrl_c_cancels_the_call_upstream(mode, deployment, processes, max_workers):
    batch = [build_call("mock_sleep", seconds=77)]
    program = f"import tooluniverse as t; t.ToolUniverse().run({batch}, max_workers={max_workers})"
    call_count = len(deployment.upstream.calls)
    caller = processes.start(sys.executable, "-c", program)
    caller.wait_for(lambda: len(deployment.upstream.calls) > call_count)
    caller.stop(signal.SIGINT)
    wait_until(lambda: deployment.upstream.calls[-1] in deployment.upstream.cancelled)
    assert caller.output.rstrip().endswith("KeyboardInterrupt")


def test_unreachable_mesh_fails_remote_calls_and_local_tools_still_work():
    remote_tool(name="run_locally")(lambda: "local")
    address = f"127.0.0.1:{find_free_port()}"
    with ToolUniverse(mesh=address) as universe:
        universe.load_tools()
        assert universe.tools.run_locally() == "local"
        result = universe.run(build_call("other"))
        assert (get_error_reason(result), address in result["error"]) == ("unavailable", True)
        with pytest.raises(MeshError, match=address):
            universe.list_tools()


def test_invalid_mesh_address_is_a_config_error():
    universe = ToolUniverse(mesh="http://127.0.0.1")
    universe.load_tools()
    result = universe.run(build_call("anything"))
    assert (get_error_type(result), "host:port" in result["error"]) == ("ToolConfigError", True)


def test_the_api_token_is_sent_to_the_mesh(deployment, monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", "not-a-key")
    with ToolUniverse(mesh=deployment.mesh.address) as universe:
        assert get_error_reason(universe.run(build_call("mock_add", a=1, b=1))) == "forbidden"
