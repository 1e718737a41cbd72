"""Builders for registry records and principals."""

import json

from mesh_core.auth.api_keys import hash_token
from mesh_core.interfaces.registry import Kind, Record, Ref
from mesh_core.model.principal import Principal, Role


def build_record(kind, name, /, **spec):
    return Record(kind, name, json.dumps(spec).encode())


def build_tool_record(name, **config):
    return build_record(Kind.TOOL, name, name=name, **config)


def build_upstream_record(name, **spec):
    return build_record(
        Kind.UPSTREAM, name, name=name, **spec or {"urls": ["http://127.0.0.1:9/mcp"]}
    )


def build_manifest_record(name, tool_count=0):
    return build_record(Kind.MANIFEST, name, tools=[{"name": f"t{n}"} for n in range(tool_count)])


def build_lease_record(name, upstream):
    return build_record(Kind.LEASE, name, upstream=upstream, url="http://127.0.0.1:9/t", expires=1)


def get_token(name):
    return f"marker-token-of-{name}"


def build_key_record(name, role="caller", **spec):
    """Builds an API key record whose token is `get_token(name)`."""
    spec = {"digest": hash_token(get_token(name))} | spec
    return build_record(Kind.KEY, name, name=name, role=role, **spec)


def build_caller(name, **fields):
    return Principal(name, Role.CALLER, id=f"id-of-{name}", **fields)


def build_ref(record):
    return Ref(record.kind, record.name)
