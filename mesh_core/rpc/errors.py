"""A `MeshError` crosses gRPC as a status, and comes out as the same error."""

from typing import Any, NoReturn

from grpc import StatusCode, aio

from mesh_core.model import errors
from mesh_core.model.errors import MeshError

_ERRORS: dict[StatusCode, type[MeshError]] = {
    StatusCode.INVALID_ARGUMENT: errors.ConfigError,
    StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    StatusCode.NOT_FOUND: errors.NotFoundError,
    StatusCode.ABORTED: errors.ConflictError,
    StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
    StatusCode.PERMISSION_DENIED: errors.ForbiddenError,
    # Before its base class, since the first match gives the code.
    StatusCode.DATA_LOSS: errors.StaleStoreError,
    StatusCode.UNAVAILABLE: errors.UnavailableError,
    StatusCode.FAILED_PRECONDITION: MeshError,
}
# This trailer tells a service's own answer from a status that gRPC made up.
_ANSWERED = "toolmesh-answered"
# A longer text would pass gRPC's limit on trailers, and change the status.
_MAX_TEXT_BYTES = 2000


class UnreachableError(errors.UnavailableError):
    """No answer came from the service itself."""


def status_code(error: MeshError) -> StatusCode:
    return next(code for code, kind in _ERRORS.items() if isinstance(error, kind))


async def abort(context: aio.ServicerContext[Any, Any], error: MeshError) -> NoReturn:
    text = str(error).encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
    await context.abort(status_code(error), text, ((_ANSWERED, "1"),))


def from_status(error: aio.AioRpcError, peer: str) -> MeshError:
    """`peer` reads like `the registry at host:port`."""
    code, text = error.code(), error.details() or error.code().name
    if any(key == _ANSWERED for key, _ in error.trailing_metadata() or ()):
        return _ERRORS.get(code, MeshError)(text)
    if code is StatusCode.RESOURCE_EXHAUSTED:
        return errors.TooLargeError(f"A message to or from {peer} is too large: {text}.")
    if code is StatusCode.UNIMPLEMENTED:
        return MeshError(f"Another service answers in place of {peer}. Check the address.")
    if code is StatusCode.DEADLINE_EXCEEDED:
        return unreachable(peer, "it did not answer in time")
    return unreachable(peer, text.rpartition("last error: ")[2].split(": ", 2)[-1])


def unreachable(peer: str, cause: str) -> UnreachableError:
    return UnreachableError(
        f"Cannot reach {peer}: {cause.rstrip('.')}. Check that it is running, that this is its "
        "gRPC port, and that both sides agree on TLS."
    )
