"""Restricts benchmarks to loopback, since ToolUniverse 1.5.7 may send requests when it loads."""

import os
import sys

_UNSHARE_COMMAND = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
)


def isolate_network():
    """Re-executes this program in a new network namespace, unless it is already in one."""
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux, for a network namespace. Run them in a container.")
    if not is_isolated():
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = [*_UNSHARE_COMMAND, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, environment | {"BENCH_ISOLATED": "1"})


def is_isolated():
    return os.environ.get("BENCH_ISOLATED") == "1"
