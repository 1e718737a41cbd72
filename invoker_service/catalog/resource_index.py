"""An immutable index of each upstream's claims in the shared URI and prompt namespaces.

A tunnel agent's claim has the lowest precedence, so it never displaces or renames another.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from urllib.parse import quote

from invoker_service.catalog.prefix_index import PrefixIndex
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.upstream import Upstream
from invoker_service.catalog.uris import Template, parse_qualified_uri, qualify_uri
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model import mcp_apps
from mesh_core.model.upstream import Manifest


class ResourceIndex:
    def __init__(self, manifests: dict[Upstream, Manifest], tools: Iterable[Tool]) -> None:
        """`manifests` must be sorted by rank."""
        self.manifests = manifests
        self.upstreams = {upstream.spec.name: upstream for upstream in manifests}
        self.tools: dict[Upstream, list[Tool]] = {upstream: [] for upstream in manifests}
        # For each upstream that has an app: the tools that reference each of its pages.
        self.pages: dict[Upstream, dict[str, list[Tool]]] = {}
        for tool in (tool for tool in tools if tool.upstream in manifests):
            self.tools[tool.upstream].append(tool)
            if meta := mcp_apps.get_tool_meta(tool.spec.config):
                for uri in mcp_apps.get_page_uris(meta):
                    self.pages.setdefault(tool.upstream, {}).setdefault(uri, []).append(tool)
        pairs = manifests.items()
        self.resources = {u: _index_entries("uri", m.resources) for u, m in pairs}
        self.prompts = {u: _index_entries("name", m.prompts) for u, m in pairs}
        self.templates = {u: _index_entries("uriTemplate", m.resource_templates) for u, m in pairs}
        self._template_conflicts: dict[tuple[Upstream, str], set[Upstream]] = {}

    def iterate_claimants(self, uri: str) -> Iterator[list[Upstream]]:
        """Yields groups of equal precedence: exact URIs first, then templates by literal length."""
        for is_shared in (False, True):
            yield [u for u in self._exact_claims.get(uri, ()) if bool(u.spec.owner) == is_shared]
            candidates = self._template_indexes[is_shared].find_prefixes(uri)
            matches = [(-t.literal_length, u) for u, t in candidates if t.matches(uri)]
            for _, group in groupby(sorted(matches, key=itemgetter(0)), itemgetter(0)):
                yield list(dict.fromkeys(upstream for _, upstream in group))

    def get_public_page_uri(self, upstream: Upstream, uri: str) -> str:
        """Returns the same URI for every caller, since callers share a tool's definition."""
        best_claimants = next(filter(None, self.iterate_claimants(uri)))
        is_unique = best_claimants == [upstream] and not parse_qualified_uri(uri)
        return uri if is_unique else qualify_uri(upstream.spec.name, uri)

    def find_template_conflicts(self, upstream: Upstream, text: str) -> set[Upstream]:
        """Returns the other upstreams that match some expansion with equal or higher precedence."""
        if (upstream, text) not in self._template_conflicts:
            conflicts = set(self._iterate_conflicts(upstream, Template(text)))
            self._template_conflicts[upstream, text] = conflicts - {upstream}
        return self._template_conflicts[upstream, text]

    def _iterate_conflicts(self, upstream: Upstream, template: Template) -> Iterator[Upstream]:
        prefix, templates = template.literals[0], self._template_indexes[False]
        candidates = chain(templates.find_prefixes(prefix), templates.find_extensions(prefix))
        for claimant, other in candidates:
            has_precedence = upstream.spec.owner or other.literal_length >= template.literal_length
            if claimant is not upstream and has_precedence and template.overlaps(other):
                yield claimant
        for claimant, uri in self._uri_index.find_extensions(prefix):
            if claimant is not upstream and template.overlaps(Template(uri)):
                yield claimant
        if upstream.spec.owner:
            # Equal templates only: comparing all pairs would let a tunnel agent block the invoker.
            yield from self._tunnel_agent_templates[template.literals]

    @cached_property
    def prompt_claims(self) -> dict[str, list[tuple[Upstream, str]]]:
        """Maps each prefixed or qualified name to its upstreams and their unprefixed names."""
        claims: dict[str, list[tuple[Upstream, str]]] = {}
        for upstream, prompts in self.prompts.items():
            for name in prompts:
                for key in {upstream.spec.tool_prefix + name, qualify_prompt_name(upstream, name)}:
                    claims.setdefault(key, []).append((upstream, name))
        return claims

    @cached_property
    def renamed_configs(self) -> dict[Tool, JsonObject]:
        """The `mcp` section of each tool whose page has a qualified URI."""
        configs = {}
        for upstream, pages in self.pages.items():
            uris = {uri: self.get_public_page_uri(upstream, uri) for uri in pages}
            for tool in {t for uri in pages if uris[uri] != uri for t in pages[uri]}:
                config = tool.spec.config
                meta = mcp_apps.rename_pages(mcp_apps.get_tool_meta(config), uris.__getitem__)
                configs[tool] = (config["mcp"] or {}) | {"_meta": meta}
        return configs

    @cached_property
    def can_collide(self) -> bool:
        """Whether more than one upstream claims any URI."""
        claims = (self.resources[u] or self.templates[u] or u in self.pages for u in self.manifests)
        return sum(map(bool, claims)) > 1

    @cached_property
    def _exact_claims(self) -> dict[str, list[Upstream]]:
        claims: dict[str, list[Upstream]] = {}
        for upstream, resources in self.resources.items():
            # A completion request names a template by its text.
            for uri in {*resources, *self.templates[upstream], *self.pages.get(upstream, ())}:
                claims.setdefault(uri, []).append(upstream)
        return claims

    @cached_property
    def _uri_index(self) -> PrefixIndex[tuple[Upstream, str]]:
        """The listed URIs, except those of tunnel agents."""
        upstreams = [upstream for upstream in self.manifests if not upstream.spec.owner]
        return PrefixIndex((uri, (u, uri)) for u in upstreams for uri in self.resources[u])

    @cached_property
    def _template_indexes(self) -> dict[bool, PrefixIndex[tuple[Upstream, Template]]]:
        """Keyed by whether the upstream is a tunnel agent."""
        entries: dict[bool, list[tuple[str, tuple[Upstream, Template]]]] = {False: [], True: []}
        for upstream, texts in self.templates.items():
            group = entries[bool(upstream.spec.owner)]
            group += [(each.literals[0], (upstream, each)) for each in map(Template, texts)]
        return {is_shared: PrefixIndex(group) for is_shared, group in entries.items()}

    @cached_property
    def _tunnel_agent_templates(self) -> dict[tuple[str, ...], set[Upstream]]:
        upstreams = defaultdict[tuple[str, ...], set[Upstream]](set)
        for upstream, template in self._template_indexes[True].find_extensions(""):
            upstreams[template.literals].add(upstream)
        return upstreams


def qualify_prompt_name(upstream: Upstream, name: str) -> str:
    return f"{quote(upstream.spec.name, safe='')}:{name}"


def _index_entries(key: str, entries: list[JsonObject]) -> dict[str, JsonObject]:
    entries_by_key: dict[str, JsonObject] = {}
    for entry in entries:
        if isinstance(value := entry.get(key), str):
            entries_by_key.setdefault(value, entry)
    return entries_by_key
