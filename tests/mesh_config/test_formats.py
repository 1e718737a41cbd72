import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mesh_config import read_configs
from mesh_config.connections_json import normalize_mcp_url
from mesh_config.tool_json import read_tools
from mesh_core.errors import ConfigError
from mesh_core.model.policy import CachePolicy, RateLimit

URL = "http://localhost:8000/mcp"


def test_mesh_file_defines_upstreams_and_tools(load_config):
    bundle = load_config("""
        upstreams:
          - name: pubmed
            urls: [https://gpu-1/mcp, https://gpu-2/mcp]
            auth_env: PUBMED_TOKEN
            prefix: ""
            policy: {timeout: 30, rate_limit: {per_second: 3}}
            tools:
              search: {repeatable: true, cache: {ttl: 60}}
          - name: files
            command: npx -y "some server"
            env:
        tools:
          - {name: gene, type: BaseRESTTool, mine: 1.0}
    """)
    pubmed, files = bundle.upstreams
    assert (len(pubmed.urls), pubmed.tool_prefix) == (2, "")
    assert pubmed.policy.rate_limit == RateLimit(3)
    assert pubmed.tools["search"].cache == CachePolicy(ttl=60)
    assert (files.command, files.cwd) == (("npx", "-y", "some server"), "")
    assert repr(bundle.tools) == repr([{"name": "gene", "type": "BaseRESTTool", "mine": 1.0}])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("ulr: x", "'ulr'. Did you mean 'url'"),
        ("command: x, policy: {timout: 1}", "'policy.timout'. Did you mean 'timeout'"),
        ("command: x, tools: {s: {cache: {tll: 1}}}", "'tools.s.cache.tll'. Did you mean 'ttl'"),
        ("command: x, zzz: 1", "'zzz'. Valid keys are url, name"),
        ("command: x, shared: yes", "`shared`. Write true or false"),
        ("command: x, policy: {timeout: 30s}", "policy.timeout"),
        (f"url: '{URL}', urls: []", "`url` to one string"),
        ("url: localhost", "not an http"),
        ("prefix: a_", "needs `url`"),
    ],
)
def test_error_names_file_upstream_and_config_key(load_config, keys, message):
    with pytest.raises(ConfigError, match=f"mesh.yaml: upstream 'a': .*{message}"):
        load_config(f"upstreams: [{{name: a, {keys}}}]")


@pytest.mark.parametrize("section", ["upstreams", "tools", "mcpServers"])
def test_misspelled_section_gets_suggestion(load_config, section):
    with pytest.raises(ConfigError, match=f"'{section[:-1]}'. Did you mean '{section}'"):
        load_config(f"{section[:-1]}: []")


def test_conflicting_names_are_rejected(load_config, project_directory):
    with pytest.raises(ConfigError, match="two upstreams are named 'a'"):
        load_config("upstreams: [{name: a, command: x}, {name: a, command: y}]")
    for name in "ab":
        load_config([{"name": "t", "description": name}], f"{name}.json")
    assert len(read_configs([project_directory / "a.json"] * 2).tools) == 1
    with pytest.raises(ConfigError, match=r"a\.json and .*b\.json: two tools are named 't'"):
        read_configs([project_directory / "a.json", project_directory / "b.json"])


@pytest.mark.parametrize(
    "keys",
    [
        "command: [python, server.py]",
        "command: [python, -m, server]",
        "command: [npx, files, .]",
        "command: [run, --db=new.db]",
        "command: [run], env: {OUT: ./out}",
    ],
)
def test_command_with_relative_paths_runs_in_config_directory(load_config, project_directory, keys):
    (project_directory / "server.py").touch()
    assert load_config(f"upstreams: [{{name: a, {keys}}}]").upstreams[0].cwd == str(
        project_directory
    )


def test_relative_cwd_program_and_ca_file_become_absolute(load_config, project_directory):
    command, url = load_config(f"""
        upstreams:
          - {{name: a, command: [bin/run, x], cwd: sub}}
          - {{name: b, url: "{URL}", ca_file: ../ca.pem}}
    """).upstreams
    assert command.command == (str(project_directory / "sub/bin/run"), "x")
    assert (command.cwd, url.ca_file) == (
        str(project_directory / "sub"),
        str(project_directory.parent / "ca.pem"),
    )


