"""Times the ToolUniverse API. Runs on both this package and ToolUniverse 1.5.7.

Usage: sdk_calls.py first|local|connected|batch [SECONDS]. The last output line is the result.
"""

import itertools
import statistics
import sys
import time

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def create_local_universe():
    from tooluniverse import BaseTool, ToolUniverse

    class Echo(BaseTool):
        def run(self, arguments):
            return {"text": arguments["text"]}

    tu = ToolUniverse()
    config = {"name": "echo", "type": "Echo", "description": "Echoes.", "parameter": SCHEMA}
    tu.register_custom_tool(Echo, tool_config=config, instantiate=True)
    return tu


def create_connected_universe():
    from tooluniverse import ToolUniverse

    tu = ToolUniverse()
    tu.load_tools(categories=[])
    return tu


def time_echo(tu, name, number):
    """Returns the duration of one call in seconds."""
    call = {"name": name, "arguments": {"text": f"<call {number}>"}}
    start_time = time.perf_counter()
    result = tu.run_one_function(call)
    elapsed = time.perf_counter() - start_time
    assert f"<call {number}>" in str(result) and "error'" not in str(result), result
    return elapsed


def measure_median_latency(tu, name, seconds):
    invalid_result = tu.run_one_function({"name": name, "arguments": {}})
    assert invalid_result["error_details"]["type"] == "ToolValidationError", invalid_result
    time_echo(tu, name, 0)
    deadline = time.perf_counter() + float(seconds)
    numbers = itertools.takewhile(lambda _: time.perf_counter() < deadline, range(1_000_000))
    return statistics.median(time_echo(tu, name, number) for number in numbers)


def measure_first_call():
    start_time = time.perf_counter()
    time_echo(create_local_universe(), "echo", 0)
    return time.perf_counter() - start_time


def measure_local(seconds):
    return measure_median_latency(create_local_universe(), "echo", seconds)


def measure_connected(seconds):
    return measure_median_latency(create_connected_universe(), "up_echo", seconds)


def measure_batch(size):
    """Returns the throughput in calls per second."""
    tu = create_connected_universe()
    time_echo(tu, "up_echo", 0)
    texts = [f"<call {number}>" for number in range(int(size))]
    start_time = time.perf_counter()
    results = tu.run([{"name": "up_echo", "arguments": {"text": t}} for t in texts], max_workers=32)
    elapsed = time.perf_counter() - start_time
    assert all(text in str(result) for text, result in zip(texts, results, strict=True))
    return len(texts) / elapsed


modes = {
    "first": measure_first_call,
    "local": measure_local,
    "connected": measure_connected,
    "batch": measure_batch,
}
print(modes[sys.argv[1]](*sys.argv[2:]))
