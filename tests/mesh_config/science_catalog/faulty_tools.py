"""Runs in ToolUniverse 1.5.7's environment: registers faulty tools, then the given script."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
import requests
from tooluniverse.default_config import default_tool_files

from tooluniverse.base_tool import BaseTool
from tooluniverse.tool_registry import register_tool


class StatusHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(int(self.path[1:]))


http_server = ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler)
threading.Thread(target=http_server.serve_forever, daemon=True).start()
runs = []
barrier = threading.Barrier(5, timeout=30)


@register_tool("FaultyTool")
class FaultyTool(BaseTool):
    def run(self, arguments):
        return getattr(self, self.tool_config["name"])(**arguments)

    def raise_error(self):
        runs.append(1)
        raise TypeError(f"run {len(runs)}: connection timeout, 429, not found")

    def fetch_url(self, status=0, library="requests"):
        url = f"http://127.0.0.1:{http_server.server_port if status else 1}/{status}"
        try:
            if library == "urllib":
                urllib.request.urlopen(url)
            requests.get(url).raise_for_status()
        except OSError:
            return {"status": "error", "error": "Request failed.", "hint": "own"}

    fetch_sibling_url = fetch_url

    def wait_at_barrier(self):
        print("noise", end="")
        subprocess.run("echo more noise; cat", shell=True)
        return barrier.wait()

    def return_value(self, kind):
        return {
            "text": "123",
            "long": "é" * 500_000,
            "array": numpy.array([1.5, numpy.nan]),
            "object": {"span": range(3)},
            "table": [{"mean": 1.0, "error": 0.1}, {"mean": 2.0, "error": 0.2}],
            "sentinel": [{"error": "429"}],
        }[kind]

    def use_api_key(self, should_leak_key=False):
        key = os.environ["PLANTED_KEY"]
        return {"status": "error", "error": f"bad ?key={key}"} if should_leak_key else len(key)


def build_config(name, category="planted", **overrides):
    schema = {"type": "object"}
    defaults = {"name": name, "type": "FaultyTool", "description": name, "parameter": schema}
    return defaults | {"category": category} | overrides


configs = [build_config(name, "flaky") for name in ("fetch_url", "fetch_sibling_url")]
configs += [build_config(name) for name in ("raise_error", "wait_at_barrier", "return_value")]
configs.append(build_config("use_api_key", required_api_keys=["PLANTED_KEY"]))
config_path = Path(tempfile.mkdtemp(dir=Path.home().parent), "planted.json")
config_path.write_text(json.dumps(configs))
default_tool_files["planted"] = str(config_path)

sys.argv = [argument for argument in sys.argv[1:] if argument != "-I"]
runpy.run_path(sys.argv[0], run_name="__main__")
