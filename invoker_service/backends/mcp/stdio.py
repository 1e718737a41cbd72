"""The stdio transport: a subprocess that reads and writes one message per line."""

import asyncio
import sys
from time import monotonic
from typing import cast

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp.duplex_transport import DuplexTransport
from invoker_service.backends.mcp.framing import LineSplitter
from invoker_service.backends.mcp.input_history import InputHistory
from invoker_service.backends.mcp.messages import McpRequestError
from invoker_service.backends.mcp.subprocess import ProcessGroup, ProcessSpec, StderrBuffer
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.asyncio_tasks import wait_for_event
from mesh_core.runtime.read_throttle import ReadThrottle

_STDOUT, _STDERR = 1, 2
# The wait after each shutdown step: closing stdin, SIGTERM and SIGKILL.
_GRACE_PERIOD_SECONDS = 1.0


class StdioTransport(DuplexTransport, asyncio.SubprocessProtocol):
    def __init__(self, backend_context: BackendContext, history: InputHistory) -> None:
        super().__init__(backend_context, history)
        self.stderr_buffer = StderrBuffer()
        self.env: dict[str, str] = {}
        # How the process ended. Empty while it runs, and if it was killed for an oversized line.
        self.exit_cause = ""
        # A `monotonic` value.
        self.exited_at = 0.0
        self._lines: LineSplitter | None = LineSplitter()
        self._throttle = ReadThrottle()
        self._process: asyncio.SubprocessTransport | None = None

    async def open(self) -> None:
        upstream = self.backend_context.upstream
        spec = ProcessSpec(upstream)
        self.secrets |= spec.secrets
        # Other callers can see stderr, so every value in `env` is redacted from it.
        self.stderr_buffer = StderrBuffer({*self.secrets, *(spec.env[key] for key in upstream.env)})
        self.env = spec.env
        try:
            await self._loop.subprocess_exec(lambda: self, *spec.command, **spec.options)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            program = repr(upstream.command[0]) + (f" in {upstream.cwd}" if upstream.cwd else "")
            message = f"Upstream {self.upstream!r} cannot start {program}: {cause}."
            next_step = "Install the program, or correct the upstream's command."
            failure = Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, (next_step,))
            raise McpRequestError(failure) from None

    async def send(self, body: bytes, request_id: int = 0) -> None:
        if self._stdin.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            raise McpRequestError(self._build_failure("does not read its stdin", Fault.UNREACHABLE))
        if not self._stdin.is_closing():
            self._stdin.writelines((body, b"\n"))
        # Writing to a subprocess that has exited closes the pipe.
        if self._stdin.is_closing():
            self._mark_broken()
            raise McpRequestError(await self._build_unsent_failure())

    async def close(self) -> None:
        await super().close()
        if self._process is None or self._close_event.is_set():
            return
        if sys.platform != "win32":
            self._stdin.close()
            await wait_for_event(self._close_event, _GRACE_PERIOD_SECONDS)
        self._group.kill(graceful=True)
        await wait_for_event(self._close_event, _GRACE_PERIOD_SECONDS)
        self._group.kill()
        await wait_for_event(self._close_event, _GRACE_PERIOD_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._stdout = cast(asyncio.ReadTransport, self._process.get_pipe_transport(_STDOUT))
        self._group = ProcessGroup(self._process.get_pid())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            self.stderr_buffer.add(data)
        elif self._lines:
            try:
                with self._throttle:
                    for line in self._lines.feed(data):
                        self._read_line(line)
            except TooLargeError as error:
                self._reject_oversized_line(self._lines, error)
                self._lines = None
                self._finalize_process()
            else:
                if self._throttle.delay and not self._stdout.is_closing():
                    self._stdout.pause_reading()
                    self._loop.call_later(self._throttle.delay, self._resume_stdout)

    def _resume_stdout(self) -> None:
        if not self._stdout.is_closing():
            self._stdout.resume_reading()

    def _read_line(self, line: bytes) -> None:
        # Some servers write non-protocol output to stdout, even on the same line as a message.
        start = 0 if line.startswith(b"{") else line.find(b'{"')
        if line and (start < 0 or not self._dispatch_message(line[start:])):
            self.stderr_buffer.add(line + b"\n")

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._mark_broken()

    def process_exited(self) -> None:
        if self._process and (self._process.get_returncode() or 0) > 0:
            self.input_router.record_crash()
        self._group.kill()
        self._mark_broken()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finalize_process()

    def _mark_broken(self) -> None:
        """`connection_lost` normally follows, but not while another process has a pipe open."""
        self.is_broken = True
        self._loop.call_later(_GRACE_PERIOD_SECONDS, self._finalize_process)

    def _finalize_process(self) -> None:
        assert self._process
        self.exit_cause = self._describe_exit() if self._lines else ""
        self.exited_at = self.exited_at or monotonic()
        self._fail_pending_requests(
            self._build_failure(self._describe_exit(), Fault.ENDPOINT_FAILED)
        )
        self._group.kill()
        if self._process.get_returncode() is not None:
            self._process.close()

    async def _build_unsent_failure(self) -> Failure:
        # The exit status and the stderr tail may not have arrived yet.
        await wait_for_event(self._close_event, _GRACE_PERIOD_SECONDS)
        return self._build_failure(self._describe_exit(), Fault.UNREACHABLE)

    def _describe_exit(self) -> str:
        code = self._process.get_returncode() if self._process else None
        if code is None:
            return "stopped responding"
        return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"

    def _build_failure(self, cause: str, fault: Fault) -> Failure:
        # An `UNREACHABLE` message is visible to other callers, so it omits this caller's output.
        is_private = self.is_established and fault is Fault.UNREACHABLE
        output = "" if is_private else self.format_stderr_tail()
        message = f"The process of upstream {self.upstream!r} {cause}.{output}"
        return Failure(Reason.UNAVAILABLE, message, fault, ("Check the upstream's command.",))

    def format_stderr_tail(self) -> str:
        tail = str(self.stderr_buffer)
        return f" Its last output:\n{tail}\n" if tail else ""
