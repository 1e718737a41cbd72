import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_config import read_configs
from mesh_config.export import export_yaml
from mesh_config.yaml_loader import parse_yaml
from mesh_config.yaml_types import CONFIG_FILE_TYPES
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind, Record
from mesh_core.limits import MAX_MESSAGE_BYTES

YAML = "upstreams:\n  - name: café\n    url: http://localhost/mcp\n"
JSON = '{\n"mcpServers": {"café": {"url": "http://localhost/mcp"}}\n}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON), ("a.json", "// é\n" + JSON)]
)
def test_windows_encodings_and_line_endings_parse_identically(
    load_config, encoding, newline, name, text
):
    (upstream,) = load_config(text.replace("\n", newline).encode(encoding), name).upstreams
    assert (upstream.name, upstream.urls) == ("café", ("http://localhost/mcp",))


@pytest.mark.parametrize(
    "literal", ["no", "on", "true", "007", "1.10", "1e3", "12:30", "2026-01-02"]
)
def test_yaml_preserves_names_and_secrets_as_strings(load_config, literal):
    bundle = load_config(f"""
        upstreams:
          - {{name: {literal}, command: [run, {literal}],
             env: {{{literal}: {literal}}}, only: [{literal}]}}
        tools:
          - name: {literal}
            fields: {{headers: {{X-Key: {literal}}}}}
    """)
    (upstream,), (tool,) = bundle.upstreams, bundle.tools
    assert (upstream.name, upstream.command, upstream.only) == (
        literal,
        ("run", literal),
        (literal,),
    )
    assert upstream.env == {literal: literal}
    assert tool == {"name": literal, "fields": {"headers": {"X-Key": literal}}}


def test_numeric_password_or_query_value_preserves_digits(load_config):
    (tool,) = load_config("""
        tools:
          - name: a
            settings: {password: 1.10, token: 12e999, timeout: 1.10}
            fields: {params: {version: 1.10, zip: 02139, limit: 5}}
    """).tools
    assert tool["settings"] == {"password": "1.10", "token": "12e999", "timeout": 1.1}
    assert tool["fields"]["params"] == {"version": "1.10", "zip": "02139", "limit": 5}


def test_string_fields_are_not_parsed_as_numbers(load_config):
    bundle = load_config("""
        upstreams:
          - {name: a, command: [run], policy: {rate_limit: {per_second: 2, group: 1.10}}}
        tools:
          - name: b
            aliases: [1.10]
            fields: {param_mapping: {q: 1.10}, pagination_disclosure: {rows_path: [0, rows]},
                     params: {versions: [1.10, 2, True]}}
            parameter: {properties: {name: {maxLength: 5}}, default: {operationId: 5}}
    """)
    (upstream,), (tool,) = bundle.upstreams, bundle.tools
    assert upstream.policy.rate_limit.group == "1.10"
    assert tool["aliases"] == ["1.10"]
    assert tool["fields"] == {
        "param_mapping": {"q": "1.10"},
        "pagination_disclosure": {"rows_path": [0, "rows"]},
        "params": {"versions": ["1.10", 2, True]},
    }
    assert tool["parameter"] == {
        "properties": {"name": {"maxLength": 5}},
        "default": {"operationId": 5},
    }


def test_yaml_server_arguments_are_preserved_as_strings(load_config):
    bundle = load_config("mcpServers: {a: {command: run, args: [1.10, True], env: {N: 1e3}}}")
    (upstream,) = bundle.upstreams
    assert (upstream.command, upstream.env) == (("run", "1.10", "True"), {"N": "1e3"})


def test_openapi_strings_are_preserved_in_referenced_file(load_config, project_directory):
    (project_directory / "item.yaml").write_text("""
        servers: [{url: "https://api.test/{v}", variables: {v: {default: 1.10}}}]
        get:
          operationId: 404
          summary: 2.0
          parameters: [{name: 1, in: query, schema: {type: integer, default: 5}}]
    """)
    (tool,) = load_config(
        "{openapi: 3.0, info: {title: 2.10}, paths: {/a: {$ref: item.yaml}}}"
    ).tools
    assert (tool["name"], tool["description"]) == ("2_10_404", "2.0")
    assert tool["fields"]["endpoint"] == "https://api.test/1.10/a"
    assert tool["parameter"]["properties"] == {"1": {"type": "integer", "default": 5}}


def test_an_operation_id_is_a_string_in_any_section_of_the_document(load_config):
    (tool,) = load_config("""
        openapi: 3.1
        servers: [{url: "https://api.test"}]
        paths: {/a: {$ref: "#/x-paths/a"}}
        x-paths: {a: {get: {operationId: 404}}}
    """).tools
    assert tool["name"] == "api_404"


def test_command_string_is_not_parsed_as_boolean(load_config):
    (upstream,) = load_config("upstreams: [{name: a, command: true}]").upstreams
    assert upstream.command == ("true",)


def test_anchors_and_merge_keys_are_expanded(load_config):
    first_upstream, second_upstream = load_config("""
        x-base: &base {url: "http://localhost/mcp", policy: {timeout: 5}, prefix: ""}
        upstreams:
          - {<<: *base, name: a}
          - {name: b, policy: {retries: 1}, <<: *base}
    """).upstreams
    assert (
        first_upstream.policy.timeout,
        second_upstream.policy.timeout,
        second_upstream.policy.retries,
    ) == (5, None, 1)


