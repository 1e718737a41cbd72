"""Handles requests for upstreams' resources, prompts, completions and instructions."""

import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.upstream import Upstream
from invoker_service.catalog.uris import parse_qualified_uri
from invoker_service.pipeline.executor import CallExecutor
from invoker_service.resources.app_tools import check_page, resolve_tool_name
from invoker_service.resources.instructions import build_instructions
from invoker_service.resources.rewriting import rewrite_contents, rewrite_links
from invoker_service.resources.router import AmbiguousNameError, RouteHistory, Router
from invoker_service.suspension import CallHooks
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import INSTRUCTIONS_METHOD, RESOLVE_TOOL_METHOD
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, McpResult, Outcome, Reason, Success
from mesh_core.model.principal import Principal
from mesh_core.model.resource_links import RECORD_LINKS_METHOD, RESOURCE_NOT_FOUND
from mesh_core.model.tool import remove_nulls
lazy from invoker_service.backends.mcp.messages import INVALID_PARAMS, METHOD_NOT_FOUND

# Sends params to an upstream through the pipeline, or records a request that was not routed.
Send = Callable[[Upstream | Failure, JsonObject], Awaitable[Outcome]]


class ResourceRouter:
    def __init__(self, snapshot: ConfigSnapshot, executor: CallExecutor) -> None:
        self._snapshot, self._executor = snapshot, executor
        self._history = RouteHistory()

    def route_links(self, outcome: Outcome, tool: Tool, principal: Principal) -> Outcome:
        """Rewrites the URIs in a tool's result to resolve to its upstream for `principal`."""
        router = Router(self._snapshot.tool_index, principal, self._history)
        if tool.upstream not in router.index.manifests:
            return outcome
        return _map_result(outcome, partial(rewrite_links, router, tool.upstream, tool.spec.name))

    async def forward(self, request: Call, hooks: CallHooks | None = None) -> Outcome:
        """`request` has the MCP method as its `tool`, and the params as its `arguments`."""
        method, params = request.tool, cast(JsonObject, request.arguments)
        router = Router(self._snapshot.tool_index, request.principal, self._history)

        async def send_request(target: Upstream | Failure, arguments: JsonObject) -> Outcome:
            call = dataclasses.replace(request, arguments=arguments)
            if isinstance(target, Failure):
                return await self._executor.run(call, None, target)
            tool = self._snapshot.get_request_target(target, method)
            return await self._executor.run(call, tool, hooks=hooks)

        try:
            return await _handle_request(method, params, router, send_request)
        except AmbiguousNameError as error:
            return _build_error(INVALID_PARAMS, str(error))


async def _handle_request(method: str, params: JsonObject, router: Router, send: Send) -> Outcome:
    match method, params:
        case "resources/list", _:
            return _build_result(resources=_list_resources(router))
        case "resources/templates/list", _:
            return _build_result(resourceTemplates=_list_templates(router))
        case "prompts/list", _:
            return _build_result(prompts=_list_prompts(router))
        case "resources/read", {"uri": str(uri)}:
            return await _read_resource(uri, router, send)
        case "prompts/get", {"name": str(name)}:
            return await _get_prompt(name, params, router, send)
        case "completion/complete", {"ref": dict(), "argument": dict()}:
            return await _complete_argument(params, router, send)
        case _, {"name": str(name)} if method == RESOLVE_TOOL_METHOD:
            return _build_result(name=resolve_tool_name(name, router))
        case _, {"name": str(name), "uris": list(uris)} if method == RECORD_LINKS_METHOD:
            return _build_result(renamed=_record_links(name, uris, router))
        case _ if method == INSTRUCTIONS_METHOD:
            return _build_result(instructions=build_instructions(router))
        case "resources/read" | "prompts/get" | "completion/complete", _:
            return _build_error(INVALID_PARAMS, f"The params of {method} are not valid.")
    return _build_error(METHOD_NOT_FOUND, f"The mesh does not forward {method[:200]}.")


def _record_links(tool_name: str, uris: list[str], router: Router) -> dict[str, str]:
    """Grants the links of a call that another invoker may have run. Skips qualified `uris`."""
    tool = router.tool_index.find_tool(tool_name)
    if not tool or tool.upstream not in router.index.manifests:
        return {}
    own_uris = [uri for uri in uris if not parse_qualified_uri(uri)]
    public_uris = {uri: router.grant_link(tool.upstream, uri, tool.spec.name) for uri in own_uris}
    return {uri: public_uri for uri, public_uri in public_uris.items() if public_uri != uri}


