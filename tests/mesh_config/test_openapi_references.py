import json
import os

import jsonschema_rs
import pytest

from mesh_config.apply import apply_bundle
from mesh_core.errors import ConfigError
from tests.support.recorder import Recorder
from tooluniverse import ToolUniverse

HEADER = """
openapi: 3.0.3
info: {title: cloud, version: "1"}
servers: [{url: "https://api.test"}]
"""
SPLIT_DOCUMENT = {
    "openapi.yaml": """
openapi: 3.0.3
info: {$ref: info.yaml}
servers: {$ref: "info.yaml#/x-servers"}
paths: {$ref: paths/index.yaml}
components:
  securitySchemes: {$ref: security.json}
  schemas: {$ref: schemas/index.yaml}
x-tag: {name: wrong, in: query}
""",
    "info.yaml": "{title: cloud, version: '1', x-servers: [{url: /v2}]}",
    "security.json": '{"key": {"type": "apiKey", "in": "header", "name": "Token"}}',
    "paths/index.yaml": "/machines: {$ref: machines.yaml}",
    "paths/machines.yaml": """
delete: {$ref: "operations/delete%20by%20tag.yaml"}
post: {$ref: "operations/chain.yaml#/first"}
""",
    "paths/operations/delete by tag.yaml": """
operationId: delete
description: {$ref: "#/x-description"}
security: [{key: []}]
parameters: [{$ref: "#/x-tag"}, {name: token, in: query, schema: {type: string}}]
x-description: Deletes by tag.
x-tag: {name: tag, in: query, required: true, schema: {$ref: ../../schemas/tag.yaml}}
""",
    "paths/operations/chain.yaml": """
first: {$ref: "#/second"}
second:
  operationId: create
  parameters: {$ref: "#/parameters"}
  requestBody: {required: true, content: {application/json: {$ref: "#/media"}}}
parameters: [{name: dry_run, in: query, schema: {type: boolean}}]
media: {schema: {$ref: "../../openapi.yaml#/components/schemas/Machine"}}
""",
    "schemas/index.yaml": "Machine: {$ref: machine.yaml}",
    "schemas/machine.yaml": "{type: object, required: [tags], properties: {$ref: fields.yaml}}",
    "schemas/fields.yaml": """
tags: {type: array, items: {$ref: tag.yaml}}
numbers: {type: array, items: {$ref: numeric/tag.yaml}}
parent: {allOf: [{$ref: ./machine.yaml}], example: {$ref: unread.yaml}}
""",
    "schemas/tag.yaml": "{type: string, enum: {$ref: '#/x-values'}, x-values: [web, db]}",
    "schemas/numeric/tag.yaml": "{$ref: '#number', $defs: {n: {$anchor: number, type: integer}}}",
}


