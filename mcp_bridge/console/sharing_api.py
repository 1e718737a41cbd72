"""The console API for shared computers and publications. Writes use the admin's own API key."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import msgspec
from starlette.requests import ClientDisconnect, Request

from mcp_bridge.console.auth import User
from mcp_bridge.console.tools_api import get_summary, serialize_outcome
from mcp_bridge.http.asgi import run_while_connected
from mcp_bridge.http.json_api import read_json
from mcp_bridge.relay.platform_api import describe_publication
from mesh_core.auth.authenticator import check_role
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry import Registry
from mesh_core.model.principal import Role
from mesh_core.model.tool import ToolSpec
from mesh_core.sharing import publishing
from mesh_core.sharing.index import SharingIndex
from mesh_core.telemetry import logs

# Takes an API key's token, and opens the registry with that key's permissions.
RegistryOpener = Callable[[str], contextlib.AbstractAsyncContextManager[Registry]]


class _PublishRequest(msgspec.Struct):
    computer: str
    tool: str
    arguments: JsonObject
    title: Annotated[str, msgspec.Meta(max_length=100)] = ""


class _UnpublishRequest(msgspec.Struct):
    id: str


class SharingApi:
    def __init__(self, index: SharingIndex, invoker: Invoker, opener: RegistryOpener) -> None:
        self._index = index
        self._publish = partial(publishing.publish_tool, index=index, invoker=invoker)
        self._open_registry = opener

    async def list_computers(self, _request: Request, user: User) -> list[JsonObject]:
        check_role(user.principal, [Role.ADMIN])
        computers = self._index.describe_computers()
        for computer in computers:
            computer["tools"] = [_summarize_tool(tool) for tool in computer["tools"]]
        return computers

    async def list_publications(self, _request: Request, user: User) -> list[JsonObject]:
        """Lists only tools that `user` may use, since the public lookup requires only a UUID."""
        return [
            _summarize_tool(describe_publication(self._index, p))
            for p in sorted(self._index.publications.values(), key=lambda p: p.tool_name)
            if user.principal.can_use(ToolSpec(p.tool_name, {}, p.upstream, p.operation))
        ]

    async def publish(self, request: Request, user: User) -> JsonObject:
        with _audit_admin_change("publish", user) as audit_fields:
            body = await read_json(request, _PublishRequest)
            draft = publishing.build_publication(self._index, body.computer, body.tool, body.title)
            audit_fields |= {"name": draft.tool_name, "source": draft.source}
            start_time = time.monotonic()
            async with self._open_registry(user.token) as registry:
                call = self._publish(draft, body.arguments, registry=registry, admin=user.principal)
                outcome = await run_while_connected(request.receive, call)
        response = serialize_outcome(outcome, time.monotonic() - start_time)
        await _wait_for_change(lambda: draft.id in self._index.publications)
        return response | {"id": draft.id}

    async def unpublish(self, request: Request, user: User) -> JsonObject:
        with _audit_admin_change("unpublish", user) as audit_fields:
            body = await read_json(request, _UnpublishRequest)
            publication = self._index.find_publication(body.id)
            audit_fields |= {"name": publication.tool_name, "source": publication.source}
            async with self._open_registry(user.token) as registry:
                await publishing.unpublish_tool(publication, registry)
        await _wait_for_change(lambda: publication.id not in self._index.publications)
        return {}


async def _wait_for_change(is_applied: Callable[[], bool]) -> None:
    """Waits for the registry watch to deliver a change, so that the next page load shows it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(2):
            while not is_applied():
                await asyncio.sleep(0.02)


def _summarize_tool(tool: JsonObject) -> JsonObject:
    fields = {key: tool[key] for key in tool if key not in ("description", "input_schema")}
    return fields | {"summary": get_summary(tool)}


@contextlib.contextmanager
def _audit_admin_change(event: str, user: User) -> Iterator[dict[str, str]]:
    """Writes an audit record on any outcome, with the fields that the `with` block adds."""
    audit_fields: dict[str, str] = {}
    outcome = "refused"
    try:
        check_role(user.principal, [Role.ADMIN])
        yield audit_fields
        outcome = "ok"
    except ClientDisconnect:
        outcome = "cancelled"
        raise
    finally:
        logs.log_audit_event(event, principal=user.principal.name, outcome=outcome, **audit_fields)
