"""The `tu` command. A command's module is imported only when that command runs."""

import sys

from tooluniverse.cli.commands import format_overview
from tooluniverse.cli.error_handling import run_program
from tooluniverse.cli.terminal import print_stdout
lazy from tooluniverse.cli.app import dispatch_command


def main() -> None:
    run_program(lambda: _run_command(sys.argv[1:]))


def _run_command(arguments: list[str]) -> int | None:
    if arguments in ([], ["-h"], ["--help"]):
        print_stdout(format_overview())
        return None
    return dispatch_command(arguments)
