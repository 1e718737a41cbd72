"""Resolves URIs and prompt names to upstreams for one caller, and enforces read access.

Access rules name tools, and a resource can contain any data that its server's tools can access. So
an upstream's resources and prompts require permission for all of its tools. Other callers can read
only the links that their own calls returned, and the pages of the tools that they may use.

Colliding claims are each listed in qualified form. The unqualified form still resolves to the
upstream that previously served it to this caller, and otherwise raises `AmbiguousNameError`.
"""

from cachetools import LRUCache

from invoker_service.catalog.resource_index import qualify_prompt_name
from invoker_service.catalog.tool_index import ToolIndex
from invoker_service.catalog.upstream import Upstream
from invoker_service.catalog.uris import parse_qualified_uri, qualify_uri
from mesh_core.errors import MeshError
from mesh_core.model.mcp_apps import PAGE_SCHEME
from mesh_core.model.principal import Principal, Role
from mesh_core.model.tool import ToolSpec

_MAX_HISTORY_ENTRIES = 20_000

# The caller's id, and the hash of a public URI or prompt name, which may be of any length.
_Key = tuple[str, int]


class AmbiguousNameError(MeshError):
    """A URI or name matches more than one upstream."""


class RouteHistory:
    def __init__(self) -> None:
        # The names of the upstream and of the tool, if any, that returned each link.
        self.links = LRUCache[_Key, tuple[str, str]](_MAX_HISTORY_ENTRIES)
        # The name of the upstream that served each read.
        self.reads = LRUCache[_Key, str](_MAX_HISTORY_ENTRIES)


