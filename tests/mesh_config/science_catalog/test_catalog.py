"""Tests `tu catalog`, with ToolUniverse 1.5.7 in a loopback-only network namespace."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import find_program, run_tu
from tests.support.reference_install import REFERENCE_DIRECTORY
from tooluniverse import ResultWarning, ToolUniverse

OFFLINE_TOOLS = [
    *("DNA_reverse_complement", "DNA_find_orfs", "DNA_translate_sequence", "DNA_virtual_digest"),
    *("DNA_primer_design", "DNA_crispr_guide_design", "Sequence_dn_ds", "Sequence_stats"),
    *("ClinicalCalc_MELD_Na", "ClinicalCalc_ASCVD_risk", "ClinicalCalc_CHA2DS2_VASc"),
    *("DrugSynergy_calculate_bliss", "Survival_kaplan_meier", "NCA_compute_parameters"),
    *("ProtParam_calculate", "EquilibriumSolver_calculate", "EnzymeKinetics_calculate"),
    *("Statistics_test", "PopGen_hwe_test", "Epidemiology_nnt", "DegreesOfUnsaturation_calculate"),
]
REFERENCE_SCRIPT = """
import json, sys
from tooluniverse import ToolUniverse
tu = ToolUniverse()
tu.load_tools()
calls = [{"name": n, "arguments": tu.all_tool_dict[n]["test_examples"][0]} for n in sys.argv[2:]]
results = [(call, tu.run(json.dumps(call))) for call in calls]
json.dump({"results": results, "tools": tu.all_tool_dict}, open(sys.argv[1], "w"))
"""


def create_isolated_python(directory, *prelude):
    """Returns a wrapper for the reference interpreter that has no network and counts its starts."""
    python = REFERENCE_DIRECTORY / "bin/python"
    if not python.exists():
        pytest.skip("ToolUniverse 1.5.7 is not installed")
    shell_script = f'{find_program("ip")} link set lo up && exec "$@"'
    command = [find_program("unshare"), "-rn", "sh", "-c", shell_script, "sh", python, *prelude]
    path = directory / "python"
    path.write_text(f'#!/bin/sh\necho >> "$0.starts"\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


def count_starts(python):
    return len(Path(f"{python}.starts").read_text())


def run_tu_checked(*arguments):
    process = run_tu(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_tool(universe, name, **arguments):
    return universe.run({"name": name, "arguments": arguments})


@pytest.fixture
def universe():
    with ToolUniverse() as universe:
        yield universe


def test_uninstalled_catalog_tool_error_includes_install_command(universe):
    assert (
        "tu catalog install" in run_tool(universe, "DNA_reverse_complement", sequence="A")["error"]
    )


def test_python_without_tooluniverse_is_rejected_and_nothing_is_stored(home):
    process = run_tu("catalog", "install", "--python", sys.executable)

    assert process.returncode == 1
    assert "does not have the original tooluniverse 1.5.7" in process.stderr
    assert "Traceback" not in process.stderr
    assert "catalog" not in run_tu_checked("export")
    assert not (home / "catalog/worker.py").exists()


def test_other_upstream_named_catalog_is_not_modified(tmp_path):
    config = tmp_path / "mesh.yaml"
    config.write_text("upstreams: [{name: catalog, url: 'http://127.0.0.1:1/mcp'}]")
    run_tu_checked("apply", config)

    for command in ("install", "remove"):
        assert "Another upstream is named 'catalog'" in run_tu("catalog", command).stderr


@pytest.mark.slow
def test_failed_download_is_reported_and_nothing_is_stored():
    process = run_tu("catalog", "install", env={"PIP_NO_INDEX": "1"})

    assert process.returncode == 1
    assert "No matching distribution found for tooluniverse==1.5.7" in process.stderr
    assert "catalog" not in run_tu_checked("export")
    assert "Removed" in run_tu_checked("catalog", "remove")


@pytest.mark.slow
def test_tool_list_and_results_match_reference(tmp_path, home):
    python, output_path = create_isolated_python(tmp_path), tmp_path / "original.json"
    subprocess.run(
        [python, "-I", "-c", REFERENCE_SCRIPT, output_path, *OFFLINE_TOOLS],
        env={"HOME": str(tmp_path / "scratch")},
        cwd=tmp_path,
        check=True,
    )
    reference = json.loads(output_path.read_text())
    run_tu_checked("catalog", "install", "--python", python)

    assert "DNA_reverse_complement" in run_tu_checked(
        "find", "reverse complement of a DNA sequence"
    )
    with ToolUniverse() as universe:
        universe.load_tools()
        tools = universe.all_tool_dict
        assert count_starts(python) == 2
        assert reference["tools"].keys() - tools.keys() == {
            *("list_tools", "grep_tools", "get_tool_info", "execute_tool", "ToolDiscover"),
            *("python_code_executor", "python_script_runner"),
            *("download_file", "download_binary_file", "convert_to_markdown"),
            *("advanced_literature_search_agent", "open_deep_research_agent"),
        }
        for name in reference["tools"].keys() & tools.keys():
            for key in ("description", "parameter", "category"):
                assert tools[name][key] == reference["tools"][name][key]
        for call, expected_result in reference["results"]:
            assert "error" not in expected_result
            assert json.dumps(universe.run(call)) == json.dumps(expected_result)
        assert count_starts(python) == 3
    with ToolUniverse() as universe:
        universe.load_tools(categories=["uniprot"])
        uniprot_names = {name for name, tool in tools.items() if tool["category"] == "uniprot"}
        assert set(universe.list_tools()) == uniprot_names != set()


@pytest.mark.slow
def test_reinstall_preserves_settings_and_remove_deletes_catalog(tmp_path, home):
    python, config = create_isolated_python(tmp_path), tmp_path / "mesh.yaml"
    run_tu_checked("catalog", "install", "--python", python)
    assert "--allow-code-execution" in run_tu("run", "python_code_executor", "code=1").stderr
    config.write_text(
        run_tu_checked("export").replace("shared: true", "shared: true\n  idle_timeout: 77")
    )
    run_tu_checked("apply", config)

    run_tu_checked("catalog", "install", "--python", python, "--allow-code-execution")

    assert "idle_timeout: 77" in run_tu_checked("export")
    assert "python_code_executor" in run_tu_checked("grep", "python_code")
    run_tu_checked("catalog", "remove")
    assert "catalog" not in run_tu_checked("export")
    assert not (home / "catalog").exists()
    assert "not installed" in run_tu_checked("catalog", "remove")


@pytest.fixture(scope="module")
def faulty_catalog_home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faulty_catalog")
    python = create_isolated_python(directory, "-I", Path(__file__).with_name("faulty_tools.py"))
    env = {"HOME": str(directory / "user"), "TOOLUNIVERSE_HOME": str(directory / "home")}
    process = run_tu("catalog", "install", "--python", python, env=env)
    assert process.returncode == 0, process.stderr
    return directory / "home"


@pytest.mark.slow
class TestFaultyTools:
    @pytest.fixture
    def universe(self, faulty_catalog_home, monkeypatch):
        monkeypatch.setenv("TOOLUNIVERSE_HOME", str(faulty_catalog_home))
        with ToolUniverse() as universe:
            universe.load_tools()
            yield universe

    def test_errors_are_classified_by_type_and_status_not_message(self, universe):
        details = run_tool(universe, "raise_error")["error_details"]
        assert (details["type"], details["retriable"]) == ("ToolServerError", False)
        assert "run 1:" in details["message"]

        error_types = {
            429: "RateLimit",
            401: "Auth",
            503: "Unavailable",
            0: "Unavailable",
            404: "Server",
        }
        for library in ("requests", "urllib"):
            for status, kind in error_types.items():
                error = run_tool(universe, "fetch_url", status=status, library=library)
                assert (error["error"], error["hint"]) == ("Request failed.", "own")
                assert error["error_details"]["type"] == f"Tool{kind}Error"

    def test_an_outage_opens_the_breaker_of_one_category(self, universe):
        # Neither tool reaches the threshold of 10 alone.
        for _ in range(5):
            run_tool(universe, "fetch_url")
            run_tool(universe, "fetch_sibling_url")

        # The deadline is shorter than the cooldown, so the call does not wait for it.
        call = {"name": "fetch_sibling_url", "arguments": {}}
        details = universe.run_one_function(call, timeout=0.3)["error_details"]["details"]
        assert details["reason"] == "circuit_open"
        assert run_tool(universe, "return_value", kind="text") == "123"

    def test_calls_that_print_run_concurrently_and_results_are_complete(self, universe):
        calls = [{"name": "wait_at_barrier", "arguments": {}}] * 5
        assert sorted(universe.run(calls, max_workers=5)) == [0, 1, 2, 3, 4]

        assert run_tool(universe, "return_value", kind="long") == "é" * 500_000

    def test_a_replaced_value_is_reported(self, universe):
        with pytest.warns(ResultWarning, match=r"NaN was replaced with null at \$\[1\]"):
            assert run_tool(universe, "return_value", kind="array") == [1.5, None]
        with pytest.warns(
            ResultWarning, match=r"range was replaced with its string form at \$.span"
        ):
            assert run_tool(universe, "return_value", kind="object") == {"span": "range(0, 3)"}

    def test_table_with_error_column_is_not_a_failure(self, universe):
        assert [row["mean"] for row in run_tool(universe, "return_value", kind="table")] == [
            1.0,
            2.0,
        ]
        assert run_tool(universe, "return_value", kind="sentinel")["success"] is False

    def test_api_key_set_later_is_used_and_redacted_from_errors(self, universe, monkeypatch):
        assert run_tool(universe, "return_value", kind="text") == "123"
        assert "PLANTED_KEY" in run_tool(universe, "use_api_key")["error"]

        monkeypatch.setenv("PLANTED_KEY", "marker-secret")
        universe.load_tools()

        assert run_tool(universe, "use_api_key") == len("marker-secret")
        assert run_tool(universe, "use_api_key", should_leak_key=True)["error"] == "bad ?key=***"

    def test_no_code_runs_from_the_working_directory(self, universe, tmp_path, monkeypatch):
        marker = tmp_path / "ran"
        (tmp_path / ".tooluniverse/tools").mkdir(parents=True)
        for name in (".tooluniverse/tools/my_tool.py", "json.py"):
            (tmp_path / name).write_text(f"open({str(marker)!r}, 'w')")
        monkeypatch.chdir(tmp_path)

        assert run_tool(universe, "return_value", kind="text") == "123"
        assert not marker.exists()
