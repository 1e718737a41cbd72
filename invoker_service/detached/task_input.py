"""Exchanges a task's input requests and their responses through its record."""

import secrets

from msgspec.structs import replace

from invoker_service.detached.task_record import EMPTY_OBJECT, TaskRecord
from invoker_service.suspension import InputRound
from mesh_core.encoding import jsonio
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.task import TaskState


def add_responses(record: TaskRecord, responses: InputResponses) -> TaskRecord:
    """Runs on any invoker. Ignores a response whose key is unknown or already answered."""
    requests = jsonio.decode(record.input_requests)
    if not (accepted := {key: value for key, value in responses.items() if key in requests}):
        return record
    unanswered = {key: value for key, value in requests.items() if key not in accepted}
    return replace(
        record,
        state=TaskState.INPUT_REQUIRED if unanswered else TaskState.WORKING,
        input_requests=jsonio.encode(unanswered),
        input_responses=jsonio.encode(jsonio.decode(record.input_responses) | accepted),
    )


class TaskInput:
    """The runner's side of the exchange."""

    def __init__(self, *, is_first_run: bool) -> None:
        self._round: InputRound | None = None
        self._has_issued_keys = not is_first_run
        # An upstream may reuse a key in another round, so all but the first round get a suffix.
        self._key_suffix = ""

    @property
    def is_round_open(self) -> bool:
        return self._round is not None and not self._round.completion.done()

    def open_round(self, input_round: InputRound) -> None:
        if self._has_issued_keys:
            self._key_suffix = f"-{secrets.token_hex(8)}"
        self._round, self._has_issued_keys = input_round, True

    def deliver_responses(self, record: TaskRecord) -> None:
        if self._round and record.input_responses != EMPTY_OBJECT:
            responses, suffix = jsonio.decode(record.input_responses), self._key_suffix
            keys = [key for key in self._round.unanswered if key + suffix in responses]
            self._round.add_responses({key: responses[key + suffix] for key in keys})

    def publish_requests(self, record: TaskRecord) -> TaskRecord:
        """Call `deliver_responses` first, since the returned record has no responses."""
        requests = self._round.unanswered if self._round and self.is_round_open else {}
        return replace(
            record,
            state=TaskState.INPUT_REQUIRED if requests else TaskState.WORKING,
            input_requests=jsonio.encode({k + self._key_suffix: v for k, v in requests.items()}),
            input_responses=EMPTY_OBJECT,
        )
