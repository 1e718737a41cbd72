"""An immutable index of the available tools, with all name collisions resolved."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property

import msgspec

from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_factory import build_published_spec, reuse_if_unchanged
from invoker_service.catalog.upstream import Upstream
from mesh_core.encoding import jsonio
from mesh_core.limits import MAX_TOOLS
from mesh_core.model.policy import RateLimit
from mesh_core.model.principal import LOCAL, Principal, Role
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_names import build_alias_map
from mesh_core.sharing.publication import Publication
lazy from invoker_service.catalog.resource_index import ResourceIndex


class ToolIndex:
    def __init__(
        self,
        discovered_tools: list[tuple[Upstream, dict[str, Tool]]],
        configured_tools: dict[str, Tool],
        publications: Iterable[bytes],
        errors: Iterable[str],
        tool_filter: Callable[[ToolConfig], bool] | None,
        previous: ToolIndex | None,
    ) -> None:
        self.errors = list(errors)
        self.tools = dict(configured_tools)
        discovered_tools.sort(key=lambda pair: pair[0].spec.rank)
        self._manifests = {u: u.manifest for u, _ in discovered_tools if u.manifest}
        for upstream, tools in discovered_tools:
            if upstream.spec.owner:
                tools = self._drop_shadowing_tools(upstream.spec.name, tools)
            self._add_tools(upstream.spec.name, tools)
        for encoded in publications:
            publication = msgspec.json.decode(encoded, type=Publication)
            self._add_publication(publication, previous.tools if previous else {})
        if tool_filter:
            self.tools = {n: t for n, t in self.tools.items() if tool_filter(t.full_config)}
        # Hidden until their required environment variables are set.
        names = [n for n, tool in self.tools.items() if "required_api_keys" in tool.spec.config]
        gated_names = [name for name in names if self.tools[name].get_missing_api_keys()]
        self.gated_tools = {name: self.tools.pop(name) for name in gated_names}

    def _add_tools(self, upstream: str, tools: dict[str, Tool]) -> None:
        if len(self.tools) + len(tools) > MAX_TOOLS:
            message = f"Upstream {upstream!r} is excluded: the limit is {MAX_TOOLS:,} tools."
            self.errors.append(message)
            return
        collisions = {name: self.tools[name] for name in self.tools.keys() & tools.keys()}
        self.tools |= tools | collisions
        self.errors += [
            f"Tool {name!r} of upstream {upstream!r} is excluded: {existing.spec.upstream!r} has a"
            " tool with the same name. Set `prefix` on either upstream."
            for name, existing in sorted(collisions.items())
        ]

    def _drop_shadowing_tools(self, upstream: str, tools: dict[str, Tool]) -> dict[str, Tool]:
        """Drops tools whose name would shadow another's portable name, short form or alias."""
        collisions = (tools.keys() & self._reserved_names.keys()) - self.tools.keys()
        self.errors += [
            f"Tool {name!r} of upstream {upstream!r} is excluded: it shadows another tool's alias."
            for name in sorted(collisions)
        ]
        return {name: tool for name, tool in tools.items() if name not in collisions}

    @cached_property
    def _reserved_names(self) -> dict[str, Tool]:
        """First evaluated after all tools except those of tunnel agents have been added."""
        return _index_by_alias(self.tools)

    def _add_publication(self, publication: Publication, previous_tools: dict[str, Tool]) -> None:
        if (source := self.tools.get(publication.source)) is None:
            return
        if (spec := build_published_spec(publication, source.spec)) and spec.name not in self.tools:
            policies = source.own_policy, source.inherited_policy, source.stateful
            tool = Tool(spec, source.upstream, *policies, is_published=True)
            self.tools[spec.name] = reuse_if_unchanged(tool, previous_tools.get(spec.name))

    def find_tool(self, name: str) -> Tool | None:
        """Looks up a tool by name, portable name, alias, or ToolUniverse's short form."""
        return self.tools.get(name) or self._tools_by_alias.get(name)

    @cached_property
    def _tools_by_alias(self) -> dict[str, Tool]:
        # Indexed separately, so that a private tool cannot make another's short form ambiguous.
        private_tools = {n: tool for n, tool in self.tools.items() if tool.spec.private_prefix}
        public_tools = {n: tool for n, tool in self.tools.items() if n not in private_tools}
        return _index_by_alias(private_tools) | _index_by_alias(public_tools)

    @cached_property
    def _sorted_tools(self) -> list[Tool]:
        return [self.tools[name] for name in sorted(self.tools)]

    def list_allowed_tools(self, principal: Principal) -> list[Tool]:
        if principal.role is Role.ADMIN:
            return self._sorted_tools
        return [tool for tool in self._sorted_tools if principal.can_use(tool.spec)]

    @cached_property
    def resource_index(self) -> ResourceIndex:
        return ResourceIndex(self._manifests, self.tools.values())

    def get_configs(self, tools: Iterable[Tool], principal: Principal) -> list[ToolConfig]:
        """Only `LOCAL` gets connection settings: a Python tool's may contain a literal secret."""
        sections = self.resource_index.renamed_configs if self._manifests else {}
        configs = ((t, t.full_config if principal is LOCAL else t.public_config) for t in tools)
        return [config | {"mcp": sections[t]} if t in sections else config for t, config in configs]

    @cached_property
    def version(self) -> str:
        digest = hashlib.sha256(b"".join(tool.digest for tool in self._sorted_tools))
        for upstream, manifest in self._manifests.items():
            lists = (manifest.resources, manifest.resource_templates, manifest.prompts)
            if any(lists):
                digest.update(jsonio.encode([upstream.spec.name, *lists]))
        return digest.hexdigest()[:16]

    @cached_property
    def group_limits(self) -> dict[str, RateLimit]:
        """The rate limit of each group. If its members' limits differ, the strictest applies."""
        tools = self.tools.values()
        limits = {tool.own_policy.rate_limit or tool.inherited_policy.rate_limit for tool in tools}
        group_limits = [limit for limit in limits if limit and limit.group]
        group_limits.sort(key=lambda limit: (limit.per_second, limit.burst), reverse=True)
        return {limit.group: limit for limit in group_limits}


def _index_by_alias(tools: dict[str, Tool]) -> dict[str, Tool]:
    names = build_alias_map({name: tool.spec.config for name, tool in tools.items()})
    return {alias: tools[name] for alias, name in names.items()}
