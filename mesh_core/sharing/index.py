"""An in-memory index of the shared computers, their leases, tools and publications."""

from collections.abc import Iterable

from msgspec.json import decode

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError, format_suggestion
from mesh_core.interfaces.registry import ChangeSet, Kind, Record
from mesh_core.model.tool import ToolConfig, convert_mcp_to_config
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import Lease, Manifest, UpstreamSpec
from mesh_core.sharing.publication import Publication, parse_publication_id


class SharingIndex:
    """Updated by `apply`, a `RegistryWatcher` listener, so reads need no registry request."""

    def __init__(self, state: ChangeSet | None = None) -> None:
        self.revision = 0
        self.computers: dict[str, UpstreamSpec] = {}
        self.leases: dict[str, Lease] = {}
        self.publications: dict[str, Publication] = {}
        self._operations: dict[str, dict[str, ToolConfig]] = {}
        if state:
            self.apply(state)

    def apply(self, changes: ChangeSet) -> None:
        self.revision = changes.revision
        changes.apply_to(self.computers, Kind.UPSTREAM, _decode_computer)
        changes.apply_to(self.leases, Kind.LEASE, lambda r: decode(r.spec, type=Lease))
        changes.apply_to(self.publications, Kind.PUBLICATION, _decode_publication)
        changes.apply_to(self._operations, Kind.MANIFEST, self._decode_operations)

    def get_operations(self, computer: str) -> dict[str, ToolConfig]:
        """Returns the last discovered tool configs of `computer`, keyed by their upstream names."""
        return self._operations.get(computer, {})

    def get_leases(self, computer: str) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.upstream == computer]

    def get_publications(self, computer: str) -> dict[str, Publication]:
        """Returns the publications of `computer`, keyed by operation."""
        return {p.operation: p for p in self.publications.values() if p.upstream == computer}

    def get_publication_state(self, publication: Publication) -> str:
        """Returns `online`, `offline` or `suspended`."""
        config = self.get_operations(publication.upstream).get(publication.operation)
        if config is None or not publication.matches_config(config):
            return "suspended"
        return "online" if self.get_leases(publication.upstream) else "offline"

    def find_computer(self, name: str) -> UpstreamSpec:
        """Finds a computer by `name`, ignoring case and spacing. Raises `NotFoundError`."""
        for computer in self.computers.values():
            if slugify_name(computer.name) == slugify_name(name):
                return computer
        raise _build_not_found_error("shared computer", name, self.computers)

    def find_operation(self, computer: UpstreamSpec, name: str) -> str:
        """Returns an operation's upstream name. `name` may include the computer's tool prefix."""
        operations = self.get_operations(computer.name)
        for candidate in (name, name.removeprefix(computer.tool_prefix)):
            if candidate in operations:
                return candidate
        raise _build_not_found_error(f"tool of {computer.name!r}", name, operations)

    def find_publication(self, target: str) -> Publication:
        """Finds a publication by UUID, discover URL or tool name."""
        name_map = {p.tool_name: p for p in self.publications.values()}
        id_match = self.publications.get(parse_publication_id(target) or "")
        if publication := id_match or name_map.get(target):
            return publication
        raise _build_not_found_error("published tool", target, name_map)

    def describe_computers(self) -> list[JsonObject]:
        """Returns the admin view of each computer and its manifest."""
        return [self._describe_computer(computer) for _, computer in sorted(self.computers.items())]

    def _describe_computer(self, computer: UpstreamSpec) -> JsonObject:
        publications, get_state = self.get_publications(computer.name), self.get_publication_state
        return {
            "name": computer.name,
            "owner": computer.owner,
            "prefix": computer.tool_prefix,
            "replicas": len(self.get_leases(computer.name)),
            "tools": [
                {
                    "name": name,
                    "mesh_name": computer.tool_prefix + name,
                    "description": str(config.get("description") or ""),
                    "input_schema": config.get("parameter") or {},
                }
                for name, config in self.get_operations(computer.name).items()
            ],
            "published": [
                {"id": p.id, "tool": name, "mesh_name": p.tool_name, "status": get_state(p)}
                for name, p in publications.items()
            ],
        }

    def _decode_operations(self, record: Record) -> dict[str, ToolConfig] | None:
        if record.name not in self.computers:
            return None
        operations: dict[str, ToolConfig] = {}
        for tool in decode(record.spec, type=Manifest).tools:
            if isinstance(name := tool.get("name"), str):
                operations.setdefault(name, convert_mcp_to_config(tool, name, record.name))
        return operations


def _decode_publication(record: Record) -> Publication:
    return decode(record.spec, type=Publication)


def _decode_computer(record: Record) -> UpstreamSpec | None:
    upstream = decode(record.spec, type=UpstreamSpec)
    return upstream if upstream.owner else None


def _build_not_found_error(object_type: str, name: str, choices: Iterable[str]) -> NotFoundError:
    hint = format_suggestion(name, choices) or " `tu computers` lists the valid names."
    return NotFoundError(f"No {object_type} is named {name[:200]!r}.{hint}")
