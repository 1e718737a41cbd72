import json
import os

import pytest

from tests.support.sdk import (
    add_tool,
    build_call,
    build_schema,
    get_error_reason,
    run_script,
    write_file,
)
from tooluniverse import BaseTool, ToolUniverse, register_tool, remote_tool
from tooluniverse.authoring.tool_discovery import load_python_files
from tooluniverse.exceptions import ConfigError

FUNCTION_SOURCE = """
    from tooluniverse import remote_tool

    @remote_tool
    def {name}():
        return {value!r}
"""
CLASS_SOURCE = """
    from tooluniverse import BaseTool, register_tool

    @register_tool("Greeter")
    class Greeter(BaseTool):
        def run(self, arguments):
            return self.config["greeting"]
"""


def write_function_file(path, name, value="ran"):
    return write_file(path, FUNCTION_SOURCE.format(name=name, value=value))


def build_greeter_config(name):
    return {"name": name, "type": "Greeter", "greeting": f"hello from {name}"}


@pytest.fixture
def files(tmp_path):
    """Two categories of tools whose types are registered without a config."""

    class NameEcho(BaseTool):
        def run(self, arguments):
            return self.config["name"]

    register_tool("Fast")(NameEcho)
    register_tool("Slow")(NameEcho)
    genes = [{"name": "gene_a", "type": "Fast"}, {"tool_name": "gene_b", "type": "Slow"}]
    drug = {"name": "drug", "type": "Fast", "description": "Finds a drug by its name."}
    drug["parameter"] = build_schema("name", name="string", ids={"type": ["array", "null"]})
    return {
        "genes": write_file(tmp_path / "a.json", genes),
        "drugs": write_file(tmp_path / "b.json", drug),
    }


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, {"gene_a", "gene_b", "drug", "own"}),
        ({"categories": ["drugs"]}, {"drug", "own"}),
        ({"tool_type": ["drugs"]}, {"drug", "own"}),
        ({"exclude_categories": ["drugs"]}, {"gene_a", "gene_b", "own"}),
        ({"include_tools": ["gene_b"]}, {"gene_b"}),
        ({"exclude_tools": ["gene_b", "own"]}, {"gene_a", "drug"}),
        ({"include_tool_types": ["Slow"]}, {"gene_b"}),
        ({"exclude_tool_types": ["Fast"]}, {"gene_b", "own"}),
    ],
)
def test_filters_determine_which_tools_are_listed_and_callable(files, filters, expected):
    remote_tool(name="own")(lambda: "own")
    universe = ToolUniverse(tool_files=files)
    assert universe.load_tools(**filters) is None
    assert set(universe.list_tools()) == expected
    for name in ("gene_a", "gene_b", "own"):
        result = universe.run(build_call(name))
        assert result == name if name in expected else get_error_reason(result) == "unknown_tool"


def test_loading_adds_excluding_removes_and_clearing_resets(universe, files, tmp_path):
    assert universe.all_tools == []
    universe.load_tools(tool_config_files=files, categories=["drugs"])
    universe.load_tools(tools_file=write_file(tmp_path / "names.txt", "# comment\n\n gene_a \n"))
    assert set(universe.all_tool_dict) == {"drug", "gene_a"}
    assert universe.all_tool_dict["drug"]["category"] == "drugs"
    universe.load_tools(exclude_tools=["drug"])
    assert set(universe.all_tool_dict) == {"gene_a", "gene_b"}
    assert get_error_reason(universe.run(build_call("drug", name="x"))) == "unknown_tool"
    assert universe.find_tools("drug") == []
    universe.clear_tools()
    assert universe.list_tools() == []
    assert universe.run(build_call("drug", name="x")) == "drug"


def test_cleared_tool_no_longer_matches_an_exclusion(universe, tmp_path, caplog):
    source = "from tooluniverse import remote_tool; remote_tool(name='cleared')(lambda: 1)"
    path = write_file(tmp_path / "cleared_tools.py", source)
    universe.load_tools(python_files=[path], exclude_tools=["cleared"])
    assert not caplog.text
    universe.clear_tools()
    universe.load_tools(exclude_tools=["cleared"])
    assert "exclude_tools names 'cleared', which matches no tool" in caplog.text


def test_wrong_types_raise_and_unknown_names_warn(universe, files, caplog):
    with pytest.raises(TypeError, match=r"like \['genes'\]"):
        universe.load_tools(categories="genes")
    with pytest.raises(TypeError, match="must map categories"):
        universe.load_tools(tool_config_files=["a.json"])
    with pytest.raises(TypeError, match="Did you mean 'workspace'"):
        ToolUniverse(workspce=".")
    universe.load_tools(["gens"], tool_config_files=files | {"missing": "absent.json"})
    assert "Did you mean 'genes'" in caplog.text
    assert "absent.json" in caplog.text


def test_malformed_explicit_file_raises_and_is_not_reloaded(universe, tmp_path):
    with pytest.raises(ConfigError, match=r"bad\.json"):
        universe.load_tools(tool_config_files={"bad": write_file(tmp_path / "bad.json", "[{")})
    universe.load_tools()
    assert universe.list_tools() == []


