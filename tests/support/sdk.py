"""Helpers for tests of the Python API."""

import json
import os
import subprocess
import sys
import textwrap


def build_call(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def build_schema(*required, **properties):
    """Builds an object schema. Each of `properties` is a type name or a complete schema."""
    properties = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


def add_tool(universe, run, /, **config):
    """Registers `run(self, arguments)` as a class tool, under the function's name."""
    config = {"name": run.__name__, "description": "A test tool."} | config
    universe.register_custom_tool(type(config["name"], (), {"run": run}), tool_config=config)
    return config["name"]


def get_error_type(result):
    return result["error_details"]["type"]


def get_error_reason(result):
    return result["error_details"]["details"]["reason"]


def write_file(path, content):
    """Writes a string `content` dedented, or any other value as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = textwrap.dedent(content) if isinstance(content, str) else json.dumps(content)
    path.write_text(text, encoding="utf-8")
    return path


def run_script(directory, code, env=None):
    """Runs `code`, asserts exit code 0 and an empty stderr, and returns its stdout."""
    result = subprocess.run(
        [sys.executable, write_file(directory / "program.py", code)],
        cwd=directory,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr[-4000:]
    return result.stdout
