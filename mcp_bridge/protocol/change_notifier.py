"""Notifies listening clients of list changes and resource updates."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mcp.shared import subscriptions as events
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from mcp_bridge.protocol.dispatcher import RequestDispatcher
from mcp_bridge.request_context import GetPrincipal
from mcp_bridge.tools.list_cache import ToolListCache
from mesh_core.model.principal import Principal
from mesh_core.runtime.asyncio_tasks import wait_for_event

Publish = Callable[[events.ServerEvent], Awaitable[None]]

_MAX_SUBSCRIPTIONS = 100
_MAX_URI_LENGTH = 8192
# The maximum delay until a revoked API key or a server shutdown closes a stream.
_CHECK_INTERVAL_SECONDS = 0.5


def check_subscriptions(uris: set[str]) -> None:
    if len(uris) > _MAX_SUBSCRIPTIONS or any(len(uri) > _MAX_URI_LENGTH for uri in uris):
        limit = f"{_MAX_SUBSCRIPTIONS} resources, with URIs of at most {_MAX_URI_LENGTH} characters"
        raise MCPError(INVALID_PARAMS, f"A client may subscribe to at most {limit}.")


@dataclass(frozen=True, slots=True)
class ChangeNotifier:
    list_cache: ToolListCache
    dispatcher: RequestDispatcher
    poll_interval: float

    @property
    def version(self) -> str:
        return self.list_cache.version

    async def publish_changes(
        self, publish: Publish, get_principal: GetPrincipal, uris: set[str], since_version: str
    ) -> None:
        """Publishes changes after `since_version`, until `get_principal` returns None.

        `uris` may be mutated while this runs.
        """
        principal = get_principal()
        async with asyncio.TaskGroup() as group:
            poll_task = group.create_task(self._poll_resources(publish, get_principal, uris))
            while (current_principal := get_principal()) is not None:
                # A change of permissions also changes the lists.
                if (self.version, current_principal) != (since_version, principal):
                    since_version, principal = self.version, current_principal
                    if not self.dispatcher.list_mode.is_static:
                        await publish(events.ToolsListChanged())
                    await publish(events.ResourcesListChanged())
                    await publish(events.PromptsListChanged())
                else:
                    await wait_for_event(self.list_cache.change_event, _CHECK_INTERVAL_SECONDS)
            poll_task.cancel()

    async def _poll_resources(
        self, publish: Publish, get_principal: GetPrincipal, uris: set[str]
    ) -> None:
        """Polls, since a forwarded subscription would not work with every upstream and replica."""
        digests: dict[str, bytes] = {}
        while (principal := get_principal()) is not None:
            digests = {uri: digests.get(uri, b"") for uri in uris}
            for uri, old_digest in digests.items():
                with contextlib.suppress(MCPError):
                    digests[uri] = await self._fetch_digest(uri, principal)
                    if old_digest and old_digest != digests[uri]:
                        await publish(events.ResourceUpdated(uri=uri))
            elapsed_seconds = 0.0
            # A new subscription is read immediately, to record its initial digest.
            while elapsed_seconds < self.poll_interval and digests.keys() >= uris:
                await asyncio.sleep(delay := min(self.poll_interval, _CHECK_INTERVAL_SECONDS))
                elapsed_seconds += delay

    async def _fetch_digest(self, uri: str, principal: Principal) -> bytes:
        result = await self.dispatcher.read_resource(uri, principal)
        return hashlib.sha256(result.get("contents", b"")).digest()
