"""The exceptions that tools raise, and the SDK's own exceptions."""

from typing import Any

from mesh_core.errors import ConfigError as ConfigError
from mesh_core.errors import MeshError as MeshError
from mesh_core.errors import NotFoundError as NotFoundError
from mesh_core.model.tool_errors import ToolAuthError as ToolAuthError
from mesh_core.model.tool_errors import ToolConfigError as ToolConfigError
from mesh_core.model.tool_errors import ToolDependencyError as ToolDependencyError
from mesh_core.model.tool_errors import ToolError as ToolError
from mesh_core.model.tool_errors import ToolRateLimitError as ToolRateLimitError
from mesh_core.model.tool_errors import ToolServerError as ToolServerError
from mesh_core.model.tool_errors import ToolUnavailableError as ToolUnavailableError
from mesh_core.model.tool_errors import ToolValidationError as ToolValidationError


class SubmissionError(MeshError):
    """`submit` returned no task. `result` is what `run_one_function` returns for that outcome."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
