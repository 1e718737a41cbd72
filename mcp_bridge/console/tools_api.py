"""The console API to search, describe and call tools, with the signed-in user's permissions."""

import time
from collections import Counter

import msgspec
from cachetools import TTLCache
from starlette.requests import Request

from mcp_bridge.console.auth import User
from mcp_bridge.http.asgi import run_while_connected
from mcp_bridge.http.json_api import read_json
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, NotFoundError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.result_values import get_warnings, to_plain_value
from mesh_core.model.tool import ToolConfig

PAGE_SIZE = 50
_MAX_SUMMARY_LENGTH = 200
_MAX_QUERY_LENGTH = 500
# The limit on full-text search results. Name matches do not count toward it.
_MAX_SEARCH_RESULTS = 200
# Long enough that the keystrokes of one search term share one `Invoker.list` call.
_TOOL_LIST_TTL_SECONDS = 2.0


class _CallRequest(msgspec.Struct):
    tool: str
    arguments: msgspec.Raw


def get_summary(tool: JsonObject | ToolConfig) -> str:
    description = str(tool.get("description") or "")[: 2 * _MAX_SUMMARY_LENGTH]
    return " ".join(description.split())[:_MAX_SUMMARY_LENGTH]


def serialize_outcome(outcome: Outcome, elapsed_seconds: float) -> JsonObject:
    """Serializes the result as a string, since JavaScript would round large integers."""
    value = to_plain_value(outcome.result) if outcome.result else ""
    text = value if isinstance(value, str) else msgspec.json.format(jsonio.encode(value)).decode()
    fields = {"text": text, "seconds": elapsed_seconds, "report": outcome.report}
    fields["warnings"] = get_warnings(outcome)
    if isinstance(outcome, Failure):
        return fields | {"reason": outcome.reason, "message": outcome.text}
    return fields


class ToolsApi:
    def __init__(self, invoker: Invoker) -> None:
        self._invoker = invoker
        self._tool_lists = TTLCache[Principal, dict[str, ToolConfig]](16, _TOOL_LIST_TTL_SECONDS)

    async def search_tools(self, request: Request, user: User) -> JsonObject:
        principal, params = user.principal, request.query_params
        query, category = params.get("q", "")[:_MAX_QUERY_LENGTH], params.get("category", "")
        try:
            offset = max(0, int(params.get("offset", "0")))
        except ValueError:
            raise ConfigError("`offset` must be an integer.") from None
        tools = await self._get_tools(principal)
        matches = {n: c for n, c in tools.items() if not category or c["category"] == category}
        if terms := query.lower().split():
            # Substring matches on names rank first; the search index matches only whole words.
            name_matches = [name for name in matches if all(term in name.lower() for term in terms)]
            categories = [category] if category else []
            search_result = await self._invoker.search(
                query, principal, limit=_MAX_SEARCH_RESULTS, categories=categories
            )
            matches = {name: matches[name] for name in sorted(name_matches, key=len)}
            matches |= {config["name"]: config for config in search_result.tools}
        page = list(matches.values())[offset : offset + PAGE_SIZE]
        return {
            "total": len(matches),
            "tools": [{"name": tool["name"], "summary": get_summary(tool)} for tool in page],
            "categories": sorted(Counter(str(c["category"]) for c in tools.values()).items()),
        }

    async def describe_tool(self, request: Request, user: User) -> JsonObject:
        name = request.query_params.get("name", "")
        self._tool_lists.pop(user.principal, None)
        if (config := (await self._get_tools(user.principal)).get(name)) is None:
            raise NotFoundError(f"No tool named {name[:200]!r} is visible to this API key.")
        return {
            "name": name,
            "category": str(config["category"]),
            "description": str(config.get("description") or ""),
            "input_schema": config.get("parameter") or {},
            "annotations": config.get("mcp_annotations") or {},
            "examples": config.get("test_examples") or [],
        }

    async def call_tool(self, request: Request, user: User) -> JsonObject:
        body = await read_json(request, _CallRequest)
        call = Call(body.tool, bytes(body.arguments), user.principal, explain=True)
        start_time = time.monotonic()
        outcome = await run_while_connected(request.receive, self._invoker.invoke(call))
        return serialize_outcome(outcome, time.monotonic() - start_time)

    async def _get_tools(self, principal: Principal) -> dict[str, ToolConfig]:
        if (tools := self._tool_lists.get(principal)) is None:
            configs = (await self._invoker.list(principal)).tools
            tools = self._tool_lists[principal] = {config["name"]: config for config in configs}
        return tools
