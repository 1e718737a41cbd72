"""Explains why a name resolves to no tool, without revealing tools hidden from the caller."""

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.upstream import Upstream
from mesh_core.errors import find_close_matches
from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.principal import Principal
from mesh_core.model.tool import ToolSpec

# A name is compared with at most this many others, so that a failed lookup stays cheap.
_MAX_CANDIDATES = 200


def find_candidate_upstreams(
    snapshot: ConfigSnapshot, name: str, principal: Principal
) -> list[Upstream]:
    """Returns the upstreams whose prefix matches `name`, if `principal` may use such a tool."""
    return [
        upstream
        for upstream in snapshot.upstreams.values()
        if name.startswith((spec := upstream.spec).tool_prefix)
        and principal.can_use(ToolSpec(name, {}, spec.name, name, spec.private_prefix))
    ]


def find_undiscovered_upstreams(
    snapshot: ConfigSnapshot, name: str, principal: Principal
) -> list[Upstream]:
    """Returns the upstreams with pending discovery that could expose a tool named `name`."""
    return [u for u in find_candidate_upstreams(snapshot, name, principal) if u.needs_discovery]


def build_lookup_failure(snapshot: ConfigSnapshot, name: str, principal: Principal) -> Failure:
    if (tool := snapshot.gated_tools.get(name)) and principal.can_use(tool.spec):
        missing_keys = tool.get_missing_api_keys() or tool.spec.config["required_api_keys"] or ()
        message = f"Tool {name!r} requires {', '.join(missing_keys)}, which was unset at load time."
        next_steps = ("Set the API key in the environment of the process that runs the tool.",)
        return Failure(Reason.UNAVAILABLE, message, next_steps=next_steps, retriable=False)
    for upstream in find_undiscovered_upstreams(snapshot, name, principal):
        if upstream.discovery_error != "" and upstream.spec.tool_prefix:
            cause = upstream.discovery_error or "Discovery is in progress. Try again."
            message = f"The tools of {upstream.spec.name!r} are not discovered yet. {cause}"
            return Failure(Reason.UNAVAILABLE, message)
    name = name[:200]
    suggestions = find_close_matches(name, _find_similar_names(snapshot, name, principal))
    choices = " or ".join(map(repr, suggestions))
    step = f"Did you mean {choices}?" if choices else "List the tools to get valid names."
    message, details = f"Tool {name!r} was not found.", {"suggestions": suggestions}
    return Failure(Reason.UNKNOWN_TOOL, message, next_steps=(step,), details=details)


def _find_similar_names(snapshot: ConfigSnapshot, name: str, principal: Principal) -> list[str]:
    """Preselects names by prefix or suffix: a single typo leaves one half of `name` intact."""
    tools = snapshot.tools
    names = list(tools)
    if len(names) > _MAX_CANDIDATES:
        key = name.casefold()
        prefix, suffix = key[: len(key) // 2], key[len(key) // 2 :]
        names = [n for n in names if (f := n.casefold()).startswith(prefix) or f.endswith(suffix)]
        names.sort(key=lambda other: len(set(other.split("_")) ^ set(name.split("_"))))
    return [n for n in names if principal.can_use(tools[n].spec)][:_MAX_CANDIDATES]
