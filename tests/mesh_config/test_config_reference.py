"""Checks that the config reference pages match the models."""

import re

import msgspec
import pytest

from invoker_service.backends.rest import config
from mesh_config import models
from mesh_config.apply import build_records
from mesh_core.model import policy
from mesh_core.model.upstream import UpstreamSpec
from tests.support.processes import ROOT

SECTIONS = {
    "The mesh file": models.MeshFile,
    "Upstream": UpstreamSpec,
    "Policy": policy.Policy,
    "breaker": policy.BreakerPolicy,
    "rate_limit": policy.RateLimit,
    "cache": policy.CachePolicy,
    "Tool config": models.ToolKeys,
    "REST fields": config.RestFields,
    "auth_header": config.AuthHeader,
    "auth_param": config.AuthParam,
    "Provider rate limit": config.ProviderLimit,
    "pagination_disclosure": config.Pagination,
    "remote_info": config.RemoteInfo,
    "MCPAutoLoaderTool": models.AutoLoader,
    "OpenAPI document": models.OpenApiSource,
}


def read_tables():
    _, *parts = re.split(r"(?m)^##+ (.*)", (ROOT / "docs/config.md").read_text(encoding="utf-8"))
    return {
        heading: dict(re.findall(r"(?m)^\| `(\w+)` \| ?`?([^|`]*?)`? \|", text))
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }


def format_default(model, field):
    if field.required:
        return "required"
    value = field.default
    # `DEFAULT_MAX_CONCURRENCY` only bounds a learned limit.
    if model is policy.Policy and field.name != "max_concurrency":
        value = getattr(policy, f"DEFAULT_{field.name.upper()}", None)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}"
    return value if isinstance(value, str) else ""


def test_each_table_describes_a_model():
    assert read_tables().keys() == SECTIONS.keys()


@pytest.mark.parametrize(("heading", "model"), SECTIONS.items())
def test_a_table_has_every_key_with_its_default(heading, model):
    expected = {field.name: format_default(model, field) for field in msgspec.structs.fields(model)}
    assert read_tables()[heading] == expected | ({"url": ""} if model is UpstreamSpec else {})


def test_the_example_file_can_be_stored(load_config):
    page = (ROOT / "docs/connecting-tools.md").read_text(encoding="utf-8")
    example = re.search(r'```yaml title="mesh.yaml"\n(.*?)```', page, re.DOTALL)[1]
    assert [r.name for r in build_records(load_config(example), remote=True)] == [
        "pubmed",
        "notes",
        "gene",
    ]
