import pytest

from invoker_service.service import InvokerService
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import ChangeSet, Kind
from mesh_core.model.call import Call
from mesh_core.model.principal import ANONYMOUS, LOCAL
from mesh_core.model.tool_names import get_portable_name
from tests.support import records
from tests.support.records import build_caller

URLS = ["http://127.0.0.1:9/mcp"]
REST = {"type": "BaseRESTTool", "fields": {"endpoint": "http://127.0.0.1:9/x"}}


def build_records(upstream, tools, **spec):
    """`tools` maps each name to its description."""
    upstream_record = records.build_upstream_record(upstream, **spec or {"urls": URLS})
    definitions = [{"name": name, "description": text} for name, text in tools.items()]
    return [upstream_record, records.build_record(Kind.MANIFEST, upstream, tools=definitions)]


@pytest.fixture
async def service():
    service = InvokerService()
    yield service
    await service.close()


def apply_records(service, *puts, **options):
    service.apply(ChangeSet(1, puts=puts, **options))


def get_tool_names(tool_list):
    return [config["name"] for config in tool_list.tools]


def test_reset_removes_deleted_tools_and_reuses_the_rest(service):
    retained_records = build_records("a", {"x": ""})
    apply_records(
        service,
        *retained_records,
        *build_records("b", {"x": ""}),
        records.build_tool_record("gene", **REST),
    )
    original_tool = service.snapshot.tools["a_x"]
    apply_records(service, *retained_records, reset=True)
    assert service.snapshot.tools == {"a_x": original_tool}


def test_version_depends_on_tools_and_not_on_their_order(service):
    other_service = InvokerService()
    a, b = build_records("a", {"x": "one"}), build_records("b", {"x": ""})
    apply_records(service, *a, *b)
    apply_records(other_service, *b)
    apply_records(other_service, *a)
    assert service.get_tool_list(LOCAL).version == other_service.get_tool_list(LOCAL).version
    apply_records(other_service, *build_records("a", {"x": "two"}))
    assert service.get_tool_list(LOCAL).version != other_service.get_tool_list(LOCAL).version


def test_name_collision_keeps_one_tool_and_is_reported(service):
    for name in "ba":
        apply_records(service, *build_records(name, {"search": name}, urls=URLS, prefix=""))
    assert service.snapshot.tools["search"].spec.upstream == "a"
    assert "'search' of upstream 'b' is excluded" in service.get_status_snapshot(LOCAL).problems[0]


@pytest.mark.parametrize("key", ["type", "aliases", "required_api_keys", "parameter", "fields"])
def test_invalid_stored_tool_is_reported_without_hiding_the_others(service, key):
    apply_records(
        service,
        records.build_tool_record("odd", **REST | {key: 5}),
        records.build_tool_record("gene", **REST),
    )
    assert get_tool_names(service.get_tool_list(LOCAL)) == ["gene"]
    assert service.snapshot.find_tool("other") is None
    assert key in service.get_status_snapshot(LOCAL).problems[0]


def test_rejected_overlay_changes_nothing(service):
    with pytest.raises(ConfigError, match="timeout"):
        service.update_overlay(
            tools=[{"name": "a", **REST}, {"name": "b", "settings": {"timeout": -1}, **REST}]
        )
    assert service.snapshot.tools == {}


def test_overlay_shadows_stored_tool_until_removed(service):
    apply_records(service, records.build_tool_record("gene", description="stored", **REST))
    service.update_overlay(tools=[{"name": "gene", "description": "own", **REST}])
    assert service.get_tool_list(LOCAL).tools[0]["description"] == "own"
    service.update_overlay(remove=["gene"])
    assert service.get_tool_list(LOCAL).tools[0]["description"] == "stored"


def test_tool_list_omits_connection_settings(service):
    service.update_overlay(tools=[{"name": "gene", "settings": {"api_key": "literal"}, **REST}])
    assert service.get_tool_list(ANONYMOUS).tools[0].keys() == {"name", "type", "category"}


def test_ambiguous_short_name_resolves_to_no_tool(service):
    long_name = "get_associated_targets_by_disease_identifier_number"
    apply_records(service, *build_records("a", {long_name + "1": "", long_name + "2": ""}))
    assert service.snapshot.find_tool("a_get_asso_targ_by_dise_iden_numb") is None
    assert (
        service.snapshot.find_tool(get_portable_name(f"a_{long_name}2")).spec.upstream_name
        == long_name + "2"
    )


