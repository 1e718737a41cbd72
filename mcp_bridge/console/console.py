"""The console's route table."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from mcp_bridge.console import static_files
from mcp_bridge.console.auth import ConsoleAuth, User
from mcp_bridge.console.sharing_api import RegistryOpener, SharingApi
from mcp_bridge.console.tools_api import ToolsApi
from mcp_bridge.http.json_api import build_response, build_route, get_token_credentials
from mesh_core.auth.authenticator import Authenticator
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.status import LATENCY_BOUNDS
from mesh_core.sharing.index import SharingIndex

_API_PATH = "/console/api/"

# Returns the value of the JSON response.
type _ApiHandler = Callable[[Request, User], Awaitable[object]]


class Console:
    """The console's routes. `opener` opens the registry with only the user's permissions."""

    def __init__(
        self, index: SharingIndex, invoker: Invoker, auth: Authenticator, opener: RegistryOpener
    ) -> None:
        self._invoker = invoker
        self._auth = ConsoleAuth(auth)
        tools = ToolsApi(invoker)
        sharing = SharingApi(index, invoker, opener)
        authenticated_routes: list[tuple[str, str, _ApiHandler]] = [
            ("POST", "sign-out", self._auth.sign_out),
            ("GET", "me", self._describe_user),
            ("GET", "status", self._get_status),
            ("GET", "tools", tools.search_tools),
            ("GET", "tool", tools.describe_tool),
            ("POST", "call", tools.call_tool),
            ("GET", "computers", sharing.list_computers),
            ("GET", "published", sharing.list_publications),
            ("POST", "publish", sharing.publish),
            ("POST", "unpublish", sharing.unpublish),
        ]
        sign_in_route = build_route(_API_PATH + "sign-in", self._auth.sign_in, "POST")
        self.routes = [*static_files.ROUTES, sign_in_route]
        for method, name, handler in authenticated_routes:
            serve_api = partial(self._serve_api, handler)
            self.routes.append(build_route(_API_PATH + name, serve_api, method))

    def create_sign_in_link(self, base_url: str, admin_key: str, *, is_logged: bool = False) -> str:
        """Returns a one-time link for this process. The code is a fragment, so no proxy logs it."""
        code = self._auth.create_code(admin_key, is_logged=is_logged)
        return f"{base_url.rstrip('/')}/console/#/sign-in/{code}"

    async def _serve_api(self, handler: _ApiHandler, request: Request) -> Response:
        user = await self._auth.authenticate(get_token_credentials(request).token)
        return build_response(await handler(request, user))

    async def _describe_user(self, _request: Request, user: User) -> JsonObject:
        return {"name": user.principal.name, "role": user.principal.role}

    async def _get_status(self, _request: Request, user: User) -> JsonObject:
        status = await self._invoker.get_status(user.principal)
        return {"status": status, "latency_bounds": LATENCY_BOUNDS}
