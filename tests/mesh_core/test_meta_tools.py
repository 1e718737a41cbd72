import jsonschema_rs
import pytest

from mesh_core import meta_tools
from mesh_core.errors import ConfigError, NotFoundError
from mesh_core.model.tool_names import abbreviate_name, get_portable_name

LONG_NAME = "OpenTargets_get_associated_targets_by_disease_efoId"
TOOLS = [
    {"name": "gene_get", "category": "genes", "description": "Gets a gene. " + "More. " * 30},
    {"name": "gene_search", "category": "genes", "type": "REST", "settings": {"key": "secret"}},
    {"name": LONG_NAME, "category": "targets", "parameter": {"type": "object"}},
]


def run_meta_tool(name, tools=TOOLS, **arguments):
    return meta_tools.parse_call(name, arguments).run(tools)


def test_paginating_with_next_offset_returns_every_tool_once():
    names, offset = [], 0
    while offset is not None:
        result = run_meta_tool("list_tools", limit=2, offset=offset)
        names += result["tools"]
        offset = result["next_offset"]
        assert result["has_more"] is (offset is not None)
    assert names == [tool["name"] for tool in TOOLS]


def test_each_list_mode_returns_its_format():
    assert run_meta_tool("list_tools", mode="categories") == {
        "total_categories": 2,
        "total_tools": 3,
        "categories": {"genes": 2, "targets": 1},
    }
    grouped_result = run_meta_tool("list_tools", mode="by_category", limit=1)
    assert grouped_result["tools_by_category"] == {"genes": ["gene_get"], "targets": [LONG_NAME]}
    assert grouped_result["has_more"]
    assert run_meta_tool("list_tools", mode="basic", brief=True, limit=1)["tools"] == [
        {"name": "gene_get", "description": "Gets a gene."}
    ]
    assert run_meta_tool("list_tools", mode="summary", categories=["targets"])["tools"] == [
        {"name": LONG_NAME, "description": "", "type": "Unknown", "has_parameters": True}
    ]


def test_connection_settings_are_never_exposed():
    custom_result = run_meta_tool("list_tools", mode="custom", fields="name, settings")

    assert custom_result["unknown_fields"] == ["settings"]
    assert "secret" not in repr(
        [custom_result, run_meta_tool("get_tool_info", tool_names="gene_search")]
    )


def test_grep_text_ignores_case_and_regex_does_not():
    def grep_names(**arguments):
        return [tool["name"] for tool in run_meta_tool("grep_tools", **arguments)["tools"]]

    assert grep_names(pattern="GENE_") == ["gene_get", "gene_search"]
    assert grep_names(pattern="rest", field="type") == ["gene_search"]
    assert grep_names(pattern="^GENE", search_mode="regex") == []
    assert grep_names(pattern="(?i)^GENE.*t$", search_mode="regex") == ["gene_get"]


def test_regex_has_no_catastrophic_backtracking():
    tools = [{"name": "a" * 5000 + "!"}]

    assert (
        run_meta_tool("grep_tools", tools, pattern="(a+)+$", search_mode="regex")["total_matches"]
        == 0
    )


def test_get_tool_info_accepts_aliases_and_reports_unknown_names():
    for name in (LONG_NAME, abbreviate_name(LONG_NAME), get_portable_name(LONG_NAME)):
        assert run_meta_tool("get_tool_info", tool_names=name)["name"] == LONG_NAME
    result = run_meta_tool(
        "get_tool_info", tool_names=["gene_get", "nope"], detail_level="description"
    )
    assert (result["total_requested"], result["total_found"]) == (2, 1)
    assert result["tools"][1] == {"name": "nope", "error": "not found"}
    with pytest.raises(NotFoundError, match="gene_get"):
        run_meta_tool("get_tool_info", tool_names="gene_gte")


@pytest.mark.parametrize(
    ("name", "arguments", "expected_message"),
    [
        ("list_tools", {"mode": "all"}, "mode"),
        ("list_tools", {"mode": "custom"}, "fields"),
        ("list_tools", {"offset": -1}, "offset"),
        ("grep_tools", {}, "pattern"),
        ("grep_tools", {"pattern": r"(a)\1", "search_mode": "regex"}, "back-reference"),
        ("grep_tools", {"pattern": "(a{999}){999}", "search_mode": "regex"}, "regex"),
    ],
)
def test_invalid_argument_is_reported(name, arguments, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        run_meta_tool(name, **arguments)


def test_numeric_strings_and_nulls_are_accepted():
    assert run_meta_tool("list_tools", limit="1", categories=None)["tools"] == ["gene_get"]


def test_meta_tool_schemas_are_valid_and_contain_no_references():
    for config in meta_tools.get_configs():
        assert jsonschema_rs.meta.is_valid(config["parameter"])
        assert "$ref" not in repr(config)


def test_ambiguous_short_name_is_not_found():
    tools = [
        {"name": f"Genes_{'annotation_' * 5}{suffix}"} for suffix in ("record", "recombination")
    ]
    (short_name,) = {abbreviate_name(tool["name"]) for tool in tools}
    assert meta_tools.GetToolInfo(short_name).run(tools[:1])["name"] == tools[0]["name"]
    with pytest.raises(NotFoundError):
        meta_tools.GetToolInfo(short_name).run(tools)
