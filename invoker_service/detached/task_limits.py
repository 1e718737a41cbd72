"""The bounds on stored tasks, and the failures that report them."""

from invoker_service.state.tasks import TaskLimitError, TaskLimits, TaskUsage
from mesh_core import limits
from mesh_core.model.outcome import Failure, Reason, Report

SUBMISSION_LIMITS = TaskLimits(
    TaskUsage(
        limits.MAX_UNFINISHED_TASKS_PER_CALLER,
        limits.MAX_TASKS_PER_CALLER,
        limits.MAX_TASK_BYTES_PER_CALLER,
    ),
    TaskUsage(limits.MAX_UNFINISHED_TASKS, limits.MAX_TASKS, limits.MAX_TASK_BYTES),
)
# Past these, a queued task is not sent. The result of a task that was sent is always stored.
SEND_LIMITS = TaskLimits(
    *(usage._replace(byte_count=2 * usage.byte_count) for usage in SUBMISSION_LIMITS)
)
# A slow call can continue without a task, so it leaves half of the store to submissions.
ADOPTION_LIMITS = TaskLimits(
    *(TaskUsage(*(limit // 2 for limit in usage)) for usage in SUBMISSION_LIMITS)
)

_RETENTION = f"{limits.TASK_RETENTION_SECONDS // 3600} hours"


def build_refusal(error: TaskLimitError) -> Failure:
    usage = SUBMISSION_LIMITS.total if error.is_total else SUBMISSION_LIMITS.per_principal
    limit = (
        f"{usage.unfinished_count:,} unfinished tasks",
        f"{usage.task_count:,} stored tasks",
        f"{usage.byte_count >> 20:,} MiB of task arguments and results",
    )[error.field_index]
    owner = "The mesh" if error.is_total else "This caller"
    cause = error.cause or f"{owner} has reached its limit of {limit}."
    step = "Wait for a task to end, or cancel one with `tu task cancel ID`."
    if error.field_index:
        step = f"Wait for earlier tasks to expire, {_RETENTION} after they end."
    next_steps = (step, "Or run the call without a task, alone or with `tu batch`.")
    message = f"{cause} The call was not sent."
    return Failure(Reason.OVERLOADED, message, next_steps=next_steps, report=Report())
