"""The request and response heads that the tunnel transmits.

A request has no URL, so it can reach only the endpoint that the tunnel agent chose. Headers are
allowlisted, so the service API key is not forwarded, and an agent cannot set a cookie or redirect.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from mesh_core.sharing.tunnel.frames import ProtocolError

_ALLOWED_NAME = re.compile(
    r"accept|content-type|last-event-id|retry-after|traceparent|tracestate"
    r"|mcp-[a-z0-9!#$%&'*+.^_`|~-]+"
)
_ALLOWED_VALUE = re.compile(r"[\t -~]*")


class RequestHead(msgspec.Struct, frozen=True):
    method: Literal["GET", "POST", "DELETE"]
    headers: dict[str, str]

    @property
    def is_subscription(self) -> bool:
        """Whether this is a long-lived notification stream, which draining must not await."""
        return self.method == "GET" or self.headers.get("mcp-method") == "subscriptions/listen"


class ResponseHead(msgspec.Struct, frozen=True):
    status: Annotated[int, msgspec.Meta(ge=200, le=599)]
    headers: dict[str, str]


def filter_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns the allowlisted `headers`, with lowercase names."""
    return {
        name.lower(): value.strip()
        for name, value in headers
        if _ALLOWED_NAME.fullmatch(name.lower()) and _ALLOWED_VALUE.fullmatch(value)
    }


def decode_head[Head: (RequestHead, ResponseHead)](payload: bytes, head_type: type[Head]) -> Head:
    try:
        head = msgspec.json.decode(payload, type=head_type)
    except ValueError, RecursionError:
        raise ProtocolError("a malformed HEAD frame") from None
    return msgspec.structs.replace(head, headers=filter_headers(head.headers.items()))