def test_boolean_required_becomes_a_list_at_every_level(load_config):
    nested_schema = {"type": "object", "required": False, "properties": {"x": {"required": True}}}
    properties = {"a": {"required": True}, "b": nested_schema, "required": {"required": True}}
    config = {"tool_name": "t", "type": "Mine", "required": ["stray"]}
    (tool,) = load_config(
        config | {"parameter": {"properties": properties, "required": ["a"]}}
    ).tools
    assert (tool["name"], tool["required"]) == ("t", ["stray"])
    assert tool["parameter"] == {
        "properties": {
            "a": {},
            "b": {"type": "object", "properties": {"x": {}}, "required": ["x"]},
            "required": {},
        },
        "required": ["a", "required"],
    }


@pytest.mark.parametrize(
    "data", [{"defaults": 1}, [{"name": "K", "type": "secret", "requirement": 1}]]
)
def test_non_tool_file_is_skipped_with_note(project_directory, data):
    (project_directory / "data.json").write_text(json.dumps(data))
    bundle = read_tools(project_directory / "data.json")
    assert not bundle.tools and "no tool configs" in bundle.notes[0]


def test_autoloader_becomes_upstream_when_url_variable_is_set(load_config, monkeypatch):
    loader = {
        "name": "esm",
        "type": "MCPAutoLoaderTool",
        "server_url": "https://${ESM_HOST}:8008",
        "required_api_keys": ["ESM_HOST"],
        "selected_tools": ["fold"],
        "headers": {"X-Team": "$TEAM"},
        "http_headers_from_env": {"X-Key": {"env": "KEY", "prefix": "k "}, "X-Opt": "OPTIONAL"},
        "optional_api_keys": ["OPTIONAL"],
        "parameter": None,
    }
    skipped_bundle = load_config([loader])
    assert not skipped_bundle.upstreams and "ESM_HOST is not set" in skipped_bundle.notes[0]
    monkeypatch.setenv("ESM_HOST", "gpu")
    (upstream,) = load_config([loader]).upstreams
    assert (upstream.urls, upstream.prefix) == (("https://gpu:8008/mcp",), "mcp_")
    assert upstream.only == ("fold",)
    assert upstream.headers == {"X-Team": "${env:TEAM}", "X-Key": "k ${env:KEY}"}


def test_saved_connections_load_as_an_object_or_a_list(load_config):
    entries = [
        {"kind": "mcp", "name": "My Model", "url": URL, "prefix": "my_model_", "auth_env": "T"},
        {
            "kind": "platform",
            "name": "Fold",
            "resource_id": "id",
            "description": "Folds.",
            "input_schema": {"type": "object"},
            "base_url": "https://mesh.test/",
            "tool_name": "remote_fold",
        },
    ]
    for document in (entries, {"version": 1, "connections": entries}):
        bundle = load_config(document)
        (upstream,) = bundle.upstreams
        assert (upstream.tool_prefix, upstream.urls, upstream.auth_env) == (
            "my_model_",
            (URL,),
            "T",
        )
        assert bundle.tools == [
            {
                "type": "PlatformTool",
                "name": "remote_fold",
                "description": "Folds.",
                "parameter": {"type": "object"},
                "fields": {"base_url": "https://mesh.test", "resource_id": "id"},
            }
        ]
    with pytest.raises(ConfigError, match="Version 2"):
        load_config({"version": 2, "connections": entries})


@pytest.mark.parametrize(
    ("suffix", "path"),
    [("", "/mcp"), ("/mcp/ ", "/mcp"), ("/a?k=1#x", "/a/mcp?k=1"), ("/sse", "/sse")],
)
def test_server_url_is_normalized(suffix, path):
    assert normalize_mcp_url(f"https://h{suffix}") == f"https://h{path}"


def test_a_claude_desktop_file_loads(load_config):
    remote_args = ["mcp-remote", "--header", "Authorization:${AUTH}"]
    bundle = load_config(
        {
            "globalShortcut": "",
            "mcpServers": {
                "git": {"command": "C:\\Program Files\\uvx.exe", "args": ["git", 80], "env": {}},
                "git lab": {"command": "npx", "args": remote_args, "env": {"AUTH": "x"}},
                "off": {"command": "x", "disabled": True},
                "mesh": {"command": "/opt/bin/tu", "args": ["serve"]},
            },
        }
    )
    git, lab = bundle.upstreams
    assert git.command == ("C:\\Program Files\\uvx.exe", "git", "80")
    assert lab.command == ("npx", *remote_args)
    assert (git.tool_prefix, lab.tool_prefix) == ("git_", "git-lab_")
    assert ["disabled" in bundle.notes[0], "mesh itself" in bundle.notes[1]] == [True, True]