def test_aliased_value_is_parsed_as_type_of_target_field(load_config):
    bundle = load_config("""
        x-values: &values {version: 1.10}
        upstreams: [{name: a, command: [run], env: {<<: *values}}]
        tools: [{name: b, fields: {params: *values}, settings: *values}]
    """)
    (upstream,), (tool,) = bundle.upstreams, bundle.tools
    assert upstream.env == tool["fields"]["params"] == {"version": "1.10"}
    assert tool["settings"] == {"version": 1.1}


def build_exponential_aliases(item):
    levels = "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    return f"a0: &a0 {item}\n{levels}"


INVALID_FILES = {
    "duplicate": ("a.yaml", "tools: []\ntools: []", "line 2: The key 'tools' appears twice"),
    "json duplicate": ("a.json", '{"servers": {"a": 1, "a": 2}}', "'a' appears twice"),
    "jsonc duplicate": ("a.json", '{"a": 1, "a": 2,}', "'a' appears twice"),
    "documents": ("a.yaml", "tools: []\n---\nupstreams: []", "several YAML documents"),
    "tag": ("a.yaml", "tools: !!python/name:os.system", "tags"),
    "tab": ("a.yaml", "tools:\n\t- name: a", "line 2: Not valid YAML.*not tabs"),
    "no-break space": ("a.yaml", "a:\xa0b\nc: d", "no-break spaces"),
    "fence": ("a.json", "```json\n{}\n```", "Markdown fence"),
    "template": ("a.yaml", "tools: {{ tools }}", "key must be a string"),
    "aliases": ("a.yaml", build_exponential_aliases("[]"), "Aliases expand"),
    "long aliases": ("a.yaml", build_exponential_aliases("x" * 10_000), "Aliases expand"),
    "alias cycle": ("a.yaml", "a: &a [*a]", "alias"),
    "deep": ("a.yaml", "[" * 200_000, "128 levels"),
    "deep by alias": ("a.yaml", f"a: &a {'[' * 99}{']' * 99}\nb: {'[' * 99}*a", "128 levels"),
    "deep json": ("a.json", "[" * 200_000, "128 levels"),
    "just too deep": ("a.json", "[" * 129 + "]" * 129, "128 levels"),
    "open comments": ("a.json", "/* " * 300_000, "Not valid JSON"),
    "path": ("a.json", '{"a": "C:\\Users"}', "line 1, column 10.*Write each"),
    "after a comment": ("a.json", '// c\n{"args": [1 2]}', "after the key 'args'"),
    "nan": ("a.json", '{"a": NaN}', "NaN"),
    "digits": ("a.json", "1" * 5000, "too many digits"),
    "overflow": ("a.json", '{"a": 1e999}', "too large"),
    "yaml overflow": ("a.yaml", "a: 1e999", "too large"),
    "surrogate": ("a.json", '["\\ud800"]', "Unicode"),
    "quoted number": (
        "a.yaml",
        "upstreams: [{name: a, command: [run], policy: {timeout: '30'}}]",
        "`policy.timeout`. Write a number",
    ),
    "latin-1": ("a.yaml", "name: café".encode("latin-1"), "UTF-8"),
    "json latin-1": ("a.json", '["café"]'.encode("latin-1"), "UTF-8"),
    "empty": ("a.yaml", "# nothing\n", "empty"),
    "prose": ("a.txt", "hello", "Not a config file"),
}


@pytest.mark.parametrize(("name", "content", "cause"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_with_name_and_cause(load_config, name, content, cause):
    with pytest.raises(ConfigError, match=f"{name}: .*{cause}"):
        load_config(content, name)


def test_missing_or_oversized_file_is_rejected(project_directory):
    with pytest.raises(ConfigError, match="Cannot read the file"):
        read_configs([project_directory / "big.json"])
    with (project_directory / "big.json").open("wb") as file:
        file.truncate(MAX_MESSAGE_BYTES + 1)
    with pytest.raises(ConfigError, match="64 MiB"):
        read_configs([project_directory / "big.json"])


@pytest.mark.parametrize(
    "line", ['key: "hunter2', "key: a: hunter2", "key: *hunter2", "k: !hunter2"]
)
def test_a_syntax_error_does_not_quote_the_line(load_config, line):
    with pytest.raises(ConfigError) as exc_info:
        load_config(line)
    assert "hunter2" not in str(exc_info.value)


strings = st.text(st.characters(codec="utf-8"), max_size=6) | st.text(
    "01.e+-_:<~ \nnul", max_size=4
)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
json_values = st.recursive(
    scalars | strings,
    lambda children: st.lists(children) | st.dictionaries(strings, children),
    max_leaves=8,
)


@settings(max_examples=200)
@given(json_values, st.sampled_from(["extra", "params", "password"]))
def test_any_value_round_trips_through_export(value, key):
    tool = {"name": "a", key: value, "fields": {key: {"k": value}}, "settings": {key: value}}
    exported_yaml = export_yaml([Record(Kind.TOOL, "a", jsonio.encode(tool))])
    assert json.dumps(parse_yaml(exported_yaml.encode(), CONFIG_FILE_TYPES)["tools"]) == json.dumps(
        [tool]
    )


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"[]{}:,-?\n '\"#|1a", "&a ", "*a ", "<<", ": ", "---"])))
def test_any_yaml_returns_json_values_or_raises_config_error(tokens):
    try:
        value = parse_yaml("".join(tokens).encode(), CONFIG_FILE_TYPES)
    except ConfigError:
        return
    assert json.loads(json.dumps(value)) == value
