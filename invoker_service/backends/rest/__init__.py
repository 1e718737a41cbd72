"""The backend for tools that are one HTTP request, defined entirely by their config."""

from invoker_service.backends.base import Backend, BackendContext
from invoker_service.context import Handler
from mesh_core.model.outcome import Failure
from mesh_core.model.tool import ToolSpec

# Lazy, so that checking a config does not load aiohttp.
lazy from invoker_service.backends.http_probe import probe_origin
lazy from invoker_service.backends.rest.attempt import RestAttempt


class RestBackend(Backend):
    def __init__(self, backend_context: BackendContext) -> None:
        self._backend_context = backend_context
        self._origin = ""

    def bind(self, tool: ToolSpec) -> Handler:
        attempt = RestAttempt(self._backend_context, tool)
        self._origin = attempt.origin
        return attempt

    async def probe(self, tenant: str) -> Failure | None:
        return await probe_origin(self._backend_context, self._origin)
