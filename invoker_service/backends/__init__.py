"""One module per backend, imported on first use. Register a new backend in `_BACKENDS`."""

from pkgutil import resolve_name

from invoker_service.backends.base import Backend, BackendContext

_BACKENDS = {
    "http": "invoker_service.backends.mcp:AdaptiveMcpBackend",
    "sse": "invoker_service.backends.mcp:AdaptiveMcpBackend",
    "stdio": "invoker_service.backends.mcp:AdaptiveMcpBackend",
    "rest": "invoker_service.backends.rest:RestBackend",
    "platform": "invoker_service.backends.platform:PlatformBackend",
}


def open_backend(backend_context: BackendContext) -> Backend:
    backend: Backend = resolve_name(_BACKENDS[backend_context.upstream.kind])(backend_context)
    return backend