def test_tools_are_discovered_in_the_data_directory_and_workspace(home, tmp_path):
    write_file(home / "tools/greeter_tool.py", CLASS_SOURCE)
    write_file(home / "tools/greetings.json", [build_greeter_config("at_home")])
    write_file(home / "tools/remote_tools/more.json", build_greeter_config("nested"))
    write_function_file(home / "tools/script.py", "not_a_tool_file")
    write_function_file(tmp_path / "lab/tools/assay_tool.py", "assay")
    write_file(tmp_path / "lab/data/greetings.json", [build_greeter_config("at_work")])
    universe = ToolUniverse(workspace=tmp_path / "lab")
    assert set(universe.list_tools()) == {"at_home", "nested", "assay", "at_work"}
    assert universe.run(build_call("nested")) == "hello from nested"
    assert set(ToolUniverse().list_tools()) == {"at_home", "nested"}
    assert ToolUniverse(load_workspace=False).list_tools() == []


def test_working_directory_is_not_loaded_implicitly(tmp_path, monkeypatch):
    for directory in (".", "tools", ".tooluniverse", ".tooluniverse/tools"):
        write_function_file(tmp_path / "cwd" / directory / "planted_tool.py", "planted")
        write_file(tmp_path / "cwd" / directory / ".env", "PLANTED=1")
    monkeypatch.chdir(tmp_path / "cwd")
    assert ToolUniverse().list_tools() == []
    assert "PLANTED" not in os.environ


def test_dotenv_files_set_only_unset_environment_variables(home, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"FIRST": "shell"})
    write_file(tmp_path / "lab/.env", "FIRST=lab\nSECOND=lab")
    write_file(home / ".env", "SECOND=home\nTHIRD=home")
    ToolUniverse(workspace=tmp_path / "lab")
    assert [os.environ[name] for name in ("FIRST", "SECOND", "THIRD")] == ["shell", "lab", "home"]


def test_invalid_file_or_config_is_reported_and_other_tools_load(universe, home, caplog):
    write_file(home / "tools/greeter_tool.py", CLASS_SOURCE)
    write_file(home / "tools/broken_tool.py", "\nimport a_missing_package")
    write_file(home / "tools/truncated.json", "[{")
    invalid_config = build_greeter_config("bad_timeout") | {"settings": {"timeout": -1}}
    write_file(
        home / "tools/all.json",
        [build_greeter_config("good"), {"name": "typo", "type": "Greter"}, invalid_config],
    )
    assert universe.list_tools() == ["good"]
    health = universe.get_tool_health()
    expected = {"broken_tool.py", "truncated.json", "typo", "bad_timeout"}
    assert set(health["unavailable_list"]) == expected
    assert "broken_tool.py, line 2: ModuleNotFoundError" in caplog.text
    assert "Did you mean 'Greeter'" in universe.run(build_call("typo"))["error"]


def test_installed_package_exposes_tools_through_its_entry_point(tmp_path):
    site_packages = tmp_path / "site"
    write_file(site_packages / "lab_pack/__init__.py", "")
    write_file(site_packages / "lab_pack/greeter.py", CLASS_SOURCE)
    write_file(
        site_packages / "lab_pack/data/remote_tools/tools.json", [build_greeter_config("packaged")]
    )
    write_file(site_packages / "lab_pack-1.dist-info/METADATA", "Name: lab-pack\nVersion: 1\n")
    write_file(
        site_packages / "lab_pack-1.dist-info/entry_points.txt",
        "[tooluniverse.plugins]\nlab = lab_pack",
    )
    program = "import tooluniverse; print(tooluniverse.ToolUniverse().tools.packaged())"
    assert (
        run_script(tmp_path, program, {"PYTHONPATH": str(site_packages)}) == "hello from packaged\n"
    )


def test_a_file_with_a_hyphen_in_its_name_can_use_a_process_pool(home, tmp_path):
    source = """
        from concurrent.futures import ProcessPoolExecutor
        from tooluniverse import remote_tool

        def compute_square(n):
            return n * n

        @remote_tool
        def compute_squares():
            with ProcessPoolExecutor(1) as pool:
                return list(pool.map(compute_square, [2, 3]))
    """
    write_file(home / "tools/my-sums_tool.py", source)
    program = """
        import tooluniverse
        if __name__ == "__main__":
            print(tooluniverse.ToolUniverse().tools.compute_squares())
    """
    assert run_script(tmp_path, program) == "[4, 9]\n"


def test_a_hint_may_name_a_lazy_import_that_is_not_installed(universe, tmp_path):
    source = """
        from tooluniverse import remote_tool
        lazy from not_installed import Frame

        @remote_tool
        def get_head(rows: int, of: Frame | None = None):
            return rows
    """
    universe.load_tools(python_files=[write_file(tmp_path / "frames.py", source)])
    assert universe.tools.get_head(rows=2) == 2
    assert get_error_reason(universe.tools.get_head(rows="many")) == "invalid_arguments"


