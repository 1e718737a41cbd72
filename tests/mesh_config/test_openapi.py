import json

import jsonschema_rs
import pytest

from mesh_config.apply import apply_bundle, build_records
from mesh_core.errors import ConfigError
from tests.support.recorder import Recorder
from tooluniverse import ToolUniverse

LAB_DOCUMENT = """
openapi: 3.0.3
info: {title: Lab, version: 1.0}
servers: [{url: /v1}]
security: [{key: []}]
paths:
  /samples/{id}:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: getSample
      summary: One sample.
      parameters:
        - {name: id, in: query, schema: {type: string}}
        - {name: full, in: query, schema: {type: boolean}}
        - {name: page, in: query, schema: {type: integer, default: 1}}
        - {name: tags, in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: X-Trace, in: header, schema: {type: string}}
        - {name: x-key, in: header, required: true, schema: {type: string}}
      responses: {200: {description: ok, content: {application/xml: {}, application/json: {}}}}
    patch:
      security: [{bearer: []}]
      parameters: [{name: dry, in: query, schema: {type: boolean}}]
      requestBody:
        required: true
        content: {application/merge-patch+json: {schema: {$ref: '#/components/schemas/Sample'}}}
  /search:
    post:
      operationId: search
      security: [{}, {bearer: []}]
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {type: object, properties: {q: {type: string}}}
  /upload:
    post:
      requestBody: {content: {multipart/form-data: {}}}
components:
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: integer, maximum: 9007199254740993}}
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Key}
    bearer: {type: http, scheme: Bearer}
  schemas:
    Sample:
      type: object
      required: [serial, mass]
      properties:
        serial: {type: string, readOnly: true}
        mass: {type: number, minimum: 0, exclusiveMinimum: true}
        nullable: {type: string, enum: [no, on], nullable: true}
        parent: {allOf: [{$ref: '#/components/schemas/Sample'}], nullable: true}
"""


def build_document(operation, **overrides):
    return {
        "openapi": "3.1.0",
        "info": {"title": "t", "version": "1"},
        "servers": [{"url": "https://api.test"}],
        "paths": {"/x": {"post": operation}},
    } | overrides


def build_json_body(schema):
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def test_each_operation_becomes_tool_that_sends_described_request(
    load_config, registry, monkeypatch
):
    monkeypatch.setenv("OPENAPI_LAB_KEY", "k1")
    with Recorder() as api:
        bundle = load_config(LAB_DOCUMENT, server=api.url)
        await apply_bundle(registry, bundle, remote=False)
        with ToolUniverse() as tu:

            async def run_tool(name, arguments):
                result = await tu.run_one_function_async({"name": name, "arguments": arguments})
                assert result["status"] == "success", result
                return api.last_request

            arguments = {"id": 7, "id_query": "q", "full": True, "tags": ["a", "b"], "X-Trace": "t"}
            request = await run_tool("lab_getSample", arguments)
            assert request.target == "/v1/samples/7?id=q&full=true&tags=a%2Cb"
            headers = [request.headers[name] for name in ("X-Key", "X-Trace", "Accept")]
            assert headers == ["k1", "t", "application/json"]

            request = await run_tool("lab_search", {"q": "a b"})
            assert (request.body, request.headers["Authorization"]) == (b"q=a+b", None)

            monkeypatch.setenv("OPENAPI_LAB_BEARER", "t1")
            body = {"mass": 1.0, "nullable": None, "parent": {"mass": 2, "parent": None}}
            request = await run_tool("lab_patch_samples_id", {"id": 7, "dry": False} | body)
            assert (request.method, request.target) == ("PATCH", "/v1/samples/7?dry=false")
            assert repr(json.loads(request.body)) == repr(body)
            assert request.headers["Content-Type"] == "application/merge-patch+json"
            assert (request.headers["Authorization"], request.headers["X-Key"]) == (
                "Bearer t1",
                None,
            )
    assert "Skipped POST /upload: its body is multipart/form-data" in bundle.notes[-1]


def test_schemas_convert_to_json_schema_and_preserve_recursion(load_config):
    schema = load_config(LAB_DOCUMENT, server="https://api.test").tools[1]["parameter"]
    assert list(schema["$defs"]) == ["Sample"] and "serial" not in schema["properties"]
    assert schema["properties"]["id"]["maximum"] == 9007199254740993
    is_valid = jsonschema_rs.validator_for(schema, offline=True).is_valid
    assert is_valid({"id": 1, "mass": 1, "nullable": "no", "parent": {"mass": 1}})
    assert not is_valid({"id": 1, "mass": 1, "parent": {"mass": 1, "parent": {"mass": 0}}})


