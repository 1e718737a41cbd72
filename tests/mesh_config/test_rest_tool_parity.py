"""Runs ToolUniverse 1.5.7's `BaseRESTTool` configs on both that version and the mesh."""

import json
import os
import re
import subprocess
import sys

import pytest

from mesh_config import ConfigBundle
from mesh_config.apply import build_records
from mesh_config.tool_json import read_tools
from tests.support.recorder import Recorder
from tests.support.reference_install import REFERENCE_DIRECTORY

# Runs on either package. A request to /next separates one example from the next.
RUN_EXAMPLES = """
import json, sys, urllib.request
from tooluniverse import ToolUniverse

path, recorder = sys.argv[1:]
tu = ToolUniverse(tool_files={"rest": path}, keep_default_tools=False)
tu.load_tools()
for tool in json.load(open(path)):
    for arguments in tool["test_examples"]:
        tu.run_one_function({"name": tool["name"], "arguments": arguments})
        urllib.request.urlopen(recorder + "/next").read()
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config_files():
    paths = sorted(REFERENCE_DIRECTORY.glob("lib/*/site-packages/tooluniverse/data/*.json"))
    return paths or pytest.skip("ToolUniverse 1.5.7 is not installed: run `make tools`")


def filter_rest_tools(configs):
    return [c for c in configs if isinstance(c, dict) and c.get("type") == "BaseRESTTool"]


def lowercase_booleans(target):
    """ToolUniverse 1.5.7 sends Python's `True` and `False`, which many servers misparse."""
    return re.sub(r"=(True|False)(?=[& ]|$)", lambda match: match[0].lower(), target)


def test_every_config_loads_unchanged_and_can_be_stored(config_files):
    expected_tools = [
        tool for path in config_files for tool in filter_rest_tools(json.loads(path.read_bytes()))
    ]
    loaded_tools = [
        tool for path in config_files for tool in filter_rest_tools(read_tools(path).tools)
    ]
    assert loaded_tools == expected_tools
    assert len(build_records(ConfigBundle(tools=loaded_tools), remote=False)) == 245


def test_request_path_and_query_match_reference(config_files, tmp_path):
    tools = [
        tool for path in config_files for tool in filter_rest_tools(json.loads(path.read_bytes()))
    ]
    api_keys = {key: f"dummy-{key}" for tool in tools for key in tool.get("required_api_keys", ())}
    for tool in tools:
        for auth in filter(None, map(tool["fields"].get, ("auth_param", "auth_header"))):
            # With its API key, this provider is limited to one call per second.
            if "rate_limit" not in tool["fields"]:
                api_keys[auth["env_var"]] = f"dummy-{auth['env_var']}"
    # None of ToolUniverse 1.5.7's examples sends a boolean.
    examples = next(tool for tool in tools if tool["name"] == "GBIF_match_name")["test_examples"]
    examples.append(examples[0] | {"strict": True, "verbose": False})
    path = tmp_path / "rest.json"

    def record_targets(python):
        api.requests.clear()
        command = [python, "-c", RUN_EXAMPLES, path, api.url]
        subprocess.run(command, cwd=tmp_path, env=os.environ | api_keys, check=True, timeout=100)
        return " ".join(request.target for request in api.requests).split("/next")[:-1]

    with Recorder() as api:
        for tool in tools:
            endpoint, count = re.subn(r"^https?://[^/?]+", api.url, tool["fields"]["endpoint"])
            assert count == 1
            tool["fields"]["endpoint"] = endpoint
        path.write_text(json.dumps(tools))
        expected_targets, actual_targets = (
            record_targets(REFERENCE_DIRECTORY / "bin/python"),
            record_targets(sys.executable),
        )

    names = [tool["name"] for tool in tools for _ in tool["test_examples"]]
    rows = list(zip(names, expected_targets, actual_targets, strict=True))
    print(f"{len(set(names))} tools, {len(rows)} examples")
    assert all(expected.strip() for _, expected, _ in rows)
    assert [row for row in rows if lowercase_booleans(row[1]) != row[2]] == []
    assert [name for name, expected, actual in rows if expected != actual] == ["GBIF_match_name"]
    assert len(set(names)) == 245
