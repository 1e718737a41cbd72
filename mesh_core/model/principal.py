"""The identity and permissions of a caller, independent of how it authenticated."""

from collections.abc import Sequence
from enum import StrEnum
from fnmatch import fnmatchcase

import msgspec

from mesh_core.model.policy import RateLimit
from mesh_core.model.tool import ToolSpec
from mesh_core.model.tool_names import get_portable_name


class Role(StrEnum):
    ADMIN = "admin"  # all permissions
    SERVICE = "service"  # watch, record manifests and leases, and relay other principals
    CALLER = "caller"  # list and call tools
    COMPUTER = "computer"  # share tools through a tunnel


class Principal(msgspec.Struct, frozen=True):
    name: str
    role: Role
    # Keys the caller's sessions, cache entries, quota and idempotency records. Unlike `name`, it
    # is never reused. Empty for code in this process.
    id: str = ""
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()
    quota: RateLimit | None = None

    @property
    def is_unrestricted(self) -> bool:
        """Whether the role is `CALLER` with access to every non-private tool."""
        return self.role is Role.CALLER and self.allow == ("*",) and not self.deny

    def can_use(self, tool: ToolSpec) -> bool:
        if self.role is Role.ADMIN:
            return True
        if self.is_unrestricted:
            return not tool.private_prefix
        if self.role is not Role.CALLER:
            return False
        names = {tool.name, get_portable_name(tool.name)}
        # A private tool needs a pattern that starts with its `private_prefix`; `*` does not match.
        allow = [pattern for pattern in self.allow if pattern.startswith(tool.private_prefix)]
        return _match_any(names, allow) and not _match_any(names, self.deny)


def _match_any(names: set[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


# The principal of in-process calls. No network request can authenticate as it.
LOCAL = Principal("local", Role.ADMIN)
# The principal of a request without an API key, when none is required.
ANONYMOUS = Principal("anonymous", Role.CALLER, id="anonymous")
