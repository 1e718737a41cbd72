"""Sessions for handshake-based protocol versions.

A session id is signed with `Principal.id`, so any replica can verify it, and an idle session uses
no memory. State exists only while a request or stream references it, or for a bounded time after
the client has modified it.
"""

import hmac
import secrets
import zlib
from weakref import WeakValueDictionary

from cachetools import TTLCache

from mcp_bridge.request_context import Session
from mcp_bridge.tools.capabilities import decode_capabilities
from mesh_core.model.principal import Principal

_SIGNATURE_LENGTH = 32
_CACHE_BYTES = 16 * 1024 * 1024
_SESSION_OVERHEAD_BYTES = 1024


class SessionStore:
    def __init__(self, idle_timeout: float) -> None:
        self._sessions = WeakValueDictionary[str, Session]()
        self._cache = TTLCache[str, Session](_CACHE_BYTES, idle_timeout, getsizeof=_estimate_size)

    def __len__(self) -> int:
        """Returns the number of sessions in memory."""
        self._cache.expire()
        return len(self._sessions)

    def has_unanswered_requests(self) -> bool:
        return any(session.unanswered_ids for session in self._sessions.values())

    def issue_id(
        self, principal: Principal, list_version: str, protocol_version: str, capability_flags: str
    ) -> str:
        """Returns a new id. It encodes `list_version`, so that a stream can detect a change."""
        prefix = _hash_version(list_version) + secrets.token_urlsafe()[:21]
        return _sign_nonce(f"{prefix}~{capability_flags}.{protocol_version}", principal)

    def find(self, session_id: str, principal: Principal) -> Session | None:
        """Returns None if the session is terminated, or was not issued to `principal`."""
        nonce = session_id[:-_SIGNATURE_LENGTH]
        expected_id = _sign_nonce(nonce, principal)
        if not hmac.compare_digest(session_id.encode(), expected_id.encode()):
            return None
        session = self._sessions.get(session_id)
        if session is None:
            # An id from an earlier release may have neither a version nor flags.
            prefix, _, version = nonce.partition(".")
            caller_input = decode_capabilities(prefix.partition("~")[2])
            session = self._sessions[session_id] = Session(session_id, version, caller_input)
        elif session.is_terminated:
            return None
        elif session_id in self._cache:
            self.save(session)
        return session

    def save(self, session: Session) -> None:
        """Stores `session` for later requests. Call it after each modification."""
        if session.id:
            self._cache[session.id] = session

    def terminate(self, session: Session) -> None:
        session.is_terminated = True
        session.subscriptions.clear()
        for cancel in list(session.requests):
            cancel()
        self.save(session)


def has_list_version(session: Session, version: str) -> bool:
    """Returns whether the tool list had `version` when `session` was issued."""
    return session.id.startswith(_hash_version(version))


def _hash_version(version: str) -> str:
    return f"{zlib.crc32(version.encode()):08x}"


def _sign_nonce(nonce: str, principal: Principal) -> str:
    return nonce + hmac.digest(principal.id.encode(), nonce.encode(), "sha256")[:16].hex()


def _estimate_size(session: Session) -> int:
    return _SESSION_OVERHEAD_BYTES + sum(map(len, session.subscriptions))
