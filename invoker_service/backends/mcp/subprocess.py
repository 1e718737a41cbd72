"""The command, environment, stderr buffer and termination of a stdio upstream's subprocess."""

import atexit
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import Any

from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.file_descriptors import restore_descriptor_limit
from mesh_core.runtime.proxy import get_network_environment
from mesh_core.secrets.redaction import redact_tail
from mesh_core.secrets.references import iter_secret_values, resolve_secrets
from mesh_core.settings import read_variables

# Enough to locate programs, the user's directories and the locale. None contains a secret.
_INHERITED_ENV_NAMES = (
    *("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"),
    *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROGRAMFILES"),
    *("PROCESSOR_ARCHITECTURE", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "USERNAME", "USERPROFILE"),
)
_TAIL_BYTES = 2000
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Excludes a group that has been killed, since its id may be reused.
_live_groups: set[ProcessGroup] = set()


class ProcessSpec:
    """An upstream's command and environment, with secrets resolved. Raises `ConfigError`."""

    def __init__(self, upstream: UpstreamSpec) -> None:
        passed_env = read_variables(upstream.pass_env)
        configured_env = {name: resolve_secrets(value) for name, value in upstream.env.items()}
        # Programs read these in either letter case, so `env` must override both spellings.
        overrides = set(map(str.upper, configured_env))
        parent_env = get_network_environment()
        network_env = {k: v for k, v in parent_env.items() if k.upper() not in overrides}
        self.env = read_variables(_INHERITED_ENV_NAMES) | passed_env | network_env | configured_env
        self.command = [resolve_secrets(argument) for argument in upstream.command]
        self.options: dict[str, Any] = {"env": self.env, "cwd": upstream.cwd or None}
        if sys.platform == "win32":
            # Windows finds `npx.cmd` only under its full name.
            self.command[0] = shutil.which(self.command[0]) or self.command[0]
            self.options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        else:
            self.options["start_new_session"] = True
            self.command = restore_descriptor_limit(self.command, self.env, upstream.cwd)
        referenced_values = iter_secret_values((*upstream.command, *upstream.env.values()))
        self.secrets = {*referenced_values, *passed_env.values()}


class StderrBuffer:
    """The tail of a subprocess's output. `str()` returns it with secrets redacted."""

    def __init__(self, secrets: Collection[str] = ()) -> None:
        self._secrets = secrets
        # Exceeds `_TAIL_BYTES`, to find an escaped secret that spans the truncation point.
        self._capacity = _TAIL_BYTES + 6 * max(map(len, secrets), default=0)
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data[-self._capacity :])[-self._capacity :]

    def __str__(self) -> str:
        tail = redact_tail(self._data, self._secrets, _TAIL_BYTES)
        return _TERMINAL_CODES.sub("", tail.decode(errors="replace")).strip()


class ProcessGroup:
    """A subprocess and its descendants, which are killed when this process exits."""

    def __init__(self, pid: int) -> None:
        self._pid, self._parent_pid = pid, os.getpid()
        _live_groups.add(self)

    def kill(self, *, graceful: bool = False) -> None:
        """Sends SIGTERM if `graceful`, and otherwise SIGKILL."""
        # A fork must not signal its parent's subprocesses.
        if self not in _live_groups or self._parent_pid != os.getpid():
            return
        # Windows has no graceful termination, and finds descendants only while their parent runs.
        if not graceful or sys.platform == "win32":
            _live_groups.discard(self)
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(self._pid)], capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGTERM if graceful else signal.SIGKILL)


@atexit.register
def _kill_live_groups() -> None:
    for group in list(_live_groups):
        group.kill()
