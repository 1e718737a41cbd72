"""Converts a command's exception to one error message and an exit code."""

import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

from mesh_core.errors import ConfigError, MeshError, TooLargeError
from tooluniverse.cli.terminal import print_stderr


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    REJECTED = 2
    # The codes that a shell reports for a process killed by SIGINT or SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def _run_for_exit_code(command: Callable[[], int | None]) -> int:
    try:
        code = command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        return ExitCode.PIPE_CLOSED
    except MeshError as error:
        print_stderr(f"Error: {error}")
        is_rejected = isinstance(error, ConfigError | TooLargeError)
        return ExitCode.REJECTED if is_rejected else ExitCode.FAILED
    except OSError as error:
        cause = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}"
        print_stderr(f"Error: {cause}. Check the path, permissions and disk.")
        return ExitCode.FAILED
    return code or ExitCode.OK


def run_program(command: Callable[[], int | None]) -> NoReturn:
    # At the default threshold, the GC traverses a large catalog many times while it loads.
    gc.set_threshold(10_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe uses a legacy code page, which cannot encode every name.
        sys.stdout.reconfigure(encoding="utf-8")
    code = _run_for_exit_code(command)
    # Exit handlers of tools must not append output to the result or write to a closed pipe.
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY) if code == ExitCode.PIPE_CLOSED else 2, 1)
    sys.exit(int(code))
