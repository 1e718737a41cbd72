"""The interface of the pipeline's stages.

A blocking Python tool runs inline, on its caller's thread with no event loop, if every stage of
its chain has a synchronous implementation for that call. A stage has none by default, so a new
policy sends calls to the event loop; it is never skipped, and it cannot suspend an inline call.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass

from invoker_service.context import CallContext
from mesh_core.model.call import Call
from mesh_core.model.outcome import Outcome


class Stage(ABC):
    __slots__ = ()

    @abstractmethod
    def __call__(self, context: CallContext) -> Awaitable[Outcome]: ...

    def can_run_inline(self, call: Call) -> bool:
        """Whether this stage and all stages inside it implement `run_inline` for `call`."""
        return False

    def run_inline(self, context: CallContext) -> Outcome:
        raise NotImplementedError


@dataclass(slots=True)
class Wrapper(Stage):
    """A policy around one inner stage."""

    inner: Stage

    def is_synchronous(self, call: Call) -> bool:
        """Whether `run_inline` fully implements this policy for `call`."""
        return False

    def can_run_inline(self, call: Call) -> bool:
        return self.is_synchronous(call) and self.inner.can_run_inline(call)

    def run_inline(self, context: CallContext) -> Outcome:
        return self.inner.run_inline(context)