class Router:
    """Resolves URIs and prompt names for one principal. Valid for one request."""

    def __init__(self, tool_index: ToolIndex, principal: Principal, history: RouteHistory) -> None:
        self.tool_index, self.index = tool_index, tool_index.resource_index
        self.principal = principal
        self._history = history
        self._access_cache: dict[Upstream, bool] = {}

    def has_full_access(self, upstream: Upstream) -> bool:
        """Whether the caller may use all of the upstream's resources and prompts."""
        if upstream not in self._access_cache:
            self._access_cache[upstream] = self._can_use_all_tools(upstream)
        return self._access_cache[upstream]

    def can_read(self, upstream: Upstream, uri: str) -> bool:
        tools = self.index.pages.get(upstream, {}).get(uri, ())
        return self.has_full_access(upstream) or any(self.principal.can_use(t.spec) for t in tools)

    def resolve_uri(self, uri: str) -> tuple[Upstream, str] | None:
        """Returns the upstream and its own URI. Raises `AmbiguousNameError`."""
        if parts := parse_qualified_uri(uri):
            upstream, own_uri = self.index.upstreams.get(parts[0]), parts[1]
            is_link = upstream is self._get_link_source(uri)
            if upstream and (is_link or self._has_readable_claim(upstream, own_uri)):
                return upstream, own_uri
            return None
        claimants = self._find_best_claimants(uri)
        # A tool's definition names its page for all callers, so history must not redirect that.
        is_page = len(claimants) == 1 and uri.startswith(PAGE_SCHEME)
        if previous := self._get_link_source(uri) if is_page else self._get_previous_upstream(uri):
            return previous, uri
        if len(claimants) > 1:
            raise _build_conflict_error(uri, [qualify_uri(u.spec.name, uri) for u in claimants])
        return (claimants[0], uri) if claimants else None

    def get_public_uri(self, upstream: Upstream, uri: str) -> str:
        if uri in self.index.pages.get(upstream, ()):
            return self.index.get_public_page_uri(upstream, uri)
        others = [each for each in self._find_best_claimants(uri) if each is not upstream]
        conflicts = [each for each in others if upstream.spec.owner or not each.spec.owner]
        is_redirected = self._get_previous_upstream(uri) not in (None, upstream)
        if conflicts or is_redirected or parse_qualified_uri(uri):
            return qualify_uri(upstream.spec.name, uri)
        return uri

    def get_public_template(self, upstream: Upstream, template: str) -> str:
        conflicts = self.index.find_template_conflicts(upstream, template)
        if parse_qualified_uri(template) or any(map(self.has_full_access, conflicts)):
            return qualify_uri(upstream.spec.name, template)
        return template

    def resolve_prompt(self, name: str) -> tuple[Upstream, str] | None:
        """Returns the upstream and its own prompt name. Raises `AmbiguousNameError`."""
        best_claims = self._find_best_prompts(name)
        if len(best_claims) <= 1:
            return best_claims[0] if best_claims else None
        previous = self._history.reads.get(self._build_key(name))
        if claim := next((claim for claim in best_claims if claim[0].spec.name == previous), None):
            return claim
        raise _build_conflict_error(name, [qualify_prompt_name(*claim) for claim in best_claims])

    def get_public_prompt_name(self, upstream: Upstream, name: str) -> str:
        full_name = upstream.spec.tool_prefix + name
        is_unique = self._find_best_prompts(full_name) == [(upstream, name)]
        return full_name if is_unique else qualify_prompt_name(upstream, name)

    def grant_link(self, upstream: Upstream, uri: str, tool_name: str) -> str:
        """Lets the caller read a link that `upstream` returned. Returns its public URI."""
        public_uri = self.get_public_uri(upstream, uri)
        # A client may fetch an https URI directly, so it must not change.
        if public_uri != uri and uri.startswith("https://"):
            return uri
        self._history.links[self._build_key(public_uri)] = upstream.spec.name, tool_name
        return public_uri

    def record_read(self, upstream: Upstream, public_name: str) -> None:
        self._history.reads[self._build_key(public_name)] = upstream.spec.name

    def has_read(self, upstream: Upstream, public_name: str) -> bool:
        return self._history.reads.get(self._build_key(public_name)) == upstream.spec.name

    def _can_use_all_tools(self, upstream: Upstream) -> bool:
        spec, principal = upstream.spec, self.principal
        if principal.role is Role.ADMIN or (principal.is_unrestricted and not spec.owner):
            return True
        # Publishing one of a tunnel agent's tools grants no access to its resources.
        tools = [tool.spec for tool in self.index.tools[upstream] if not tool.is_published]
        # An upstream with no tools requires permission for any tool that it could add.
        any_tool = ToolSpec(f"{spec.tool_prefix}*", {}, spec.name, "*", spec.private_prefix)
        return all(map(principal.can_use, tools or [any_tool]))

    def _find_best_claimants(self, uri: str) -> list[Upstream]:
        for group in self.index.iterate_claimants(uri):
            if claimants := [upstream for upstream in group if self.can_read(upstream, uri)]:
                return claimants
        return []

    def _find_best_prompts(self, name: str) -> list[tuple[Upstream, str]]:
        claims = [c for c in self.index.prompt_claims.get(name, ()) if self.has_full_access(c[0])]
        return [each for each in claims if not each[0].spec.owner] or claims

    def _has_readable_claim(self, upstream: Upstream, uri: str) -> bool:
        groups = self.index.iterate_claimants(uri)
        return self.can_read(upstream, uri) and any(upstream in group for group in groups)

    def _get_link_source(self, public_uri: str) -> Upstream | None:
        """Returns the upstream that returned the link, if the caller may still use its source."""
        name, tool_name = self._history.links.get(self._build_key(public_uri), ("", ""))
        upstream, tool = self.index.upstreams.get(name), self.tool_index.tools.get(tool_name)
        can_use_tool = tool and self.principal.can_use(tool.spec)
        return upstream if upstream and (can_use_tool or self.has_full_access(upstream)) else None

    def _get_previous_upstream(self, uri: str) -> Upstream | None:
        if link_source := self._get_link_source(uri):
            return link_source
        upstream = self.index.upstreams.get(self._history.reads.get(self._build_key(uri), ""))
        return upstream if upstream and self._has_readable_claim(upstream, uri) else None

    def _build_key(self, name: str) -> _Key:
        return self.principal.id, hash(name)


def _build_conflict_error(name: str, alternatives: list[str]) -> AmbiguousNameError:
    choices = " or ".join(repr(each[:500]) for each in alternatives[:10])
    return AmbiguousNameError(f"Several upstreams expose {name[:200]!r}. Use {choices}.")
