"""A server's limit on open file descriptors. Windows has no such limit for sockets."""

import asyncio
import logging
import os
import shutil
import sys
import time
from collections.abc import Mapping

if sys.platform != "win32":
    import resource

log = logging.getLogger(__name__)

# Linux's default for `fs.nr_open`. A hard limit may be infinite, which a soft limit cannot be.
MAX_SOFT_LIMIT = 1 << 20
WARNING_FRACTION = 0.9
_LOG_INTERVAL_SECONDS = 60.0
_CHECK_INTERVAL_SECONDS = 1.0
_SAMPLE_SIZE, _MIN_OPEN_FRACTION = 32, 0.75

# Set once this process has raised its soft limit.
_original_soft_limit: int | None = None
# The last log time per level, so that a warning does not suppress a later error.
_log_times: dict[int, float] = {}


def raise_descriptor_limit() -> None:
    """Raises the soft limit, which is often 1,024, to the hard limit."""
    global _original_soft_limit
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = MAX_SOFT_LIMIT if hard == resource.RLIM_INFINITY else min(hard, MAX_SOFT_LIMIT)
    if soft == resource.RLIM_INFINITY or soft >= target:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
    except (OSError, ValueError) as error:
        log.warning("Cannot raise the file descriptor limit from %d to %d: %s", soft, target, error)
    else:
        _original_soft_limit = soft


def restore_descriptor_limit(command: list[str], env: Mapping[str, str], cwd: str) -> list[str]:
    """Wraps a subprocess's `command` so that it starts with the original soft limit.

    `select()` fails on descriptors from 1,024, and some programs close every descriptor up to the
    limit. `preexec_fn` is not used, since it forks a process that has gRPC's threads.
    """
    if _original_soft_limit is None or not (prlimit := shutil.which("prlimit")):
        return command
    program = os.path.join(cwd, command[0]) if os.sep in command[0] else command[0]  # noqa: PTH118
    # Left unwrapped, a missing program fails with the OS's own error.
    if not shutil.which(program, path=env.get("PATH", os.defpath)):
        return command
    return [prlimit, f"--nofile={_original_soft_limit}:", "--", *command]


def check_descriptor_usage() -> None:
    """Logs when few descriptors remain, since uvloop silently drops connections at the limit."""
    if sys.platform == "win32":
        return
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # The OS allocates the lowest free number, so number N is open only if usage has reached N.
    if _is_open(limit - 1):
        level, usage = logging.ERROR, f"the limit of {limit}, at which new connections fail"
    elif _is_open(int(limit * WARNING_FRACTION)):
        level, usage = logging.WARNING, f"{WARNING_FRACTION:.0%} of the limit of {limit}"
    else:
        return
    # A high descriptor may remain open after a peak, so sample the current usage.
    sample = range(0, limit, max(1, limit // _SAMPLE_SIZE))
    if sum(map(_is_open, sample)) < len(sample) * _MIN_OPEN_FRACTION:
        return
    now = time.monotonic()
    if level not in _log_times or now - _log_times[level] >= _LOG_INTERVAL_SECONDS:
        _log_times[level] = now
        hint = "Raise the hard limit (`ulimit -Hn`, or systemd's `LimitNOFILE`), or add replicas"
        log.log(level, "Open file descriptors have reached %s. %s.", usage, hint)


async def watch_descriptor_usage() -> None:
    """Checks usage until cancelled. It covers sockets outside `HttpServer`, such as gRPC's."""
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        check_descriptor_usage()


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError, OverflowError:
        return False
    return True
