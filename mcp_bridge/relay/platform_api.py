"""Serves published tools with the hosted platform's API: a public lookup and a call route."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from mcp_bridge.http.asgi import run_while_connected
from mcp_bridge.http.json_api import build_response, build_route, get_token_credentials, read_json
from mcp_bridge.http.status_codes import get_outcome_status
from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason
from mesh_core.model.result_values import get_warnings, to_plain_value
from mesh_core.sharing.index import SharingIndex
from mesh_core.sharing.platform import CALL_PATH, LOOKUP_PATH
from mesh_core.sharing.publication import Publication

_SUSPENDED_FAILURE = Failure(
    Reason.UNAVAILABLE,
    "This tool is suspended, because its definition was changed or removed.",
    next_steps=("Contact the mesh's admin to republish it.",),
)


class _CallRequest(msgspec.Struct):
    tool: str
    # Raw JSON, which only the invoker parses.
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def describe_publication(sharing_index: SharingIndex, publication: Publication) -> JsonObject:
    """Returns the public fields of `publication`, without the computer and its other tools."""
    return {
        "id": publication.id,
        "tool_type": "remote-mcp",
        "name": publication.title,
        "mesh_name": publication.tool_name,
        "description": publication.definition.get("description") or "",
        "input_schema": publication.definition.get("parameter") or {"type": "object"},
        "status": sharing_index.get_publication_state(publication),
        "published_at": publication.published_at,
    }


class PlatformApi:
    def __init__(self, index: SharingIndex, invoker: Invoker, authenticator: Authenticator) -> None:
        self._index = index
        self._invoker = invoker
        self._authenticator = authenticator
        self.routes = [
            build_route(LOOKUP_PATH + "/{uuid}", self._get_publication, "GET"),
            build_route(CALL_PATH, self._call_tool, "POST"),
        ]

    async def _get_publication(self, request: Request) -> Response:
        publication = self._find_publication(request.path_params["uuid"])
        return build_response(describe_publication(self._index, publication))

    async def _call_tool(self, request: Request) -> Response:
        credentials = get_token_credentials(request)
        caller = await self._authenticator.authenticate(credentials, CALLER_ROLES)
        body = await read_json(request, _CallRequest)
        publication = self._find_publication(body.tool)
        outcome: Outcome = _SUSPENDED_FAILURE
        if self._index.get_publication_state(publication) != "suspended":
            # Call by UUID, which unlike the name cannot refer to another tool.
            call = Call(publication.id, bytes(body.arguments), caller)
            outcome = await run_while_connected(request.receive, self._invoker.invoke(call))
        return build_response(_serialize_outcome(outcome), *get_outcome_status(outcome))

    def _find_publication(self, uuid: str) -> Publication:
        if publication := self._index.publications.get(uuid.lower()):
            return publication
        raise NotFoundError(f"No published tool has UUID {uuid[:36]!r}. Request a new link.")


def _serialize_outcome(outcome: Outcome) -> JsonObject:
    warnings = get_warnings(outcome)
    body: JsonObject = {"warnings": warnings} if warnings else {}
    if isinstance(outcome, Failure):
        return body | {"detail": outcome.text, "reason": outcome.reason}
    body["result"] = to_plain_value(outcome.result)
    return body | {"stale": True} if outcome.report and outcome.report.cache == "stale" else body
