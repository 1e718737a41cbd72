import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import ROOT, find_free_port, run_tu

URL = "http://127.0.0.1:9/mcp"


def list_connections():
    return json.loads(run_tu("connections", "--json").stdout)


def test_connection_is_saved_listed_and_removed_without_a_request():
    assert run_tu("connect", URL, "--name", "my-model", "--auth-env", "MY_TOKEN").returncode == 0
    [entry] = list_connections()
    assert (entry["prefix"], entry["url"], entry["auth_env"]) == ("my_model_", URL, "MY_TOKEN")
    assert run_tu("disconnect", "http://127.0.0.1:9").stdout == "Disconnected my-model.\n"
    assert (list_connections(), run_tu("disconnect", URL).returncode) == ([], 1)


def test_changes_to_the_local_database_are_audited_by_name(home):
    key = run_tu("key", "create", "agent").stdout.strip()
    run_tu("key", "list")
    run_tu("key", "revoke", "agent")

    text = (home / "audit.log").read_text()

    lines = [json.loads(line) for line in text.splitlines()]
    assert [(line["principal"], line["puts"]) for line in lines] == [("local", ["key/agent"])] * 2
    assert key not in text


def test_reconnecting_changes_only_the_fields_that_flags_set(tmp_path):
    file = tmp_path / "mesh.yaml"
    file.write_text(f"upstreams: [{{name: m, url: '{URL}', policy: {{timeout: 7}}}}]")
    run_tu("apply", file)
    assert "Already" in run_tu("connect", URL, "--name", "m").stdout
    run_tu("connect", URL, "--name", "m", "--replica", "http://127.0.0.1:10", "--trust-read-only")
    export_yaml = run_tu("export").stdout
    assert all(part in export_yaml for part in ("timeout: 7", ":10/mcp", "trust_read_only: true"))


def test_connection_name_defaults_to_the_hostname():
    run_tu("connect", "http://localhost:9")
    assert list_connections()[0]["prefix"] == "localhost_"


def test_command_flags_are_preserved_and_its_secret_is_not_stored():
    secret = "API_KEY=sk-0123456789abcdef0123"
    run_tu(
        "connect",
        "--name",
        "files",
        "--env",
        secret,
        "--",
        sys.executable,
        "-m",
        "server",
        "--help",
    )
    assert list_connections()[0]["command"] == [sys.executable, "-m", "server", "--help"]
    assert "0123456789" not in run_tu("export").stdout


def test_invalid_input_prints_one_error_and_changes_nothing(tmp_path):
    run_tu("connect", URL, "--name", "my-model")
    initial_export, other_url = run_tu("export").stdout, "http://127.0.0.1:10"
    (tmp_path / "typo.yaml").write_text(
        f"upstreams: [{{name: a, url: '{other_url}', polcy: {{}}}}]"
    )
    cases = {
        ("connect", "gpu-host:8080"): "http://",
        ("connect", "http://me:pw@host/mcp"): "password",
        ("connect", other_url, "--name", "My Model"): "my-model",
        ("connect", other_url, "--name", "my"): "my-model",
        ("connect", other_url, "--name", "my-model"): "already connected",
        ("connect", "http://gpu-host/mcp", "--auth-env", "T"): "allow",
        ("connect", "--", "npx"): "--name",
        ("connect", "--name", "x", "--", "no-such-program"): "not found",
        ("conect", other_url): "connect",
        ("apply", tmp_path / "typo.yaml"): "'policy'",
        ("apply", tmp_path / "absent.yaml"): "absent.yaml",
        ("key", "create", "admin"): "admin",
        ("key", "create", "k", "--role", "computer", "--allow", "a*"): "caller",
    }
    with ThreadPoolExecutor(4) as pool:
        for result, expected_text in zip(
            pool.map(lambda a: run_tu(*a), cases), cases.values(), strict=True
        ):
            assert (result.returncode, result.stdout) == (2, ""), result
            assert expected_text in result.stderr and "Traceback" not in result.stderr, result
    assert run_tu("export").stdout == initial_export


