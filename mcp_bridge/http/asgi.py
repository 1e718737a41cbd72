"""Request and response handling in plain ASGI, which avoids a framework's per-call overhead."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from mesh_core.auth.authenticator import Credentials, parse_bearer_token
from mesh_core.encoding import jsonio
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_LARGE
from mesh_core.runtime.cancel_scope import CancelScope
from mesh_core.runtime.http_server import get_peer

Headers = dict[bytes, bytes]

_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
# Most calls finish within this delay, and so never create a task to watch for a disconnect.
_WATCH_DELAY_SECONDS = 0.05


class RequestTooLargeError(TooLargeError):
    def __init__(self, exceeded_limit: str) -> None:
        super().__init__(f"The request is {exceeded_limit}.")


def get_bearer_token(headers: Headers) -> str:
    """Returns "" if there is no Authorization header."""
    value = headers.get(b"authorization")
    return parse_bearer_token(value.decode("latin-1")) if value else ""


def get_credentials(scope: Scope, headers: Headers) -> Credentials:
    """Returns the credentials for a route on which the bearer token is optional."""
    return Credentials(get_bearer_token(headers), get_peer(scope), headers)


def check_body_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise RequestTooLargeError(TOO_LARGE)


def limit_body_size(receive: Receive) -> Receive:
    """Wraps `receive` to raise `RequestTooLargeError` as soon as the body exceeds the limit."""
    size = 0

    async def receive_with_limit() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        check_body_size(size)
        return message

    return receive_with_limit


async def read_json_body(receive: Receive) -> bytes:
    """Raises `RequestTooLargeError` if the JSON is nested too deeply, or `ClientDisconnect`."""
    chunks, has_more = [], True
    while has_more:
        if (message := await receive())["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        has_more = message.get("more_body", False)
    body = b"".join(chunks)
    try:
        jsonio.check_limits(body)
    except TooLargeError as error:
        raise RequestTooLargeError(str(error)) from None
    return body


def start_json_response(
    send: Send, status: int, size: int, *headers: tuple[bytes, bytes]
) -> Awaitable[None]:
    all_headers = [_JSON_CONTENT_TYPE, (b"content-length", b"%d" % size), *headers]
    return send({"type": "http.response.start", "status": status, "headers": all_headers})


async def send_json(send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> None:
    await start_json_response(send, status, len(body), *headers)
    await send({"type": "http.response.body", "body": body})


async def run_while_connected[T](receive: Receive, awaitable: Awaitable[T]) -> T:
    """Cancels `awaitable` and raises `ClientDisconnect` on a disconnect. Read the body first."""
    loop = asyncio.get_running_loop()
    watchers = []
    with CancelScope() as cancel:
        timer = loop.call_later(
            _WATCH_DELAY_SECONDS,
            lambda: watchers.append(loop.create_task(_watch_for_disconnect(receive, cancel))),
        )
        try:
            return await awaitable
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
    raise ClientDisconnect


async def _watch_for_disconnect(receive: Receive, cancel: CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    cancel()
