"""Checks a task against its principal's current rights, which may have changed since submission."""

from dataclasses import dataclass

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.detached.task_record import TaskRecord
from mesh_core.auth.authenticator import Authenticator
from mesh_core.errors import ForbiddenError, UnauthenticatedError
from mesh_core.model.principal import ANONYMOUS, LOCAL, Principal


@dataclass(frozen=True, slots=True)
class TaskAccess:
    authenticator: Authenticator
    snapshot: ConfigSnapshot

    def authorize_task(self, record: TaskRecord) -> Principal:
        """Raises `UnauthenticatedError` or `ForbiddenError`."""
        principal = self._resolve_principal(record)
        tool = self.snapshot.find_tool(record.tool)
        if tool and not principal.can_use(tool.spec):
            raise ForbiddenError("Its API key does not allow this tool. Contact an admin.")
        return principal

    def _resolve_principal(self, record: TaskRecord) -> Principal:
        key_store = self.authenticator.key_store
        if record.principal_id == LOCAL.id:
            return LOCAL
        if record.principal_id == ANONYMOUS.id:
            if self.authenticator.requires_key:
                raise UnauthenticatedError("It has no API key, and the mesh now requires one.")
            return ANONYMOUS
        principal = key_store.get_principal(record.principal_name) if key_store else None
        if principal is None or principal.id != record.principal_id:
            raise UnauthenticatedError("Its API key was replaced. Submit it with the new key.")
        return principal
