"""A task is a call that a mesh stores and runs independently of its caller's connection."""

from enum import StrEnum

import msgspec

from mesh_core.model.input_requests import InputRequests
from mesh_core.model.outcome import Failure, Outcome, Pending, Reason, Report

NO_TASK_STORE_FAILURE = Failure(
    Reason.UNAVAILABLE,
    "Tasks need a mesh, which stores and runs them after their caller has exited.",
    next_steps=("Start one with `tu up` and connect to it, or run the call without a task.",),
    retriable=False,
    report=Report(),
)


class TaskMode(StrEnum):
    """When a call returns `TaskCreated` instead of its outcome."""

    NEVER = "never"
    # Once it has run for a while, or its upstream has made it a task. Needs a mesh's task store.
    IF_SLOW = "if_slow"
    ALWAYS = "always"


class TaskState(StrEnum):
    WORKING = "working"
    INPUT_REQUIRED = "input_required"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (TaskState.WORKING, TaskState.INPUT_REQUIRED)


class TaskInfo(msgspec.Struct, frozen=True):
    id: str
    # The tool's full name.
    tool: str
    state: TaskState
    # Unix times. `expires_at` is 0 until the task ends.
    created_at: float
    updated_at: float
    expires_at: float = 0.0
    # The tool's latest progress message.
    message: str = ""
    # The unanswered requests, in the state `input_required`. A task never reuses a key.
    input_requests: InputRequests = {}
    # Present in the states `succeeded` and `failed`, except in a listing.
    outcome: Outcome | None = None


class TaskCreated(Pending, frozen=True, kw_only=True):
    """Returned only for a call whose `task_mode` allows it, once the task is stored."""

    task: TaskInfo
