"""Values that JSON cannot represent, in real processes with unusual stack limits."""

import math
import sys

import pytest
from fastmcp import Client

from tests.support.mesh import Service
from tests.support.processes import TU, find_free_port
from tooluniverse import ResultWarning, ToolUniverse, remote_tool

TOOLS = """
import functools
import math

from tooluniverse import ToolUniverse, register_tool, remote_tool
from tooluniverse.exceptions import ToolError

runs = []


def build_value(shape):
    if shape == "deep":
        return functools.reduce(lambda inner, _: [inner], range(200_000), 1)
    cycle = ["x" * 100_000]
    cycle.append(cycle)
    return cycle


@remote_tool
def run_on_thread(shape: str, use: str = "result"):
    value = build_value(shape)
    if use == "details":
        raise ToolError("failed", details={"value": value})
    if use == "message":
        raise ToolError(value)
    if use == "exception":
        raise RuntimeError(value)
    return {"error": value} if use == "error" else value


@remote_tool
async def run_on_loop(shape: str, use: str = "result"):
    return run_on_thread(shape, use)


@register_tool("Streamer", config={"name": "streamer", "parameter": {"type": "object"}})
class Streamer:
    async def run(self, arguments, stream_callback=None):
        stream_callback(build_value(arguments["shape"]))


@remote_tool
def accept_value(value, count: int = 0):
    return "accepted"


@remote_tool
def get_scores():
    return {"scores": [1.0, math.nan]}


@remote_tool(cache=True)
def return_error_list():
    runs.append(1)
    return [{"error": "429", "detail": len(runs)}]


if __name__ == "__main__":
    universe = ToolUniverse()
    for shape in ("cycle", "deep"):
        value = build_value(shape)
        for options in ({}, {"use_cache": True}, {"idempotency_key": shape}):
            for name in ("run_on_thread", "run_on_loop"):
                call = {"name": name, "arguments": {"shape": shape}}
                assert isinstance(universe.run_one_function(call, **options), list)
            call = {"name": "accept_value", "arguments": {"value": value}}
            result = universe.run_one_function(call, **options)
            if "idempotency_key" in options:
                assert result["error_details"]["details"]["reason"] == "invalid_arguments"
            else:
                assert result == "accepted"
        assert universe.tools.accept_value(value=1, count=value)["status"] == "error"
"""


@pytest.fixture
def tools_file(tmp_path):
    (tmp_path / "value_tools.py").write_text(TOOLS)
    return tmp_path / "value_tools.py"


def limit_resources(stack_size):
    """Returns a command prefix. Its memory limit keeps a regression from exhausting the host."""
    return ["sh", "-c", f'ulimit -s {stack_size} && ulimit -d 2000000 && exec "$@"', "sh"]


@pytest.mark.slow
@pytest.mark.parametrize("stack_size", ["unlimited", 512])
def test_in_process_caller_gets_the_original_objects(processes, tools_file, stack_size):
    process = processes.start(*limit_resources(stack_size), sys.executable, tools_file)
    assert process.wait(60) == 0, process.output


@pytest.mark.slow
@pytest.mark.parametrize("stack_size", ["unlimited", 512])
async def test_server_reports_unserializable_values(processes, tools_file, stack_size):
    ports = {name: find_free_port() for name in ("port", "grpc_port", "ops_port")}
    flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
    command = [*limit_resources(stack_size), TU, "up", tools_file, *flags]
    node = Service(processes, command, {}, **ports).start()

    async def ignore_progress(*_):
        pass

    async with Client(node.mcp_url, progress_handler=ignore_progress) as client:

        async def get_reason(tool, **arguments):
            result = await client.call_tool_mcp(tool, arguments)
            return result.meta["toolmesh/error"]["details"]["reason"]

        for shape, reason in (("cycle", "tool_error"), ("deep", "too_large")):
            assert await get_reason("streamer", shape=shape) == "tool_error"
            for tool in ("run_on_thread", "run_on_loop"):
                for use in ("result", "error"):
                    assert await get_reason(tool, shape=shape, use=use) == reason
                for use in ("details", "message", "exception"):
                    assert await get_reason(tool, shape=shape, use=use) == "tool_error"

        result = await client.call_tool_mcp("get_scores", {})
        assert result.structured_content == {"scores": [1.0, None]}
        assert "NaN was replaced with null at $.scores[1]" in result.content[-1].text

    with ToolUniverse(mesh=node.address) as universe:
        with pytest.warns(ResultWarning, match="NaN was replaced"):
            await universe.run({"name": "get_scores"})
        results = [await universe.run({"name": "return_error_list"}) for _ in range(2)]
        assert [result[0]["detail"] for result in results] == [1, 2]


def test_sdk_preserves_nan_and_does_not_cache_an_error_list(recwarn):
    runs = []

    @remote_tool
    def count_reports(kind: str):
        runs.append(kind)
        return [{"error": "429"}] if kind == "error" else [{"mean": math.nan, "error": 0.5}]

    with ToolUniverse() as universe:
        for _ in range(2):
            assert universe.tools.count_reports(kind="error", use_cache=True) == [{"error": "429"}]
            assert math.isnan(universe.tools.count_reports(kind="data", use_cache=True)[0]["mean"])
    assert runs == ["error", "data", "error"]
    assert not [warning for warning in recwarn if warning.category is ResultWarning]
