"""Authentication for the console.

Pages send a bearer token, never a cookie: a cookie would also be sent to every other port of the
host, and with cross-site requests. The token is either an API key, which any replica can verify, or
a session token that this process issued in exchange for a one-time code.
"""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from cachetools import TTLCache
from starlette.requests import Request
from starlette.responses import Response

from mcp_bridge.http.json_api import build_response, get_token_credentials, read_json
from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator, Credentials
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import MeshError, UnauthenticatedError
from mesh_core.model.principal import Principal
from mesh_core.runtime.http_server import get_peer
from mesh_core.telemetry import logs

CODE_TTL_SECONDS = 15 * 60
SESSION_TTL_SECONDS = 12 * 60 * 60
_SESSION_PREFIX = "session."
_MAX_CACHE_ENTRIES = 64


@dataclass(frozen=True, slots=True)
class User:
    principal: Principal
    token: str = field(repr=False)


class _SignInRequest(msgspec.Struct):
    code: str = ""


class ConsoleAuth:
    def __init__(self, auth: Authenticator, clock: Callable[[], float] = time.time) -> None:
        self._authenticator = auth
        # Both map the hash of a code or session token to the API key's token.
        self._codes = TTLCache[str, str](_MAX_CACHE_ENTRIES, CODE_TTL_SECONDS, clock)
        self._sessions = TTLCache[str, str](_MAX_CACHE_ENTRIES, SESSION_TTL_SECONDS, clock)
        self._logged_codes: set[str] = set()

    def create_code(self, token: str, *, is_logged: bool = False) -> str:
        """Returns a one-time code. If `is_logged`, only this process's OS user can redeem it."""
        code = secrets.token_urlsafe(24)
        if is_logged:
            self._logged_codes.add(_hash_secret(code))
        self._codes[_hash_secret(code)] = token
        return code

    def redeem_code(self, code: str) -> str:
        """Exchanges `code` for a session token. Raises `UnauthenticatedError`."""
        if (token := self._codes.pop(_hash_secret(code), None)) is None:
            hint = "Paste an API key, or restart `tu up`."
            raise UnauthenticatedError(f"This sign-in link has been used or has expired. {hint}")
        session = _SESSION_PREFIX + secrets.token_urlsafe(32)
        self._sessions[_hash_secret(session)] = token
        return session

    async def authenticate(self, token: str) -> User:
        """Verifies the API key on every call, so that revoking it invalidates its sessions."""
        if token.startswith(_SESSION_PREFIX):
            token = self._sessions.get(_hash_secret(token), "")
            if not token:
                raise UnauthenticatedError("Your session has expired. Sign in again.")
        return User(await self._authenticator.authenticate(Credentials(token), CALLER_ROLES), token)

    async def sign_in(self, request: Request) -> Response:
        code = (await read_json(request, _SignInRequest)).code
        auth_method = "link" if code else "key"
        try:
            if _hash_secret(code) in self._logged_codes:
                header_names = dict(request.scope["headers"])
                get_peer(request.scope).check_trusted(header_names, "Paste an API key.")
            session = self.redeem_code(code) if code else ""
            user = await self.authenticate(session or get_token_credentials(request).token)
        except MeshError:
            logs.log_audit_event("sign_in", principal="", outcome="refused", by=auth_method)
            raise
        name, role = user.principal.name, user.principal.role
        logs.log_audit_event("sign_in", principal=name, outcome="ok", by=auth_method)
        return build_response({"name": name, "role": role, "session": session})

    async def sign_out(self, request: Request, _user: User) -> JsonObject:
        self._sessions.pop(_hash_secret(get_token_credentials(request).token), None)
        return {}


def _hash_secret(secret: str) -> str:
    """As a lookup key, the hash prevents the comparison's timing from revealing `secret`."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
