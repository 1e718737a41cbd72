import base64
import random
import string
import uuid

import pytest

from mesh_config import ConfigBundle
from mesh_config.apply import build_records
from mesh_core.encoding import jsonio
from mesh_core.model.upstream import UpstreamSpec

ALPHANUMERIC = string.ascii_letters + string.digits

PLAIN_VALUES = {
    "MAX_TOKENS": "128000",
    "LIMIT_BYTES": "10737418240",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKEN_TTL": "3600",
    "LLM_MAX_TOKEN": "4096",
    "TOKEN_THRESHOLD": "4000",
    "JAVA_OPTS": "-Xmx4096m -XX:+UseG1GC -XX:MaxRAMPercentage=75.0",
    "DATE_FORMAT": "%Y-%m-%dT%H:%M:%SZ",
    "PRIMER": "ATGGCGTACGCTAGCTAGGCTA",
    "HOTKEY": "F2",
    "USE_TOKEN": "true",
    "EOS_TOKEN": "<|im_end|>",
    "AUTH_PROVIDER": "google",
    "COOKIE_SECURE": "true",
    "MODEL": "claude-3-5-sonnet-20241022",
    "VERTEX_MODEL": "claude-3-5-sonnet-v2@20241022",
    "WEIGHTS": "Qwen/Qwen3-235B-A22B-Thinking-2507-FP8",
    "API_VERSION": "2024-12-01-preview",
    "SINCE": "20240229T235959Z",
    "PYTHON": "3.13.0rc2",
    "PROMPT": "你是一个乐于助人的生物信息学助手",
    "ORGANIZATION": "Научно-исследовательский институт",
    "INSTRUCTIONS": "Never print a password: ask about electroencephalography instead.",
    "LANG": "zh_CN.GB18030",
    "GENES": "BRCA1,TP53,CDKN2A,SLC6A4,ENSG00000012048",
    "NODE_OPTIONS": "--max-old-space-size=8192",
    "OPTIONS": '{"temperature": 0.7, "max_tokens": 4096}',
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/service-account.json",
    "JIRA_PROJECT_KEY": "BIO",
    "AZURE_TENANT_ID": "0b1e7c52-3d4a-4f6b-9c8d-1a2b3c4d5e6f",
    "CONTACT": "Jane.Doe1987@example.org",
    "DATABASE_URL": "postgresql://localhost:5432/lab2024",
}
SECRET_VALUES = {
    "PGPASSWORD": "correct horse battery staple",
    "DB_PW": "пароль",
    "DBPASS": "Summer2024",
    "MASTERKEY": "changeme",
    "PASSWORDS": "hunter22",
    "PASSWORD": "/abc.def",
    "BASIC": "user:hunter2",
    "SALT": "pepper12345678",
    "USE_TOKEN": "hunter2hunter",
    "REPOSITORY": "https://mytoken@git.example.org/lab",
    "API_KEYS": "alpha,bravo",
    "MFA_TOKEN": "483920",
    "TOKEN_PIN": "483920",
    "CARD_PIN": "483920",
    "OPENAI_KEY": "short",
    "SESSION_ID": "abc",
    "VAULT_SECRET_ID": "abc",
    "ODBC": "Server=db;Uid=sa;Pwd=winter",
    "MYSQL": "root:winter@tcp(db:3306)/lab",
    "CONFIG": '{"user": "ann", "password": "winter"}',
    "JAVA_OPTS": "-Xmx1g -Ddb.password=winter",
    "ARGS": "--verbose --api-key winter",
    "EXTRA_HEADER": "X-Api-Key: winter",
    "LOGIN": "Summer2024!",
    "MODEL": "密钥是Zq8xT3vK9mW2pL7rB4nY",
    "DEPLOY": "-----BEGIN OPENSSH PRIVATE KEY-----",
}


def is_stored_in_plaintext(name, value):
    bundle = ConfigBundle([UpstreamSpec("u", command=("server",), env={name: value})])
    [record] = build_records(bundle, remote=False)
    return jsonio.decode(record.spec)["env"][name] == value


@pytest.mark.parametrize("name", PLAIN_VALUES)
def test_non_secret_value_is_stored_in_plaintext(name):
    assert is_stored_in_plaintext(name, PLAIN_VALUES[name])


@pytest.mark.parametrize("name", SECRET_VALUES)
def test_a_secret_becomes_a_reference(name):
    assert not is_stored_in_plaintext(name, SECRET_VALUES[name])


@pytest.mark.parametrize(
    "generate_key",
    [
        lambda rng: "".join(rng.choices(ALPHANUMERIC, k=24)),
        lambda rng: "".join(rng.choices(string.ascii_lowercase + string.digits, k=25)),
        lambda rng: "".join(rng.choices(ALPHANUMERIC + string.punctuation, k=24)),
        lambda rng: rng.randbytes(16).hex(),
        lambda rng: base64.b64encode(rng.randbytes(30)).decode(),
        lambda rng: base64.urlsafe_b64encode(rng.randbytes(24)).decode(),
        lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
        lambda rng: "https://hooks.example.org/" + "".join(rng.choices(ALPHANUMERIC, k=24)),
    ],
)
def test_generated_key_is_detected_under_non_secret_name(generate_key):
    rng = random.Random(1)
    keys = [generate_key(rng) for _ in range(200)]
    assert [key for key in keys if is_stored_in_plaintext("MAX_TOKENS", key)] == []


def test_remote_registry_accepts_non_secret_arguments_headers_and_settings(load_config):
    command = ["server", "--auth", "none", "--credentials", "/etc/lab/account.json"]
    url = "https://example.org/models/Meta-Llama-3-70B-Instruct-Turbo/mcp"
    upstreams = [
        {"name": "a", "command": command},
        {"name": "b", "url": url, "headers": {"X-Model": "gpt-4o-2024-08-06"}},
    ]
    tool = {"name": "t", "type": "BaseRESTTool", "fields": {"endpoint": "https://example.org/x"}}
    document = {"upstreams": upstreams, "tools": [tool | {"settings": {"token_ttl": 60}}]}
    records = build_records(load_config(document), remote=True)
    assert jsonio.decode(records[2].spec)["settings"] == {"token_ttl": 60}
