"""The pipeline's event hooks. Observers convert the events to metrics, spans and logs."""

from contextlib import AbstractContextManager, nullcontext

from invoker_service.context import CallContext
from mesh_core.model.call import Call
from mesh_core.model.outcome import Outcome
from mesh_core.model.tool import ToolSpec

NO_SCOPE = nullcontext()


class Observer:
    """A no-op base class. Gauges need no event: they are read from the service's status."""

    def open_call_scope(self, call: Call) -> AbstractContextManager[object]:
        """Returns a context manager around the whole call, including `on_call_end`."""
        return NO_SCOPE

    def on_call_end(
        self, context: CallContext, tool: ToolSpec | None, outcome: Outcome | None, seconds: float
    ) -> None:
        """`tool` is None for an unknown name, and `outcome` for a cancelled call."""

    def open_attempt_scope(self, tool: ToolSpec, endpoint: str) -> AbstractContextManager[object]:
        """Returns a context manager around one attempt, including `on_attempt_end`."""
        return NO_SCOPE

    def on_attempt_end(self, tool: ToolSpec, outcome: Outcome | None) -> None: ...

    def on_limiter_wait(self, tool: ToolSpec, seconds: float) -> None: ...

    def on_task_event(self, event: str) -> None:
        """`event` is `created`, `refused`, `recovered`, or the state in which a task ended."""
