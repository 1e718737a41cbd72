import stat

import pytest

from mesh_config.apply import apply_bundle, build_records
from mesh_config.export import export_yaml
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.secrets.references import resolve_secrets

SECRET = "Marker0secret9Value7abcdefgh"
REST_TOOL = {"name": "t", "type": "BaseRESTTool", "fields": {"endpoint": "https://api.test/x"}}


def build_upstream(**fields):
    return {"upstreams": [{"name": "u", **fields}]}


def build_rest_tool(**fields):
    return [REST_TOOL | {"fields": REST_TOOL["fields"] | fields}]


def build_remote_tool(**info):
    return [{"name": "t", "type": "RemoteTool", "remote_info": {"url": "https://h/mcp"} | info}]


async def list_records(registry):
    return [*await registry.list(Kind.UPSTREAM), *await registry.list(Kind.TOOL)]


def resolve_all_references(value):
    if isinstance(value, dict):
        return {key: resolve_all_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(resolve_all_references, value))
    return resolve_secrets(value) if isinstance(value, str) else value


CONFIGS_WITH_SECRETS = [
    build_upstream(url="https://h/mcp", headers={"Authorization": f"Bearer {SECRET}"}),
    build_upstream(url="https://h/mcp", headers={"X-Custom": SECRET}),
    build_upstream(url=f"https://h/mcp?profile=a&exaApiKey={SECRET}"),
    build_upstream(url=f"https://h/s/{SECRET}/mcp"),
    build_upstream(command=["x"], env={"ANYTHING": SECRET}),
    build_upstream(command=["x"], env={"DATABASE_URL": f"postgres://u:{SECRET}@db/x"}),
    build_upstream(command=["x", "--api-key", SECRET]),
    build_upstream(command=["x", f"--token={SECRET}"]),
    build_upstream(command=["docker", "-e", f"GITHUB_TOKEN={SECRET}"]),
    build_upstream(command=["x", "--header", f"Authorization: Bearer {SECRET}"]),
    build_upstream(command=["x", f"postgres://u:{SECRET}@db/x"]),
    build_upstream(command=["x", f"https://h/mcp?key={SECRET}"]),
    build_upstream(command=["x", "--config", f'{{"apiKey": "{SECRET}"}}']),
    build_upstream(command=["x", f"sk-{SECRET}"]),
    build_upstream(command=["sh", "-c", f"API_TOKEN={SECRET} exec server"]),
    build_upstream(command=["sh", "-c", f"exec server --password {SECRET}"]),
    build_rest_tool(headers={"X-Api-Key": SECRET}),
    build_rest_tool(params={"api_key": SECRET}),
    build_rest_tool(endpoint=f"https://api.test/x?token={SECRET}&q=1"),
    [REST_TOOL | {"settings": {"db": {"password": SECRET}, "timeout": 5}}],
    [REST_TOOL | {"settings": {"url": f"https://u:{SECRET}@h/"}}],
    [REST_TOOL | {"api_key": SECRET}],
    build_remote_tool(headers={"Authorization": SECRET}),
]


@pytest.mark.parametrize("document", CONFIGS_WITH_SECRETS)
def test_literal_secret_is_extracted_and_resolves_to_original_value(load_config, home, document):
    bundle = load_config(document)
    (record,) = build_records(bundle, remote=False)
    assert SECRET.encode() not in record.spec and not home.exists()
    (home / "secrets").mkdir(parents=True)
    for name, value in bundle.secrets.items():
        (home / "secrets" / name).write_text(value)
    expected = jsonio.decode(jsonio.encode([*bundle.upstreams, *bundle.tools][0]))
    assert resolve_all_references(jsonio.decode(record.spec)) == expected
    with pytest.raises(ConfigError, match=r"in\.json: .*Write \$\{env:[A-Z_]+\}") as exc_info:
        build_records(load_config(document), remote=True)
    assert SECRET not in str(exc_info.value)


@pytest.mark.parametrize(
    "document",
    [
        build_upstream(url="https://h/mcp?v=2", headers={"Accept": "a/b", "X-Key": "Key ${env:K}"}),
        build_upstream(
            command=["x", "--max-tokens", "9", "--key-file", "/k", "--no-auth", "serve"]
        ),
        build_upstream(
            command=["x"], env={"LOG_LEVEL": "debug", "REGION": "us-east-1", "DIR": "/a/b2"}
        ),
        build_upstream(
            command=["x"], env={"BASE_URL": "https://api.example.org/v1", "TOKEN": "env:T"}
        ),
        build_upstream(
            command=["docker", "run", "-e", "GITHUB_TOKEN", "ghcr.io/org/secrets-server:v1"]
        ),
        build_rest_tool(
            params={"sort_key": "name", "taxonKey": "212", "pageToken": "first", "keyword": "x"}
        ),
        build_rest_tool(auth_env="TOKEN", auth_param={"env_var": "KEY", "param": "key"}),
    ],
)
def test_non_secret_values_are_stored_unchanged(load_config, document):
    assert len(build_records(load_config(document), remote=True)) == 1


async def test_apply_is_idempotent_until_secret_changes(load_config, registry, home):
    async def apply_secret(secret):
        bundle = load_config(build_upstream(command=["x"], env={"TOKEN": secret}))
        result = await apply_bundle(registry, bundle, remote=False)
        (record,) = await list_records(registry)
        assert resolve_secrets(jsonio.decode(record.spec)["env"]["TOKEN"]) == secret
        return len(result.changed)

    secrets = ("first", "first", "a\r\nb", "a\r\nb")
    assert [await apply_secret(secret) for secret in secrets] == [1, 0, 1, 0]
    assert [stat.S_IMODE(path.stat().st_mode) for path in home.glob("secrets/*")] == [0o600] * 2


