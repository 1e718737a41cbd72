"""The health probe of an HTTP API, which has no request of its own for that purpose."""

import asyncio

from yarl import URL

from invoker_service.backends.base import BackendContext
from invoker_service.backends.http import build_status_failure, build_transport_failure
from mesh_core.model.outcome import Failure
from mesh_core.runtime.http_client import (
    CONNECT_TIMEOUT_SECONDS,
    TRANSPORT_ERRORS,
    get_tls_context,
)


async def probe_origin(backend_context: BackendContext, url: str) -> Failure | None:
    """Sends `OPTIONS /` without credentials, so only a 5xx or a transport error is a failure."""
    name, pool = backend_context.upstream.name, backend_context.get_http_pool()
    tls = get_tls_context(backend_context.upstream.ca_file)
    try:
        async with asyncio.timeout(2 * CONNECT_TIMEOUT_SECONDS):
            response = await pool.request("OPTIONS", URL(url).origin(), {}, None, tls)
    except TRANSPORT_ERRORS as error:
        return build_transport_failure(name, error)
    response.close()
    return build_status_failure(name, response.status, {}) if response.status >= 500 else None
