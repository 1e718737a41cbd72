"""Tracks the processes that a stdio upstream starts."""

import shlex

import psutil


def has_exited(pid):
    """Returns whether `pid` has exited. An orphan stays a zombie if PID 1 does not reap it."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.ppid() == 1
    except psutil.NoSuchProcess:
        return True


def wrap_with_helper(pid_file, command):
    """Wraps `command` in a shell, with a helper that ignores SIGTERM. All three log their PIDs."""
    redirect = f">> {shlex.quote(str(pid_file))}"
    helper = f"(trap '' TERM; exec sleep 600) & echo $! {redirect}"
    inner_command = shlex.join(["sh", "-c", f'echo $$ {redirect}; exec "$@"', "sh", *command])
    return ["sh", "-c", f"echo $$ {redirect}; {helper}; {inner_command}; true"]
