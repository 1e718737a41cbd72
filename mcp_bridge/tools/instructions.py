"""The `instructions` of a handshake, which must succeed even while the invoker is unavailable."""

import asyncio
import contextlib

import msgspec
from cachetools import LRUCache

from mesh_core.interfaces.invoker import INSTRUCTIONS_METHOD, Invoker
from mesh_core.model.outcome import McpResult, Success
from mesh_core.model.principal import Principal

_TIMEOUT_SECONDS = 3.0
_MAX_CACHED_CALLERS = 256


class Instructions:
    def __init__(self, invoker: Invoker, preamble: str) -> None:
        self._invoker = invoker
        self._preamble = preamble
        self._cached_texts = LRUCache[Principal, str](_MAX_CACHED_CALLERS)

    async def fetch_text(self, principal: Principal) -> str:
        """Returns the preamble, then the instructions of the upstreams that `principal` may use."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                outcome = await self._invoker.forward(INSTRUCTIONS_METHOD, {}, principal)
            if isinstance(outcome, Success) and isinstance(outcome.result, McpResult):
                text = msgspec.json.decode(outcome.result.json)["instructions"]
                self._cached_texts[principal] = text
        return "\n\n".join(filter(None, (self._preamble, self._cached_texts.get(principal))))