def test_mesh_file_overrides_openapi_server_prefix_and_policy(load_config):
    load_config(LAB_DOCUMENT, "specs/lab.yaml", server="https://api.test")
    bundle = load_config("""
        openapi:
          - {file: specs/lab.yaml, server: "http://lab/api", prefix: "", allow_http: true,
             settings: {timeout: 5}}
    """)
    tool = bundle.tools[0]
    assert (tool["name"], tool["settings"]) == ("getSample", {"timeout": 5})
    assert tool["fields"]["endpoint"] == "http://lab/api/samples/{id}"
    assert len(build_records(bundle, remote=True)) == 3


def test_operation_server_takes_precedence_and_variables_are_expanded(load_config):
    servers = [{"url": "https://{zone}.test/", "variables": {"zone": {"default": "eu"}}}]
    assert (
        load_config(build_document({"servers": servers})).tools[0]["fields"]["endpoint"]
        == "https://eu.test/x"
    )


@pytest.mark.parametrize(
    "schema", [{"type": "array"}, {"oneOf": [{}]}, {"properties": {"a": {}}, "minProperties": 1}]
)
def test_non_object_body_is_one_argument(load_config, schema):
    (tool,) = load_config(build_document(build_json_body(schema))).tools
    assert (tool["parameter"]["properties"], tool["fields"]["body_param"]) == (
        {"body": schema},
        "body",
    )


def test_exponential_references_are_not_expanded(load_config):
    schemas = {f"s{n}": {"allOf": [{"$ref": f"#/x-s/s{n + 1}"}] * 2} for n in range(60)}
    (tool,) = load_config(
        build_document(build_json_body({"$ref": "#/x-s/s0"}), **{"x-s": schemas | {"s60": {}}})
    ).tools
    assert len(tool["parameter"]["$defs"]) == 60


def test_remote_reference_is_rejected_and_not_fetched(load_config):
    with Recorder() as api, pytest.raises(ConfigError, match="URLs are not fetched"):
        load_config(build_document(build_json_body({"items": {"$ref": f"{api.url}/schema.json"}})))
    assert not api.requests


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"swagger": "2.0"}, "Convert"),
        (build_document({}, servers=[]), "--server"),
        (build_document({}, paths={}), "no operation"),
        (build_document({}, servers=[{"url": "https://h/${env:HOME}"}]), "cannot refer to secrets"),
        (build_document({"requestBody": {"content": {"text/${env:A}": {}}}}), "refer to a secret"),
        (build_document({"security": [{"nope": []}]}), "'nope' is not defined"),
        (build_document({"paramters": []}), "Did you mean 'parameters'"),
        (build_document({"parameters": [{"name": "a", "in": "body"}]}), "/x: POST: .*Parameter.in"),
        (build_document(build_json_body({"$ref": "#/nowhere"})), "has no target"),
        (
            build_document(build_json_body({"$ref": "#/x-a"}), **{"x-a": {"$ref": "#/x-a"}}),
            "is circular",
        ),
    ],
)
def test_invalid_document_is_rejected(load_config, content, message):
    with pytest.raises(ConfigError, match=f"in.json: .*{message}"):
        load_config(content)


def test_sibling_constraints_extend_reference(load_config):
    body = build_json_body({"$ref": "#/x-base", "required": ["b"]})
    (tool,) = load_config(
        build_document(body, **{"x-base": {"properties": {}, "required": ["a"]}})
    ).tools
    is_valid = jsonschema_rs.validator_for(tool["parameter"], offline=True).is_valid
    assert is_valid({"body": {"a": 1, "b": 1}}) and not is_valid({"body": {"b": 1}})


def test_expanded_references_cannot_exceed_size_limit(load_config):
    properties = {f"p{n}": {"$ref": "#/x-big"} for n in range(10_000)}
    content = build_document(
        build_json_body({"properties": properties}), **{"x-big": {"title": "x" * 10**6}}
    )
    with pytest.raises(ConfigError, match="64 MiB"):
        load_config(content)


def test_a_reference_under_any_applicator_is_bundled(load_config):
    body = build_json_body({"dependencies": {"a": {"$ref": "#/x-base"}, "c": ["a"]}})
    (tool,) = load_config(build_document(body, **{"x-base": {"required": ["b"]}})).tools
    assert tool["parameter"]["properties"]["body"] == {
        "dependencies": {"a": {"$ref": "#/$defs/x-base"}, "c": ["a"]}
    }
    assert tool["parameter"]["$defs"] == {"x-base": {"required": ["b"]}}