def test_apply_is_idempotent_and_an_export_round_trips(tmp_path):
    example = ROOT / "examples/mesh.yaml"
    assert "2 changed" in run_tu("apply", example).stdout
    (tmp_path / "export.yaml").write_text(run_tu("export").stdout)
    for file in (example, tmp_path / "export.yaml"):
        assert "nothing changed" in run_tu("apply", file).stdout


@pytest.mark.slow
def test_twenty_concurrent_connects_are_all_stored(home):
    def connect_server(n):
        return run_tu("connect", f"http://127.0.0.1:{n + 1}", "--name", f"server{n}x").stderr

    expected = f"Registry: the local database {home / 'registry.db'}\n"
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(connect_server, range(20))) == [expected] * 20
    assert len(list_connections()) == 20


def test_only_one_concurrent_connect_with_the_same_name_succeeds():
    def connect_server(n):
        return run_tu("connect", f"http://127.0.0.1:{n + 1}", "--name", "same").returncode

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(connect_server, range(4))) == [0, 2, 2, 2]


def test_api_key_is_printed_once_and_stored_hashed(home):
    create_result = run_tu("key", "create", "agent", "--allow", "a_*", "--quota", "2.5")
    [token] = create_result.stdout.splitlines()
    assert "requires an API key" in create_result.stderr
    assert run_tu("key", "create", "agent").returncode == 2
    assert not any(token.encode() in file.read_bytes() for file in home.iterdir())
    run_tu("key", "revoke", "agent")
    [key] = json.loads(run_tu("key", "list", "--json").stdout)
    assert (key["allow"], key["quota"]["burst"], key["revoked"]) == (["a_*"], 3, True)
    assert "'agent'" in run_tu("key", "revoke", "agnet").stderr


@pytest.mark.parametrize(
    "command",
    ["connections", "list", "list --json", "grep a", "find a", "status", f"connect {URL}"],
)
def test_corrupt_database_is_reported_and_left_unmodified(home, command):
    home.mkdir()
    (home / "registry.db").write_text("This is not a database. " * 100)
    result = run_tu(*command.split())
    assert result.returncode == (0 if command == "status" else 1)
    assert "registry.db" in result.stdout + result.stderr
    assert "no tools yet" not in result.stderr
    assert "Traceback" not in result.stderr
    assert (home / "registry.db").read_text() == "This is not a database. " * 100


def test_empty_list_succeeds_only_if_nothing_failed_to_load():
    empty_result = run_tu("list")
    assert (empty_result.returncode, "no tools yet" in empty_result.stderr) == (0, True)
    run_tu("connect", f"http://127.0.0.1:{find_free_port()}/mcp", "--name", "lab")
    failed_result = run_tu("list", "--json")
    assert (failed_result.returncode, json.loads(failed_result.stdout)["status"]) == (1, "error")
    assert "'lab' cannot be reached" in failed_result.stderr


def test_delete_accepts_names_and_patterns_and_is_atomic(tmp_path):
    tools = [
        {"name": name, "type": "BaseRESTTool", "fields": {"endpoint": URL}}
        for name in ("lab_a", "lab_b", "kept")
    ]
    file = tmp_path / "mesh.json"
    file.write_text(json.dumps({"upstreams": [{"name": "model", "url": URL}], "tools": tools}))
    run_tu("apply", file)

    rejected_result = run_tu("delete", "kept", "modle")
    delete_result = run_tu("delete", "lab_*", "model")

    assert (rejected_result.returncode, "Did you mean 'model'?" in rejected_result.stderr) == (
        1,
        True,
    )
    assert (
        delete_result.stdout
        == "Deleted tool lab_a.\nDeleted tool lab_b.\nDeleted upstream model.\n"
    )
    export_yaml = run_tu("export").stdout
    assert ("kept" in export_yaml, "lab_" in export_yaml, "model" in export_yaml) == (
        True,
        False,
        False,
    )
