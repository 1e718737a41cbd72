"""Marks a row in the state file for as long as its call may have run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mesh_core.errors import MeshError
from tooluniverse.cli.batch.state_file import RowState, StateFile


@dataclass(slots=True, eq=False)
class RowRecorder:
    """Implements `SendRecorder`."""

    state: StateFile
    index: int
    # None if an earlier run has marked the row, which must then stay marked.
    sent_state: RowState | None
    is_stopping: Callable[[], bool]
    # Incremented before `is_stopping` is read, so once the batch stops, 0 is final on any thread.
    possible_executions: int = 0
    write_error: OSError | None = None

    async def before_send(self) -> None:
        self.possible_executions += 1
        if self.possible_executions > 1:
            return
        try:
            if not self.is_stopping():
                await self.mark_row()
            if self.is_stopping():
                raise MeshError("The batch is stopping.")
        except BaseException as error:
            self.on_attempt_not_run()
            if isinstance(error, OSError):
                self.write_error = error
                raise MeshError(f"Cannot write {self.state.path}.") from error
            raise

    def on_attempt_not_run(self) -> None:
        self.possible_executions -= 1
        if self.sent_state and not self.possible_executions:
            # After an abort the file may be closed. A row that stays marked cannot run twice.
            with suppress(OSError, ValueError):
                self.state.set_state(self.index, RowState.NOT_RUN)

    async def mark_row(self) -> None:
        if self.sent_state:
            self.state.set_state(self.index, self.sent_state)
            await self.state.sync()