@pytest.fixture
def write_files(project_directory):
    def write_files(files):
        for name, text in files.items():
            (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (project_directory / name).write_text(text)

    return write_files


def build_document(reference):
    return HEADER + "paths: " + json.dumps({"/machines": {"delete": {"$ref": reference}}})


async def test_a_split_document_sends_the_requests_that_it_describes(
    load_config, write_files, registry, monkeypatch
):
    monkeypatch.setenv("OPENAPI_CLOUD_KEY", "k1")
    write_files({f"api/{name}": text for name, text in SPLIT_DOCUMENT.items()})
    with Recorder() as api:
        bundle = load_config(f"openapi: [{{file: api/openapi.yaml, server: '{api.url}'}}]")
        await apply_bundle(registry, bundle, remote=False)
        with ToolUniverse() as tu:

            async def get_status(name, **arguments):
                call = {"name": f"cloud_{name}", "arguments": arguments}
                return (await tu.run_one_function_async(call))["status"]

            assert await get_status("delete") == "error"
            assert await get_status("delete", tag="other") == "error"
            assert await get_status("create", tags=["web"], parent={"tags": ["other"]}) == "error"
            assert await get_status("create", tags=["web"], numbers=["web"]) == "error"
            assert await get_status("delete", tag="web", token="t") == "success"
            assert await get_status("create", tags=["db"], numbers=[1], dry_run=True) == "success"
    assert [(request.method, request.target, request.body) for request in api.requests] == [
        ("DELETE", "/v2/machines?tag=web&token=t", b""),
        ("POST", "/v2/machines?dry_run=true", b'{"tags":["db"],"numbers":[1]}'),
    ]
    assert api.requests[0].headers["Token"] == "k1"
    assert bundle.tools[1]["description"] == "Deletes by tag."
    assert jsonschema_rs.validator_for(bundle.tools[0]["parameter"]).is_valid({"tags": ["db"]})


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing.yaml", "not a regular file"),
        ("nested", "not a regular file"),
        ("x" * 5000, "not a regular file"),
        ("../outside.yaml", "is outside"),
        ("nested/%2e%2e/%2e%2e/outside.yaml", "is outside"),
        ("../project-copy/operation.yaml", "is outside"),
        ("link.yaml", "is outside"),
        ("parent/outside.yaml", "is outside"),
        ("{parent}/outside.yaml", "is outside"),
        ("file://{parent}/outside.yaml", "URLs are not fetched"),
        ("http://127.0.0.1:1/operation.yaml", "URLs are not fetched"),
        ("//127.0.0.1/operation.yaml", "URLs are not fetched"),
        ("empty.yaml", "has no target"),
        ("wrapped.yaml#/missing", "has no target"),
        ("#", "has no target"),
        ("wrapped.yaml", "is not an operation"),
        ("item.yaml", "is not an operation"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_reference_is_rejected_and_named_in_error(
    load_config, write_files, project_directory, reference, message
):
    operation = "operationId: delete"
    write_files({"../outside.yaml": operation, "../project-copy/operation.yaml": operation})
    write_files({"nested/a.yaml": "", "empty.yaml": "", "wrapped.yaml": "by_tag: {summary: s}"})
    write_files({"item.yaml": "{summary: s, delete: {summary: s}}"})
    (project_directory / "link.yaml").symlink_to("../outside.yaml")
    (project_directory / "parent").symlink_to("..")
    reference = reference.format(parent=project_directory.parent)
    with pytest.raises(ConfigError, match=message) as exc_info:
        load_config(build_document(reference))
    assert repr(reference) in str(exc_info.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "$ref: b.yaml", "b.yaml": "$ref: a.yaml"}, "is circular"),
        ({"a.yaml": "$ref: '#/b/c'"}, "is circular"),
        ({"a.yaml": "parameters: [{$ref: ../b.yaml}]"}, "'../b.yaml' in a.yaml is outside"),
        ({"a.yaml": "parameters: [{$ref: }]"}, "not a string"),
        ({"a.yaml": "a: [1"}, "a.yaml: line .*Not valid YAML"),
        ({"a.yaml": "text"}, "must be an object"),
        ({"a.yaml": "servers: [{url: 'https://h/${env:HOME}'}]"}, "cannot refer to secrets"),
        ({"a.yaml": "requestBody: {$ref: b.yaml}", "b.yaml": "type: object"}, "no `content`"),
        (
            {
                "a.yaml": "parameters: [{name: a, in: query, schema: {$ref: b.yaml}}]",
                "b.yaml": "properties: {$ref: c.yaml}",
                "c.yaml": "self: {properties: {$ref: c.yaml}}",
            },
            "nested deeper",
        ),
    ],
)
def test_an_error_in_a_referenced_file_is_reported(load_config, write_files, files, message):
    write_files(files)
    with pytest.raises(ConfigError, match=message):
        load_config(build_document("a.yaml"))


def test_a_fifo_is_not_read(load_config, project_directory):
    os.mkfifo(project_directory / "a.yaml")
    with pytest.raises(ConfigError, match="not a regular file"):
        load_config(build_document("a.yaml"))


def test_a_symbolic_link_within_the_directory_is_followed(
    load_config, write_files, project_directory
):
    write_files({"real/a.yaml": "operationId: delete"})
    (project_directory / "link").symlink_to("real")
    assert load_config(build_document("link/a.yaml")).tools[0]["name"] == "cloud_delete"


def test_referenced_files_share_one_size_limit(load_config, write_files, project_directory):
    write_files({"a.yaml": "$ref: b.yaml", "b.yaml": ""})
    os.truncate(project_directory / "b.yaml", 64 * 1024 * 1024)
    with pytest.raises(ConfigError, match="referenced files exceed the limit of 64 MiB"):
        load_config(build_document("a.yaml"))


def test_unused_keys_are_reported(load_config):
    notes = load_config(
        HEADER + "paths: {/a: {security: [], trace: {}, get: {query: {}, x-a: 1}}}"
    ).notes
    assert [note.partition(": ")[2] for note in notes] == [
        "Ignored unknown OpenAPI keys in /a: 'security'.",
        "Skipped TRACE /a: a REST tool cannot use this method.",
        "Ignored unknown OpenAPI keys in GET /a: 'query'.",
    ]


def test_sibling_parameters_extend_target_parameters(load_config, write_files):
    write_files({"a.yaml": "parameters: [{name: tag, in: query}]"})
    paths = "paths: {/a: {delete: {$ref: a.yaml, parameters: [{name: force, in: query}]}}}"
    assert list(load_config(HEADER + paths).tools[0]["parameter"]["properties"]) == ["tag", "force"]


def test_a_description_can_be_a_markdown_file(write_files, load_config):
    description = "# Machines\n\nNote: deletes all: be careful."
    write_files({"delete.yaml": "description: {$ref: delete.md}", "delete.md": description})
    [tool] = load_config(build_document("delete.yaml")).tools
    assert tool["description"] == description
