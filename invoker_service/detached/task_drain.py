"""Stops an invoker's tasks gracefully: hands over those that can move, and waits for the rest."""

import asyncio
import logging
from collections import Counter

from invoker_service.detached.held_calls import STOPPED_FAILURE
from invoker_service.detached.task_runner import TaskRunner

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_FIRST_LOG_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 30.0
_MAX_LOGGED_TOOLS = 5


class TaskDrain:
    """Implements `Drainable`."""

    def __init__(self, runner: TaskRunner, *, can_receive_input: bool) -> None:
        """`can_receive_input` means that another invoker may accept responses during the drain."""
        self._runner, self._can_receive_input = runner, can_receive_input
        self._is_aborted = False

    async def drain(self) -> None:
        self._runner.stop_accepting()
        clock = asyncio.get_running_loop().time
        log_at = clock() + _FIRST_LOG_SECONDS
        while tasks := self._runner.tasks:
            for task in tasks.values():
                if self._is_aborted or task.can_hand_over:
                    task.hand_over()
                elif task.hooks.is_waiting_for_input and not self._can_receive_input:
                    task.interrupt(STOPPED_FAILURE)
            if clock() >= log_at and not self._is_aborted:
                log_at = clock() + _LOG_INTERVAL_SECONDS
                self._log_remaining_tasks()
            await asyncio.sleep(_POLL_SECONDS)

    def abort(self) -> None:
        self._is_aborted = True

    def _log_remaining_tasks(self) -> None:
        tasks = [task for task in self._runner.tasks.values() if not task.hooks.is_handed_over]
        if not tasks:
            return
        tool_counts = Counter(task.stored.record.tool for task in tasks)
        tools = [f"{tool} ({count})" for tool, count in tool_counts.most_common(_MAX_LOGGED_TOOLS)]
        log.warning(
            "Waiting for %d running tasks, of which %d need input: %s. A second signal or "
            "--drain-timeout interrupts them: a repeatable one then runs again, and any other ends "
            "in outcome_unknown.",
            len(tasks),
            sum(task.hooks.is_waiting_for_input for task in tasks),
            ", ".join(tools),
        )
