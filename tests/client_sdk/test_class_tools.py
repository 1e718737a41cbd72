"""Class-based tools, in each style that ToolUniverse's guides show."""

import json
import sqlite3
import threading
from collections import Counter
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests

from tests.support.sdk import add_tool, build_call, build_schema, get_error_reason, get_error_type
from tooluniverse import BaseTool, register_tool
from tooluniverse.exceptions import ToolAuthError, ToolConfigError, ToolValidationError

API_KEY = "s3cret/key+value"


class EchoHandler(BaseHTTPRequestHandler):
    """Echoes the request as JSON, with the status code in the URL path."""

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request_info = {
            "method": self.command,
            "query": dict(parse_qsl(url.query)),
            "authorization": self.headers["Authorization"],
            "body": json.loads(body or "null"),
        }
        self.send_response(int(url.path[1:] or 200))
        self.end_headers()
        self.wfile.write(json.dumps(request_info).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def api_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_plain_class_is_loaded_validated_and_cached_without_output(universe, capfd):
    runs = []

    @register_tool(
        "Uppercase", config={"name": "to_upper", "parameter": build_schema("text", text="string")}
    )
    class Uppercase:
        def __init__(self, tool_config=None):
            self.tool_config = tool_config

        def run(self, arguments):
            runs.append(self.tool_config["type"])
            return {"result": arguments["text"].upper(), "success": True}

    universe.load_tools()
    assert "to_upper" in universe.list_tools()
    for _ in range(2):
        result = universe.run_one_function(build_call("to_upper", text="hi"), use_cache=True)
        assert result == {"result": "HI", "success": True}
    error = universe.run_one_function(build_call("to_upper"))
    assert (error["success"], get_error_type(error)) == (False, "ToolValidationError")
    assert runs == ["Uppercase"]
    assert capfd.readouterr() == ("", "")


def test_tool_error_dict_is_returned_unchanged(universe):
    error_dict = {"error": "Cannot divide by zero", "success": False}
    parameter = build_schema("op", "a", "b", op={"enum": ["sum", "ratio"]}, a="number", b="number")

    @register_tool("Calculator", config={"name": "calculate", "parameter": parameter})
    class Calculator(BaseTool):
        def run(self, arguments):
            a, b = arguments["a"], arguments["b"]
            if arguments["op"] == "ratio" and b == 0:
                return error_dict
            return {"result": a + b if arguments["op"] == "sum" else a / b, "success": True}

    assert universe.run(build_call("calculate", op="ratio", a=9, b=2))["result"] == 4.5
    call_result = universe.run(build_call("calculate", op="ratio", a=1, b=0), explain=True)
    assert call_result.result is error_dict
    assert not call_result.ok
    assert (
        get_error_reason(universe.run(build_call("calculate", op="power", a=1, b=1)))
        == "invalid_arguments"
    )


def test_a_class_needs_no_constructor(universe, api_url, tmp_path):
    @register_tool(
        config={"name": "request", "parameter": build_schema("url", url="string", data={})}
    )
    class Request:
        def run(self, arguments):
            method = "POST" if "data" in arguments else "GET"
            try:
                response = requests.request(method, arguments["url"], json=arguments.get("data"))
                response.raise_for_status()
            except requests.RequestException as error:
                return {"error": str(error), "success": False}
            return {"data": response.json(), "success": True}

    @register_tool(config={"name": "count_lines"})
    class CountLines:
        def run(self, arguments):
            return {"lines": len((tmp_path / arguments["file"]).read_text().splitlines())}

    (tmp_path / "genes.txt").write_text("TP53\nBRCA1\n")
    assert universe.run(build_call("count_lines", file="genes.txt")) == {"lines": 2}
    assert "FileNotFoundError" in universe.run(build_call("count_lines", file="absent"))["error"]
    assert universe.run(build_call("request", url=api_url))["data"]["method"] == "GET"
    assert universe.run(build_call("request", url=api_url, data={"n": 1}))["data"]["body"] == {
        "n": 1
    }
    assert universe.run(build_call("request", url=f"{api_url}/404"))["success"] is False


def test_a_thread_bound_connection_works_since_the_tool_runs_on_the_callers_thread(universe):
    @register_tool(config={"name": "query", "settings": {"database": ":memory:"}})
    class Query:
        def __init__(self, tool_config=None):
            self.db = sqlite3.connect(tool_config["settings"]["database"])

        def run(self, arguments):
            return self.db.execute(arguments["sql"]).fetchall(), threading.get_ident()

    results = universe.run(
        [build_call("query", sql="SELECT 1"), build_call("query", sql="SELECT 2")]
    )
    assert results == [([(1,)], threading.get_ident()), ([(2,)], threading.get_ident())]


@pytest.fixture
def forecast(api_url):
    settings = {"api_key": "env:FORECAST_KEY", "base_url": api_url}

    @register_tool("Forecast", config={"name": "forecast", "settings": settings})
    class Forecast(BaseTool):
        def __init__(self, tool_config=None):
            super().__init__(tool_config)
            self.key = self.config.get("settings", {}).get("api_key")
            self.url = self.tool_config["settings"]["base_url"]

        def run(self, arguments):
            try:
                response = requests.get(
                    f"{self.url}/{arguments.get('status', '')}",
                    params={"key": self.key},
                    headers={"Authorization": f"Bearer {self.key}"},
                )
                response.raise_for_status()
            except requests.HTTPError as error:
                if arguments.get("raises"):
                    raise
                return {"error": str(error), "sent": [self.key], "success": False}
            return response.json()


def test_env_setting_is_resolved_only_for_the_tool_instance(universe, forecast, monkeypatch):
    monkeypatch.setenv("FORECAST_KEY", API_KEY)
    request_info = universe.run(build_call("forecast"))
    assert (request_info["query"], request_info["authorization"]) == (
        {"key": API_KEY},
        f"Bearer {API_KEY}",
    )
    errors = universe.run(
        [build_call("forecast", status=401, raises=flag) for flag in (True, False)]
    )
    assert all("401" in error["error"] and "key=***" in error["error"] for error in errors)
    outputs = [
        errors,
        universe.all_tools,
        universe.tool_specification("forecast"),
        universe.status(),
    ]
    assert "s3cret" not in json.dumps(outputs)


def test_unset_environment_variable_is_reported_until_it_is_set(universe, forecast, monkeypatch):
    for _ in range(2):
        result = universe.run(build_call("forecast"))
        assert get_error_type(result) == "ToolConfigError"
        assert "FORECAST_KEY" in result["error"]
    assert universe.get_tool_health()["unavailable_list"] == ["forecast"]
    monkeypatch.setenv("FORECAST_KEY", API_KEY)
    assert universe.run(build_call("forecast"))["method"] == "GET"
    assert universe.get_tool_health("forecast") == {"available": True}


def test_credential_is_redacted_from_errors(universe, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", API_KEY)

    @register_tool(config={"name": "lab"})
    class Lab(BaseTool):
        def run(self, arguments):
            token = self.credential("LAB_TOKEN")
            raise ToolAuthError(f"{token} was rejected", details={"token": token})

    result = universe.run(build_call("lab"))
    assert get_error_type(result) == "ToolAuthError"
    assert "s3cret" not in json.dumps(result)


def test_settings_configure_timeout_and_retries(universe):
    release_event, attempts = threading.Event(), []

    def hang(self, arguments):
        release_event.wait(60)

    def fail_twice(self, arguments):
        attempts.append(arguments.pop("rows"))
        if len(attempts) < 3:
            raise ConnectionError("reset")
        return "third time"

    add_tool(universe, hang, settings={"timeout": 0.05, "own_key": 1})
    add_tool(
        universe, fail_twice, settings={"retries": 3}, parameter=build_schema("rows", rows="array")
    )
    assert get_error_reason(universe.run(build_call("hang"))) == "deadline_exceeded"
    release_event.set()
    assert universe.run(build_call("fail_twice", rows=[{}])) == "third time"
    assert attempts == [[{}]] * 3


def test_settings_can_limit_the_rate_and_open_a_breaker(universe):
    def raise_timeout(self, arguments):
        raise TimeoutError

    settings = {"rate_limit": {"per_second": 0.001, "burst": 2}, "max_wait": 0}
    add_tool(universe, lambda *_: "served", name="serve_request", settings=settings)
    add_tool(universe, raise_timeout, settings={"breaker": {"failures": 2, "cooldown": 600}})
    # Single calls, since a batch would wait for the rate limit.
    *results, rejection = [universe.run(build_call("serve_request")) for _ in range(3)]
    assert (results, get_error_reason(rejection)) == (["served"] * 2, "rate_limited")
    reasons = [
        get_error_reason(result) for result in universe.run([build_call("raise_timeout")] * 3)
    ]
    assert reasons == ["tool_error", "tool_error", "circuit_open"]


def test_both_validation_hooks_can_reject_a_call(universe):
    @register_tool(
        config={"name": "check_sample", "parameter": build_schema(sample={}, size="integer")}
    )
    class ValidatingTool(BaseTool):
        def validate_input(self, **kwargs):
            if not isinstance(kwargs.get("sample"), str):
                raise ValueError("sample must be a string")

        def validate_parameters(self, arguments):
            if arguments.get("size") == 13:
                return ToolValidationError("size must not be 13.")
            return super().validate_parameters(arguments)

        def run(self, arguments):
            return "ran"

    assert universe.run(build_call("check_sample", sample="a")) == "ran"
    rejections = universe.run(
        [build_call("check_sample", sample=1), build_call("check_sample", sample="a", size=13)]
    )
    assert [get_error_reason(result) for result in rejections] == ["invalid_arguments"] * 2
    assert "sample must be a string" in rejections[0]["error"]
    assert "size must not be 13." in rejections[1]["error"]
    assert universe.run_one_function(build_call("check_sample", sample=1), validate=False) == "ran"
    tool = ValidatingTool(universe.all_tool_dict["check_sample"])
    assert isinstance(tool.validate_parameters({"size": []}), ToolValidationError)
    assert tool.get_tool_info()["tool_type"] == "ValidatingTool"


def test_one_instance_serves_every_call_and_reload(universe):
    computed_inputs = []

    @register_tool(config={"name": "square"})
    class Square(BaseTool):
        @lru_cache(maxsize=8)  # noqa: B019
        def compute_square(self, n):
            computed_inputs.append(n)
            return n * n

        def run(self, arguments):
            return self.compute_square(arguments["n"])

    assert universe.run(build_call("square", n=4)) == 16
    universe.load_tools()
    assert universe.run(build_call("square", n=4)) == 16
    assert computed_inputs == [4]


def test_class_without_run_is_rejected_at_registration():
    class ToolWithoutRun(BaseTool):
        def process(self, data):
            return data

    with pytest.raises(TypeError, match=r"ToolWithoutRun is not a tool.*run\(self, arguments\)"):
        register_tool()(ToolWithoutRun)


def test_failing_constructor_runs_once_per_call_and_reports_its_cause(universe):
    init_calls = []

    class Model:
        def __init__(self, tool_config=None):
            init_calls.append(1)
            raise TypeError("weights are corrupt")

        def run(self, arguments):
            pass

    universe.register_custom_tool(Model, tool_config={"name": "model"})
    for count in (1, 2):
        result = universe.run(build_call("model"))
        assert (get_error_type(result), len(init_calls)) == ("ToolConfigError", count)
        assert "TypeError: weights are corrupt" in result["error"]
    with pytest.raises(ToolConfigError, match="weights are corrupt"):
        universe.register_custom_tool(Model, tool_config={"name": "other"}, instantiate=True)


def test_handle_error_classifies_exceptions(universe):
    @register_tool(config={"name": "vault"})
    class Vault(BaseTool):
        def run(self, arguments):
            raise PermissionError if arguments else KeyError

        def handle_error(self, exception):
            if isinstance(exception, PermissionError):
                return ToolAuthError("Locked.")
            return super().handle_error(exception)

    assert get_error_type(universe.run(build_call("vault", locked=True))) == "ToolAuthError"
    assert get_error_type(universe.run(build_call("vault"))) == "ToolServerError"


def test_custom_tool_is_callable_immediately_survives_loading_and_can_be_replaced(universe):
    class Constant:
        def __init__(self, value="first"):
            self.value = value

        def run(self, arguments):
            return self.value

    register_tool(config={"name": "constant"})(
        type("Duplicate", (), {"run": lambda *_: "duplicate"})
    )
    assert universe.register_custom_tool(Constant, tool_config={"name": "constant"}) == "Constant"
    assert universe.list_tools() == ["constant"]
    universe.load_tools()
    assert universe.run(build_call("constant")) == "first"
    universe.register_custom_tool(None, "C", {"name": "constant"}, tool_instance=Constant("second"))
    assert universe.run(build_call("constant")) == "second"


def test_run_receives_the_options_that_it_declares(universe):
    def echo_options(self, arguments, stream_callback=None, use_cache=False, validate=True):
        return stream_callback, use_cache, validate

    add_tool(universe, echo_options)
    result = universe.run_one_function(build_call("echo_options"), None, True, False)
    assert result == (None, True, False)


def test_a_tool_is_hidden_until_its_api_key_is_set(universe, monkeypatch):
    config = {"name": "query_paid_api", "required_api_keys": ["PAID_KEY"]}
    register_tool(config=config)(type("Paid", (), {"run": lambda *_: "ran"}))
    assert universe.list_tools() == []
    result = universe.run(build_call("query_paid_api"))
    assert "PAID_KEY" in result["error"]
    assert (get_error_type(result), result["error_details"]["retriable"]) == (
        "ToolUnavailableError",
        False,
    )
    monkeypatch.setenv("PAID_KEY", API_KEY)
    universe.load_tools()
    assert universe.run(build_call("query_paid_api")) == "ran"


def test_tool_instance_retains_state_between_calls(universe):
    @register_tool(config={"name": "consume_quota"})
    class QuotaTool:
        def __init__(self):
            self.call_counts = Counter()

        def run(self, arguments):
            self.call_counts[arguments["client"]] += 1
            return {"success": self.call_counts[arguments["client"]] <= 2}

    success_flags = [universe.tools.consume_quota(client=client)["success"] for client in "aaab"]
    assert success_flags == [True, True, False, True]
