"""`tu key`: creates, lists and revokes API keys."""

import math
from functools import partial
from typing import Annotated

import msgspec
from cyclopts import Parameter
from cyclopts.validators import Number

from mesh_core.auth.api_keys import ApiKey, hash_token
from mesh_core.auth.bootstrap_keys import generate_token
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, NotFoundError, format_suggestion
from mesh_core.interfaces.registry import Kind, Record, Registry
from mesh_core.model.policy import RateLimit
from mesh_core.model.principal import Role
from tooluniverse.cli.app import create_app
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.registry_access import get_current_revision, run_admin_action
from tooluniverse.cli.terminal import print_stderr, print_stdout
lazy from mesh_config import describe_unmatched_patterns

app = create_app("key", help="Create, list and revoke API keys.")

_CLIENT_ROLES = (Role.CALLER, Role.COMPUTER)


@app.command(name="create")
def create_key(
    name: str,
    /,
    *,
    role: Role = Role.CALLER,
    allow: list[str] | None = None,
    deny: list[str] | None = None,
    quota: Annotated[float | None, Parameter(validator=Number(gt=0, lte=1e6))] = None,
    burst: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1_000_000))] = None,
) -> None:
    """Create an API key, and print it once.

    Args:
        name: The API key's name in the audit log.
        role: The role, which determines its permissions.
        allow: A glob pattern of tools that a caller may use. Repeatable. By default, all tools.
        deny: A glob pattern of tools that it may not use. Overrides --allow.
        quota: A caller's maximum calls per second.
        burst: The maximum burst of calls. By default, one second of the quota.
    """
    if role is not Role.CALLER and (allow or deny or quota):
        raise ConfigError("--allow, --deny and --quota require --role caller.")
    if name in (Role.ADMIN, Role.SERVICE):
        raise ConfigError(f"{name!r} is reserved for a bootstrap key. Use a different name.")
    if burst and not quota:
        raise ConfigError("--burst requires --quota.")
    token = generate_token()
    limit = RateLimit(quota, burst or math.ceil(quota)) if quota else None
    key = ApiKey(name, role, hash_token(token), tuple(allow or "*"), tuple(deny or ()), limit)

    async def store_key(registry: Registry) -> bool:
        """Returns whether callers already required an API key."""
        revision = await get_current_revision(registry)
        keys = await _read_keys(registry)
        if keys.get(name, key) != key and not keys[name].revoked:
            raise ConfigError(f"An API key named {name!r} exists. Revoke it, or use another name.")
        await registry.apply([_build_record(key)], if_revision=revision)
        return any(stored_key.role in _CLIENT_ROLES for stored_key in keys.values())

    if patterns := [*(allow or ()), *(deny or ())]:
        for message in run_admin_action(partial(describe_unmatched_patterns, patterns=patterns)):
            print_stderr(f"Warning: {message}")
    was_key_required = run_admin_action(store_key)
    print_stdout(token)
    print_stderr("Save this API key now: only its hash is stored.")
    if role in _CLIENT_ROLES and not was_key_required:
        print_stderr("From now on every call to this mesh requires an API key, on loopback too.")


@app.command(name="list")
def list_keys(*, output: OutputFormat = TEXT_FORMAT) -> None:
    """List the API keys' names and permissions."""
    with output.open_writer() as writer:
        keys = run_admin_action(_read_keys).values()
        if writer.is_json:
            fields = ("name", "role", "allow", "deny", "quota", "revoked")
            writer.write_json([{field: getattr(key, field) for field in fields} for key in keys])
        else:
            headings = ("name", "role", "state", "allow", "deny", "quota")
            writer.write_table(headings, map(_format_row, keys))


@app.command(name="revoke")
def revoke_key(name: str, /) -> None:
    """Revoke an API key. Running services reject it within 2 s."""

    async def store_revocation(registry: Registry) -> None:
        keys = await _read_keys(registry)
        if name not in keys:
            hint = format_suggestion(name, keys) or " See `tu key list`."
            raise NotFoundError(f"No API key is named {name!r}.{hint}")
        await registry.apply([_build_record(msgspec.structs.replace(keys[name], revoked=True))])

    run_admin_action(store_revocation)
    print_stdout(f"Revoked {name}.")


async def _read_keys(registry: Registry) -> dict[str, ApiKey]:
    records = await registry.list(Kind.KEY)
    return {record.name: msgspec.json.decode(record.spec, type=ApiKey) for record in records}


def _build_record(key: ApiKey) -> Record:
    return Record(Kind.KEY, key.name, jsonio.encode(key))


def _format_row(key: ApiKey) -> tuple[str, ...]:
    allow = " ".join(key.allow) if key.role is Role.CALLER else ""
    quota = f"{key.quota.per_second:g}/s" if key.quota else ""
    state = "revoked" if key.revoked else "active"
    return key.name, key.role, state, allow, " ".join(key.deny), quota