def _list_resources(router: Router) -> list[JsonObject]:
    return [
        _build_entry(entry, "uri", router.get_public_uri(upstream, uri))
        for upstream, entries in router.index.resources.items()
        for uri, entry in entries.items()
        if router.can_read(upstream, uri)
    ]


def _list_templates(router: Router) -> list[JsonObject]:
    return [
        _build_entry(entry, "uriTemplate", router.get_public_template(upstream, template))
        for upstream, entries in router.index.templates.items()
        for template, entry in entries.items()
        if router.has_full_access(upstream)
    ]


def _list_prompts(router: Router) -> list[JsonObject]:
    return [
        _build_entry(entry, "name", router.get_public_prompt_name(upstream, name))
        for upstream, entries in router.index.prompts.items()
        for name, entry in entries.items()
        if router.has_full_access(upstream)
    ]


def _build_entry(entry: JsonObject, key: str, public_name: str) -> JsonObject:
    """A null member or a missing `name` in one entry would make a client reject the whole list."""
    result = remove_nulls(entry) | {key: public_name}
    result.setdefault("name", entry[key])
    if isinstance(arguments := result.get("arguments"), list):
        result["arguments"] = [remove_nulls(each) for each in arguments if isinstance(each, dict)]
    return result


async def _read_resource(uri: str, router: Router, send: Send) -> Outcome:
    if not (route := router.resolve_uri(uri)):
        params = {"uri": uri}
        error = _build_error(RESOURCE_NOT_FOUND, f"Resource not found: {uri[:200]}", params)
        return await send(error, params)
    upstream, upstream_uri = route
    outcome = await send(upstream, {"uri": upstream_uri})
    if not (isinstance(outcome, Success) and isinstance(outcome.result, McpResult)):
        return outcome
    if upstream_uri in router.index.pages.get(upstream, ()):
        check_page(outcome.result.json, upstream, router)
    router.record_read(upstream, uri)
    if uri == upstream_uri and not router.index.can_collide:
        return outcome

    def rename_uri(each: str) -> str:
        return uri if each == upstream_uri else router.get_public_uri(upstream, each)

    return _map_result(outcome, lambda result: rewrite_contents(result, rename_uri))


async def _get_prompt(name: str, params: JsonObject, router: Router, send: Send) -> Outcome:
    if not (route := router.resolve_prompt(name)):
        return await send(_build_error(INVALID_PARAMS, f"Unknown prompt: {name[:200]}"), params)
    upstream, upstream_name = route
    outcome = await send(upstream, _select_params(params, "arguments") | {"name": upstream_name})
    router.record_read(upstream, name)
    return _map_result(outcome, partial(rewrite_links, router, upstream, ""))


async def _complete_argument(params: JsonObject, router: Router, send: Send) -> Outcome:
    match ref := params["ref"]:
        case {"type": "ref/prompt", "name": str(name)}:
            key, route = "name", router.resolve_prompt(name)
        case {"type": "ref/resource", "uri": str(uri)}:
            key, route = "uri", router.resolve_uri(uri)
        case _:
            route = None
    # Permission to read one link or page does not extend to enumerating other URIs.
    if route is None or not router.has_full_access(route[0]):
        error = _build_error(INVALID_PARAMS, "`ref` does not name a known prompt or resource.")
        return await send(error, params)
    upstream, ref = route[0], ref | {key: route[1]}
    outcome = await send(upstream, _select_params(params, "argument", "context") | {"ref": ref})
    # Version 2024-11-05 has completions but no capability for them, so every upstream is tried.
    if isinstance(outcome, Failure) and not upstream.has_completions:
        return _build_result(completion={"values": []})
    return outcome


def _map_result(outcome: Outcome, rewrite: Callable[[bytes], bytes]) -> Outcome:
    if not isinstance(outcome.result, McpResult):
        return outcome
    return replace(outcome, result=McpResult(rewrite(outcome.result.json)))


def _select_params(params: JsonObject, *keys: str) -> JsonObject:
    """Forwards only `keys`, since the caller's `_meta` applies to one hop."""
    return {key: params[key] for key in keys if params.get(key) is not None}


def _build_result(**members: object) -> Success:
    return Success(McpResult(jsonio.encode(members)))


def _build_error(code: int, message: str, data: Any = None) -> Failure:
    details = {"code": code} | ({} if data is None else {"data": data})
    return Failure(Reason.INVALID_ARGUMENTS, message, details=details)