async def test_rejected_apply_leaves_registry_and_secrets_unchanged(load_config, registry, home):
    await apply_bundle(
        registry, load_config(build_upstream(command=["x"], env={"TOKEN": "old"})), remote=False
    )
    initial_state = await list_records(registry), list(home.glob("secrets/*"))
    document = build_upstream(command=["x"], env={"TOKEN": "new"})
    document["upstreams"].append({"name": "u two", "command": ["x"]})
    with pytest.raises(ConfigError, match="overlap"):
        await apply_bundle(registry, load_config(document), remote=False)
    assert (await list_records(registry), list(home.glob("secrets/*"))) == initial_state


async def test_apply_fails_if_secrets_cannot_be_saved(load_config, registry, home):
    home.mkdir()
    (home / "secrets").touch()
    with pytest.raises(UnavailableError, match="cannot be saved"):
        await apply_bundle(registry, load_config(CONFIGS_WITH_SECRETS[0]), remote=False)
    assert not await list_records(registry)


async def test_export_applies_unchanged_from_any_directory(load_config, registry):
    document = {
        "upstreams": [
            {"name": "1e3", "url": f"https://h/mcp?key={SECRET}", "policy": {"cache": True}},
            {"name": "two", "urls": ["https://a/mcp", "https://b/mcp"], "prefix": ""},
            {"name": "script", "command": ["./run", "no"], "env": {"TOKEN": SECRET}},
            {"name": "free", "command": ["python", "x.py"], "cwd": ""},
            {"name": "laptop", "owner": "key-1", "tools": {"fold": {"timeout": 5}}},
        ],
        "tools": build_rest_tool(params={"n": 1.0, "big": 2**70, "on": True, "key": SECRET}),
    }
    await apply_bundle(registry, load_config(document), remote=False)
    exported_yaml = export_yaml(await list_records(registry))
    assert SECRET not in exported_yaml
    result = await apply_bundle(
        registry, load_config(exported_yaml.encode(), "other/a.yaml"), remote=False
    )
    assert not result.changed
    with pytest.raises(ConfigError, match="`owner` cannot be changed"):
        await apply_bundle(
            registry, load_config(exported_yaml.replace("key-1", "key-2")), remote=False
        )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_upstream(url="http://gpu/mcp", auth_env="T"), "allow_http"),
        (build_upstream(url="http://gpu/mcp", headers={"X-Key": "k"}), "allow_http"),
        (build_upstream(url=f"http://gpu/mcp?token={SECRET}"), "allow_http"),
        (build_remote_tool(url="http://gpu/mcp", auth_env="T"), "allow_http"),
        (build_upstream(url="https://h/mcp", auth_env=f"sk-{SECRET}"), "variable's name"),
        (build_upstream(url="https://h/mcp", owner="k"), "shared computer"),
        (build_upstream(url="https://h/mcp", transport="rest"), "under `tools`"),
        (build_upstream(url="https://h/mcp", env={"A": "b"}), "requires `command`"),
        (build_upstream(command=["x"], auth_env="T"), "in `env`"),
        ([REST_TOOL | {"type": "UniProtTool"}], "needs Python code.*tu serve"),
        ([REST_TOOL | {"type": "BaseRestTool"}], "Did you mean 'BaseRESTTool'"),
        ([{"name": "t", "description": "d"}], "`type` is required"),
        ([REST_TOOL | {"parameters": {}}], "Did you mean 'parameter'"),
        (
            [REST_TOOL | {"parameter": {"properties": {"a": {"type": "str"}}}}],
            "schema is not valid",
        ),
        ([REST_TOOL | {"parameter": {"$ref": "#/nowhere"}}], "schema is not valid"),
        ([REST_TOOL | {"settings": {"timeout": -1}}], "timeout"),
        ([REST_TOOL | {"settings": {"retires": 1}}], "Did you mean 'retries'"),
        ([REST_TOOL | {"settings": {"cache": {"tll": 1}}}], "Did you mean 'ttl'"),
        ([REST_TOOL | {"fields": None}], "requires `fields`"),
        (build_rest_tool(methd="POST"), "'fields.methd'. Did you mean 'method'"),
        (build_rest_tool(auth_env=f"sk-{SECRET}"), "auth_env"),
        (build_rest_tool(auth_param={"env_var": "K", "parm": "key"}), "Did you mean 'param'"),
        (
            [
                build_rest_tool(endpoint="https://h/{id}")[0]
                | {"parameter": {"properties": {"ids": {}}}}
            ],
            r"No argument matches \{id\}",
        ),
        (build_remote_tool(server_type="SOAP"), "MCP or REST"),
    ],
)
def test_invalid_config_is_not_stored(load_config, document, message):
    with pytest.raises(
        ConfigError, match=rf"in\.json: (tool 't'|upstream 'u'): .*{message}"
    ) as exc_info:
        build_records(load_config(document), remote=False)
    assert SECRET not in str(exc_info.value)


def test_plain_http_accepts_credentials_on_loopback_or_with_allow_http(load_config):
    for fields in ({"url": "http://[::1]:80/mcp"}, {"url": "http://gpu/mcp", "allow_http": True}):
        assert build_records(load_config(build_upstream(auth_env="T", **fields)), remote=True)
