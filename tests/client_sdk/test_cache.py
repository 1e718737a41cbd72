import json
import math
import pickle
import threading

import pytest

from tests.support.sdk import add_tool, build_call, get_error_type, run_script
from tooluniverse import BaseTool, Stale, StaleResultWarning, ToolUniverse
from tooluniverse.exceptions import ConfigError

NUMBERS = [1, 1.0, 9007199254740993, 2**70]


def add_counter_tool(universe, **config):
    runs = []
    add_tool(universe, lambda *_: runs.append(1) or {"runs": [len(runs)]}, name="count", **config)
    return lambda **options: universe.run(build_call("count"), **options)["runs"]


def test_caching_is_opt_in_and_cached_results_are_copied(universe):
    run_counter = add_counter_tool(universe)
    assert [run_counter(), run_counter()] == [[1], [2]]
    for _ in range(3):
        runs = run_counter(use_cache=True)
        assert runs == [3]
        runs.append("edited")
    [entry] = universe.dump_cache("count")
    assert (entry["namespace"], entry["value"]) == ("count", {"runs": [3]})
    assert list(universe.dump_cache("other")) == []
    stats = universe.get_cache_stats()
    assert (stats["enabled"], stats["memory"]["hits"], stats["persistent"]["entries"]) == (
        True,
        2,
        1,
    )
    universe.clear_cache()
    assert run_counter(use_cache=True) == [4]


def test_cache_preserves_and_distinguishes_number_types(universe):
    add_tool(universe, lambda _, arguments: arguments, name="echo")
    for number in [*NUMBERS, None, math.inf, -math.inf, math.nan] * 2:
        assert repr(universe.tools.echo(n=[number], use_cache=True)) == repr({"n": [number]})


@pytest.mark.parametrize(
    "first_result", [None, {"success": False}, {"status": "error"}, {"error": "x"}]
)
def test_errors_and_none_are_not_cached(universe, first_result):
    results = ["never reached", "good", first_result]
    add_tool(universe, lambda *_: results.pop(), name="fail_once")
    assert [universe.tools.fail_once(use_cache=True) for _ in range(3)] == [
        first_result,
        "good",
        "good",
    ]


@pytest.mark.parametrize("config", [{"cacheable": False}, {"cache_ttl": 1e-9}])
def test_a_config_can_limit_caching(universe, config):
    run_counter = add_counter_tool(universe, **config)
    assert [run_counter(use_cache=True), run_counter(use_cache=True)] == [[1], [2]]


def test_class_can_override_cache_key_and_version_or_disable_caching(universe):
    class Lookup(BaseTool):
        version = "1"

        def run(self, arguments):
            return arguments["symbol"]

        def get_cache_key(self, arguments):
            return arguments["symbol"].upper()

        def get_cache_version(self):
            return self.version

    class UncachedLookup(Lookup):
        def supports_caching(self):
            return False

    def run_lookups(name, *symbols):
        return universe.run([build_call(name, symbol=symbol) for symbol in symbols], use_cache=True)

    universe.register_custom_tool(Lookup, tool_config={"name": "lookup"})
    universe.register_custom_tool(UncachedLookup, tool_config={"name": "lookup_uncached"})
    assert run_lookups("lookup", "tp53", "TP53") == ["tp53", "tp53"]
    assert run_lookups("lookup_uncached", "tp53", "TP53") == ["tp53", "TP53"]
    Lookup.version = "2"
    universe.register_custom_tool(Lookup, tool_config={"name": "lookup"})
    assert run_lookups("lookup", "TP53") == ["TP53"]


def test_disk_cache_survives_restart_and_is_invalidated_by_code_or_settings(tmp_path):
    program = """
        from tooluniverse import BaseTool, ToolUniverse, register_tool

        @register_tool(config={"name": "get_url", "settings": {"url": "env:SERVER"}})
        class UrlTool(BaseTool):
            def run(self, arguments):
                return self.config["settings"]["url"] + "/v1"

        explained = ToolUniverse().run({"name": "get_url"}, use_cache=True, explain=True)
        print(explained.result, explained.report.cache)
    """
    assert run_script(tmp_path, program, {"SERVER": "a"}) == "a/v1 miss\n"
    assert run_script(tmp_path, program, {"SERVER": "a"}) == "a/v1 hit\n"
    assert run_script(tmp_path, program, {"SERVER": "b"}) == "b/v1 miss\n"
    assert run_script(tmp_path, program.replace("v1", "v2"), {"SERVER": "a"}) == "a/v2 miss\n"


def test_environment_variables_configure_the_cache(monkeypatch, home):
    monkeypatch.setenv("TOOLUNIVERSE_CACHE_PERSIST", "false")
    monkeypatch.setenv("TOOLUNIVERSE_CACHE_MEMORY_SIZE", "7")
    universe = ToolUniverse()
    run_counter = add_counter_tool(universe)
    assert run_counter(use_cache=True) == run_counter(use_cache=True)
    assert universe.get_cache_stats()["memory"]["max_size"] == 7
    assert not home.exists()
    monkeypatch.setenv("TOOLUNIVERSE_CACHE_ENABLED", "false")
    run_counter = add_counter_tool(ToolUniverse())
    assert run_counter(use_cache=True) != run_counter(use_cache=True)
    monkeypatch.setenv("TOOLUNIVERSE_CACHE_DEFAULT_TTL", "soon")
    with pytest.raises(ConfigError, match="TOOLUNIVERSE_CACHE_DEFAULT_TTL"):
        ToolUniverse()


@pytest.mark.parametrize("value", [{"price": 3}, [3], "three", 3, 3.5])
def test_stale_result_preserves_its_type_and_is_marked_stale(universe, value):
    results = [value]

    def get_price(self, arguments):
        if not results:
            raise ConnectionError
        return results.pop()

    add_tool(
        universe, get_price, name="get_price", settings={"cache": {"ttl": 0, "stale_if_error": 600}}
    )
    assert not isinstance(universe.tools.get_price(), Stale)
    with pytest.warns(StaleResultWarning, match="get_price") as warning_records:
        stale_result = universe.tools.get_price()
        _, message = universe.run([build_call("get_price")], return_message=True)
    assert warning_records[0].filename == __file__
    assert (
        stale_result
        == value
        == pickle.loads(pickle.dumps(stale_result))
        == json.loads(json.dumps(stale_result))
    )
    assert isinstance(stale_result, Stale)
    assert 0 <= stale_result.age < 600
    assert json.loads(message["content"])["stale"] is True
    assert get_error_type(universe.tools.get_price(other=1)) == "ToolUnavailableError"


def test_class_can_set_a_ttl_per_result(universe):
    class JobStatus(BaseTool):
        results = ["never reached", "done", "unknown", "queued", "running"]

        def run(self, arguments):
            return self.results.pop()

        def get_cache_ttl(self, result=None):
            return {"running": 0, "queued": 1e-9, "done": 3600}[result]

    universe.register_custom_tool(JobStatus, tool_config={"name": "poll", "cache_ttl": 1e-9})
    results = [universe.tools.poll(use_cache=True) for _ in range(5)]
    assert results == ["running", "queued", "unknown", "done", "done"]


def test_single_flight_can_be_disabled(universe, monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_CACHE_SINGLEFLIGHT", "false")
    barrier = threading.Barrier(2, timeout=30)
    add_tool(universe, lambda *_: barrier.wait(), name="wait_at_barrier")
    calls = [build_call("wait_at_barrier")] * 2
    assert sorted(universe.run(calls, use_cache=True, max_workers=2)) == [0, 1]
