"""The exceptions that a Python tool raises to classify its failure."""

from typing import Any, ClassVar


class ToolError(Exception):
    """A tool failure. If `retriable` is set, the mesh may retry a `repeatable` call."""

    default_next_steps: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        message: str,
        error_type: str | None = None,
        retriable: bool = False,
        next_steps: list[str] | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.error_type = error_type or type(self).__name__
        self.retriable = retriable
        self.next_steps = list(next_steps or self.default_next_steps)
        self.details = details or {}

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": self.error_type,
            "message": self.message,
            "retriable": self.retriable,
            "next_steps": self.next_steps,
            "details": self.details,
        }


class _TypedError(ToolError):
    default_retriable: ClassVar[bool] = False

    def __init__(
        self,
        message: str,
        retriable: bool | None = None,
        next_steps: list[str] | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        retriable = self.default_retriable if retriable is None else retriable
        super().__init__(message, None, retriable, next_steps, details)


class ToolAuthError(_TypedError):
    """A credential is missing or was rejected."""

    default_next_steps = ("Check the tool's API key.",)


class ToolRateLimitError(_TypedError):
    """The tool's backing service rate-limited the call."""

    default_retriable = True
    default_next_steps = ("Wait, then try again.",)


class ToolUnavailableError(_TypedError):
    """The tool's backing service is unreachable."""

    default_retriable = True
    default_next_steps = ("Try again later.",)


class ToolValidationError(_TypedError):
    """The arguments are invalid."""

    default_next_steps = ("Correct the arguments and call again.",)


class ToolConfigError(_TypedError):
    """The tool's configuration is invalid."""

    default_next_steps = ("Check the tool's config.",)


class ToolDependencyError(_TypedError):
    """The tool needs a package that is not installed."""

    default_next_steps = ("Install the missing package.",)


class ToolServerError(_TypedError):
    """The tool or its backing service had an internal error."""

    default_retriable = True
