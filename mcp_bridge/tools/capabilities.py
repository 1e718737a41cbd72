"""The input requests that a handshake-based client can answer, as flags that fit a session id."""

from functools import lru_cache

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CallerInput

# Each flag's capability path, and the first protocol version that defines it. `roots.listChanged`
# is absent, since the mesh does not forward that notification.
_CAPABILITY_BY_FLAG = {
    "e": (("elicitation",), "2025-06-18"),
    "f": (("elicitation", "form"), "2025-11-25"),
    "u": (("elicitation", "url"), "2025-11-25"),
    "s": (("sampling",), "2024-11-05"),
    "c": (("sampling", "context"), "2025-11-25"),
    "t": (("sampling", "tools"), "2025-11-25"),
    "r": (("roots",), "2024-11-05"),
}


def encode_capabilities(capabilities: JsonObject, version: str) -> str:
    """Omits the `capabilities` that protocol `version` does not define."""
    return "".join(
        flag
        for flag, (path, first_version) in _CAPABILITY_BY_FLAG.items()
        if version >= first_version and has_capability(capabilities, *path)
    )


@lru_cache(maxsize=128)
def decode_capabilities(flags: str) -> CallerInput | None:
    """The result is cached, so do not modify it."""
    capabilities: JsonObject = {}
    for flag, (path, _) in _CAPABILITY_BY_FLAG.items():
        node = capabilities
        for key in path if flag in flags else ():
            node = node.setdefault(key, {})
    return CallerInput(capabilities) if capabilities else None


def has_capability(capabilities: object, *path: str) -> bool:
    node = capabilities
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return isinstance(node, dict)
