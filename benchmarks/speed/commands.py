"""Compares CLI run time, from process start to exit, with ToolUniverse 1.5.7."""

import json
from functools import partial

from benchmarks.peers import REFERENCE_BIN
from benchmarks.report import Row, measure_interleaved
from benchmarks.speed import corpus
from benchmarks.speed.probes import time_call
from tests.support.processes import TU

_PEER = "ToolUniverse"


def run_benchmark(testbed):
    upstream = testbed.start_upstream("--tools", testbed.write_file(corpus.build_definitions(3000)))
    stored_env, connected_env, peer_env = (
        testbed.create_home(),
        testbed.create_home(),
        testbed.create_home(),
    )
    testbed.run_command(
        TU,
        "apply",
        testbed.write_file(corpus.build_rest_configs(3000, upstream.origin)),
        env=stored_env,
    )
    testbed.run_command(TU, "connect", upstream.url, "--name", "up", env=connected_env)

    def time_help(program, env):
        text, elapsed_ms = time_call(testbed.run_command, program, "--help", env=env)
        assert "connect" in text
        return elapsed_ms

    def time_list(program, env, min_count):
        command = [program, "list", "--mode", "names", "--limit", 10_000, "--json"]
        text, elapsed_ms = time_call(testbed.run_command, *command, env=env)
        assert len(json.loads(text)["tools"]) >= min_count
        return elapsed_ms

    variants = {"ours": (TU, stored_env), _PEER: (REFERENCE_BIN / "tu", peer_env)}
    results = measure_interleaved(
        {name: partial(time_help, *arguments) for name, arguments in variants.items()}, 15
    )
    yield Row("`tu --help`", "ms", results["ours"], _PEER, results[_PEER], min_ratio=3)

    variants = {
        "stored tools": (TU, stored_env, 3000),
        "tools of a connected upstream": (TU, connected_env, 3000),
        _PEER: (REFERENCE_BIN / "tu", peer_env, 2500),
    }
    results = measure_interleaved(
        {name: partial(time_list, *arguments) for name, arguments in variants.items()}
    )
    peer_result = (_PEER, results.pop(_PEER))
    for name, samples in results.items():
        yield Row(f"`tu list`, 3,000 {name}", "ms", samples, *peer_result, min_ratio=3)

    file = testbed.write_file(corpus.build_rest_configs(30_000, upstream.origin))
    samples = [
        time_call(testbed.run_command, TU, "apply", file, env=testbed.create_home())[1]
        for _ in range(3)
    ]
    yield Row(f"`tu apply`, 30,000 tools ({file.stat().st_size / 1e6:.0f} MB)", "ms", samples)