def test_a_vs_code_file_loads_with_comments_inputs_and_an_env_file(load_config, project_directory):
    (project_directory / ".env").write_text("\ufeffA=from file\nB=old\nC=gone\n", encoding="utf-8")
    bundle = load_config(
        """{
          // "servers": {},
          "inputs": [{"id": "api-key", "password": true}, {"id": "region", "default": "eu"}],
          "servers": {
            "local": {
              "type": "stdio", "command": "${workspaceFolder}${/}run", /* note */
              "args": ["${input:region}", "${userHome}", "a//b,]",],
              "env": {"B": "${env:B}", "C": null, "PORT": 80},
              "envFile": "${workspaceFolder}/.env",
            },
            "web": {"type": "sse", "url": "https://h/e", "headers": {"K": "${input:api-key}"}},
            "boxed": {"command": "x", "sandboxEnabled": true},
          },
        }""",
        ".vscode/mcp.json",
    )
    stdio_upstream, sse_upstream = bundle.upstreams
    assert stdio_upstream.command == (
        f"{project_directory}{os.sep}run",
        "eu",
        str(Path.home()),
        "a//b,]",
    )
    assert (stdio_upstream.cwd, stdio_upstream.env) == (
        str(project_directory),
        {"A": "from file", "B": "${env:B}", "PORT": "80"},
    )
    assert (sse_upstream.kind, sse_upstream.headers) == ("sse", {"K": "${env:API_KEY}"})
    assert "Set API_KEY" in bundle.notes[0] and "sandbox" in bundle.notes[1]


def test_a_cursor_file_loads(load_config, monkeypatch):
    monkeypatch.setenv("DOCS_URL", "https://docs.test/mcp")
    servers = {
        "docs": {"url": "${env:DOCS_URL}", "headers": {"A": "${TOKEN}", "B": "${UNSET:-b}"}},
        "old": {"url": "https://h/sse", "autoApprove": ["x"]},
        "line": {"command": "npx -y server", "tools": ["read"]},
        "python": {"command": sys.executable},
    }
    bundle = load_config({"mcpServers": servers})
    docs, sse_upstream, npx_upstream, python = bundle.upstreams
    assert (docs.urls, docs.headers) == (
        ("https://docs.test/mcp",),
        {"A": "${env:TOKEN}", "B": "b"},
    )
    assert (sse_upstream.kind, npx_upstream.command) == ("sse", ("npx", "-y", "server"))
    assert (npx_upstream.only, sse_upstream.only) == (("read",), None)
    assert python.command == (sys.executable,)
    assert any("autoApprove" in note for note in bundle.notes)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"comand": "x"}, "'comand'. Did you mean 'command'"),
        ({"command": "x", "disable": True}, "Did you mean 'disabled'"),
        ({"command": "x", "args": "-y"}, "`args`"),
        ({"command": "x", "url": URL}, "either"),
        ({"command": "${command:pick}"}, "Only the editor"),
        ({"command": "x", "envFile": "nowhere"}, "envFile"),
        ({"url": "${env:UNSET_URL}"}, "UNSET_URL is not set"),
    ],
)
def test_invalid_server_is_rejected(load_config, server, message):
    with pytest.raises(ConfigError, match=f"in.json: server 's': .*{message}"):
        load_config({"mcpServers": {"s": server}})


def test_unprintable_names_and_nulls_are_accepted(load_config):
    name = "My\N{NO-BREAK SPACE}Model"
    connections_bundle = load_config([{"kind": "mcp", "name": name, "url": URL, "auth_env": None}])
    servers_bundle = load_config({"mcpServers": {name: {"url": URL, "headers": {"A": None}}}})
    assert (
        connections_bundle.upstreams == servers_bundle.upstreams
        and connections_bundle.upstreams[0].name == "My Model"
    )
    assert load_config([{"name": "t", "description": None}]).tools == [{"name": "t"}]


def test_modules_used_by_sdk_import_no_service():
    script = """
import sys
from mesh_config import read_configs, registry_factory, science_catalog, tool_json
registry_factory.get_registry_address()
science_catalog.get_missing_tool_hint("a")
read_configs([])
print([name for name in sys.modules if name.startswith(("invoker_", "registry_", "mcp_bridge"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
