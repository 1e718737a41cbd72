"""The stored form of a task. A field that a later release adds needs a default."""

import time

import msgspec
from msgspec.structs import replace

from invoker_service.state.tasks import NO_RUNNER, TaskLimits, TaskWrite
from mesh_core.encoding import jsonio
from mesh_core.limits import TASK_RETENTION_SECONDS
from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.outcome import Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskInfo, TaskState

EMPTY_OBJECT = b"{}"


class TaskRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    tool: str
    principal_id: str
    principal_name: str
    created_at: float
    updated_at: float
    runner: str = NO_RUNNER
    # The fencing token. It increases with each takeover.
    generation: int = 0
    # Increases with each write, so that a delayed compare-and-swap cannot match a later record.
    revision: int = 0
    state: TaskState = TaskState.WORKING
    expires_at: float = 0.0
    message: str = ""
    repeatable: bool = False
    # The write-ahead record of a call that may have been sent.
    may_have_run: bool = False
    # Whether `runner` itself may have sent it.
    is_running: bool = False
    # The store's epoch in which `may_have_run` is known to be correct.
    epoch: str = ""
    # The earlier runs that were sent, and then interrupted.
    interruption_count: int = 0
    owns_idempotency_key: bool = False
    # The endpoint's address, and the id of the upstream's task.
    upstream_task: tuple[str, str] | None = None
    # JSON objects by key: the unanswered requests, and the responses that the runner has not read.
    input_requests: bytes = EMPTY_OBJECT
    input_responses: bytes = EMPTY_OBJECT

    @property
    def is_expired(self) -> bool:
        return 0 < self.expires_at <= time.time()

    def to_info(self, outcome: Outcome | None = None) -> TaskInfo:
        times = self.created_at, self.updated_at, self.expires_at
        requests = jsonio.decode(self.input_requests)
        return TaskInfo(self.id, self.tool, self.state, *times, self.message, requests, outcome)

    def to_recovered(self, runner: str, epoch: str) -> TaskRecord:
        """Returns the record with which `runner` takes the task over, in the store's `epoch`."""
        is_interrupted = self.is_running and not self.upstream_task
        return replace(
            self,
            runner=runner,
            generation=self.generation + 1,
            state=TaskState.WORKING,
            # The record of a send may be among the writes that an earlier epoch lost.
            may_have_run=self.may_have_run or self.epoch != epoch,
            is_running=False,
            epoch=epoch,
            interruption_count=self.interruption_count + is_interrupted,
            input_requests=EMPTY_OBJECT,
            input_responses=EMPTY_OBJECT,
        )

    def to_ended(self, state: TaskState) -> TaskRecord:
        return replace(
            self,
            state=state,
            runner=NO_RUNNER,
            expires_at=time.time() + TASK_RETENTION_SECONDS,
            upstream_task=None,
            input_requests=EMPTY_OBJECT,
            input_responses=EMPTY_OBJECT,
        )

    def build_write(
        self, expected: bytes, payload: bytes | None = None, limits: TaskLimits | None = None
    ) -> TaskWrite:
        record = replace(self, revision=self.revision + 1, updated_at=time.time())
        data, expires_at = msgspec.msgpack.encode(record), self.expires_at
        return TaskWrite(
            self.id, self.principal_id, expected, data, self.runner, expires_at, payload, limits
        )


decode_record = msgspec.msgpack.Decoder(TaskRecord).decode


class _StoredCall(msgspec.Struct, frozen=True):
    """JSON values stay bytes, since MessagePack cannot represent every JSON number."""

    arguments: bytes
    id: str
    # Unix time.
    deadline: float | None
    idempotency_key: str
    use_cache: bool
    validate: bool
    explain: bool
    may_have_run: bool
    trace: dict[str, str] | None
    meta: bytes
    capabilities: bytes


def encode_call(call: Call) -> bytes:
    """Raises `TypeError`, `ValueError` or `TooLargeError` unless the arguments are JSON."""
    arguments = call.arguments
    stored_call = _StoredCall(
        arguments if isinstance(arguments, bytes) else jsonio.encode_exact(arguments),
        call.id,
        None if call.deadline is None else call.deadline - time.monotonic() + time.time(),
        call.idempotency_key,
        call.use_cache,
        call.validate,
        call.explain,
        call.may_have_run,
        call.trace,
        jsonio.encode(call.meta),
        jsonio.encode(call.input.capabilities if call.input else None),
    )
    return msgspec.msgpack.encode(stored_call)


def decode_call(data: bytes, tool: str, principal: Principal) -> Call:
    """Raises `msgspec.DecodeError`."""
    stored = msgspec.msgpack.decode(data, type=_StoredCall)
    capabilities = jsonio.decode(stored.capabilities)
    return Call(
        tool,
        stored.arguments,
        principal,
        stored.id,
        None if stored.deadline is None else stored.deadline - time.time() + time.monotonic(),
        stored.idempotency_key,
        stored.use_cache,
        stored.validate,
        stored.explain,
        stored.trace,
        jsonio.decode(stored.meta),
        may_have_run=stored.may_have_run,
        input=None if capabilities is None else CallerInput(capabilities),
    )