async def test_access_patterns_filter_list_search_suggestions_and_calls(service):
    apply_records(
        service,
        *build_records("a", {"read": "gene", "erase": "gene"}),
        *build_records("b", {"read": "gene"}),
    )
    principal = build_caller("k", allow=("a_*",), deny=("*erase",))
    assert (
        get_tool_names(service.get_tool_list(principal))
        == get_tool_names(await service.search("gene", principal))
        == ["a_read"]
    )
    assert service.get_status_snapshot(principal).total_tools == 1
    assert (await service.invoke(Call("a_erase", {}, principal))).reason == "forbidden"
    assert "a_erase" not in (await service.invoke(Call("a_eras", {}, principal))).text


async def test_search_reevaluates_access_for_new_tools_and_changed_api_key(service):
    apply_records(service, *build_records("a", {"read": "gene"}))
    principal = build_caller("k", deny=("*erase",))
    assert get_tool_names(await service.search("gene", principal)) == ["a_read"]
    apply_records(service, *build_records("b", {"erase": "gene", "read": "gene"}))
    assert get_tool_names(await service.search("gene", principal)) == ["a_read", "b_read"]
    assert get_tool_names(await service.search("gene", build_caller("k", deny=("a_*",)))) == [
        "b_erase",
        "b_read",
    ]


async def test_tunnel_agent_tools_are_visible_only_to_api_keys_that_name_it(service):
    apply_records(service, *build_records("gpu", {"fold": "protein"}, owner="lab"))
    wildcard_caller, explicit_caller = (
        build_caller("anyone"),
        build_caller("named", allow=("gpu_*",)),
    )
    assert (
        get_tool_names(service.get_tool_list(wildcard_caller))
        == get_tool_names(await service.search("protein", wildcard_caller))
        == []
    )
    assert (await service.invoke(Call("gpu_fold", {}, wildcard_caller))).reason == "unknown_tool"
    assert get_tool_names(service.get_tool_list(explicit_caller)) == ["gpu_fold"]


async def test_tool_with_unset_api_key_is_hidden_and_error_names_the_variable(service):
    apply_records(
        service, records.build_tool_record("gene", required_api_keys=["UNSET_GENE_KEY"], **REST)
    )
    assert (service.snapshot.tools, service.get_status_snapshot(LOCAL).gated_tools_count) == ({}, 1)
    assert "UNSET_GENE_KEY" in (await service.invoke(Call("gene", {}, LOCAL))).text


@pytest.mark.parametrize("misspelled_name", ["gene_lokup", "gnee_lookup", "GENE_LOOKUP"])
async def test_misspelled_name_returns_a_suggestion_in_a_large_catalog(service, misspelled_name):
    tools = [{"name": f"tool_{n}", **REST} for n in range(500)]
    service.update_overlay(tools=[*tools, {"name": "gene_lookup", **REST}])
    assert (
        "Did you mean 'gene_lookup'"
        in (await service.invoke(Call(misspelled_name, {}, LOCAL))).text
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("translating sequences", "a_translateSequence"),
        ("uniprot", "a_UniProt_get_entry"),
        ("what is the weather", "a_forecast"),
        ('"forecast* OR (NEAR', "a_forecast"),
    ],
)
async def test_search_stems_words_and_splits_names(service, query, expected):
    tools = {
        "translateSequence": "Turns DNA into protein.",
        "UniProt_get_entry": "The entry of a protein, and its sequence.",
        "forecast": "Tomorrow's weather.",
    }
    apply_records(service, *build_records("a", tools))
    assert get_tool_names(await service.search(query, LOCAL))[0] == expected


async def test_search_paginates_filters_and_reflects_changes(service):
    apply_records(
        service,
        *build_records("a", dict.fromkeys("xyz", "gene")),
        *build_records("b", {"x": "gene"}),
    )
    page = await service.search("gene", LOCAL, limit=2, offset=1, categories=["a"])
    assert (page.total, get_tool_names(page)) == (3, ["a_y", "a_z"])
    apply_records(service, *build_records("a", {"x": "protein"}))
    assert get_tool_names(await service.search("gene", LOCAL)) == ["b_x"]
    assert (await service.search("?!", LOCAL)).total == 0