def test_an_edited_file_is_loaded_again(universe, tmp_path):
    for value in ("old", "newer"):
        universe.load_tools(
            python_files=[write_function_file(tmp_path / "edited.py", "get_value", value)]
        )
        assert universe.tools.get_value() == value


def test_tool_file_can_call_its_own_tool_during_import(home, tmp_path):
    usage = "    import tooluniverse\n    print(tooluniverse.ToolUniverse().tools.quick())"
    path = write_file(
        home / "tools/quick_tool.py", FUNCTION_SOURCE.format(name="quick", value="ran") + usage
    )
    script_program = f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    assert run_script(tmp_path, script_program) == "ran\n"
    program = f"""
        import tooluniverse
        tooluniverse.ToolUniverse().load_tools()
        with open({str(path)!r}, "a") as file:
            file.write(" # edited")
        print(tooluniverse.ToolUniverse().list_tools())
    """
    assert run_script(tmp_path, program) == "ran\nran\n['quick']\n"


def test_a_tool_declared_after_loading_is_found_by_its_first_call(universe):
    universe.load_tools()
    remote_tool(name="run_late")(lambda: "late")
    assert universe.run(build_call("run_late")) == "late"


def test_file_can_import_sibling_modules_and_have_any_name(tmp_path):
    write_function_file(tmp_path / "sibling_of_json.py", "imported")
    write_file(tmp_path / "json.py", "import json, sibling_of_json\njson.dumps(1)")
    write_function_file(tmp_path / "my model.v2.py", "predict")
    tools = load_python_files([tmp_path / "json.py", tmp_path / "my model.v2.py"])
    assert [tool.config["name"] for tool in tools] == ["imported", "predict"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "second.py does not exist"),
        ("x = 1", "declares no tool"),
        ("\ndef f(:", "line 2: SyntaxError"),
        ("raise SystemExit(3)", "line 1: SystemExit"),
        (FUNCTION_SOURCE.format(name="duplicate", value=2), "duplicate tool name 'duplicate'"),
    ],
)
def test_unloadable_file_raises_config_error_with_its_cause(tmp_path, code, message):
    second_path = (
        tmp_path / "second.py" if code is None else write_file(tmp_path / "second.py", code)
    )
    with pytest.raises(ConfigError, match=message):
        load_python_files([write_function_file(tmp_path / "first.py", "duplicate"), second_path])


def test_specifications_have_three_formats(files):
    universe = ToolUniverse(files)
    properties = universe.tool_specification("drug")["parameter"]["properties"]
    assert [subschema["required"] for subschema in properties.values()] == [True, False]
    assert "required" not in universe.all_tool_dict["drug"]["parameter"]["properties"]["name"]
    prompt = universe.tool_specification("drug", return_prompt=True)
    assert prompt.keys() == {"name", "description", "parameter"}
    [openai] = universe.get_tool_specification_by_names(["drug", "absent"], format="openai")
    assert openai.keys() == {"name", "description", "parameters"}
    ids = openai["parameters"]["properties"]["ids"]
    assert ids == {"anyOf": [{"type": "array", "items": {}}, {"type": "null"}]}
    assert universe.tool_specification("absent") is None


def test_a_specification_can_be_registered_again(files):
    universe = ToolUniverse(files)
    add_tool(universe, lambda *_: "copy", **universe.tool_specification("drug") | {"name": "copy"})
    assert universe.tools.copy(name="aspirin") == "copy"
    assert get_error_reason(universe.tools.copy()) == "invalid_arguments"


def test_tools_can_be_inspected(files):
    universe = ToolUniverse(files, keep_default_tools=False)
    assert universe.get_tool_types() == ["drugs", "genes"]
    assert universe.get_available_tools(["Slow", "drugs"]) == ["drug", "gene_b"]
    assert universe.get_required_parameters("drug") == ["name"]
    assert [tool["name"] for tool in universe.find_tools_by_pattern("^GENE_[b]")] == ["gene_b"]
    assert len(universe.find_tools_by_pattern("finds", search_in="description")) == 1
    assert universe.list_built_in_tools()["categories"]["genes"]["count"] == 2
    assert universe.list_built_in_tools("list_name") == ["drug", "gene_a", "gene_b"]
    assert universe.find_tools("finding drugs")[0]["name"] == "drug"
    assert universe.search_tools("gene", limit=1).total == 2
    assert universe.status()["categories"] == {"drugs": 1, "genes": 2}


def test_later_config_overrides_a_duplicate_name_in_the_same_file(universe, tmp_path, caplog):
    config = {"name": "gene", "type": "BaseRESTTool", "fields": {"endpoint": "http://127.0.0.1/"}}
    file = tmp_path / "twice.json"
    file.write_text(json.dumps([config | {"description": text} for text in ("old", "new")]))
    universe.load_tools(tool_config_files={"mine": file})
    assert [tool["description"] for tool in universe.all_tools] == ["new"]
    assert "Two tools are named 'gene'" in caplog.text
