"""Parses a command line, and runs its command."""

from collections.abc import Sequence
from typing import Any, Literal

from cyclopts import App, CycloptsError, Parameter

from mesh_core import __version__
from mesh_core.errors import ConfigError
from mesh_core.settings import Setting, set_variables
from tooluniverse.cli.commands import COMMANDS
from tooluniverse.cli.terminal import print_stdout

_LOG_LEVELS = {"-q": "error", "--quiet": "error", "-v": "debug", "--verbose": "debug"}


def create_app(name: str, **options: Any) -> App:
    return App(
        name=name,
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        **options,
    )


def execute_app(app: App, tokens: Sequence[str]) -> int | None:
    try:
        exit_code: int | None = app(tokens, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        command = " ".join((app.name[0], *(error.command_chain or ())))
        raise ConfigError(f"{str(error).rstrip()} See `{command} --help`.") from None
    return exit_code


app = create_app("tu")
for _commands in COMMANDS.values():
    for _name, _target, _summary in _commands:
        app.command(f"{__package__}.{_target}", _name, help=_summary)


def dispatch_command(arguments: Sequence[str]) -> int | None:
    tokens = list(arguments)
    while tokens and tokens[0] in _LOG_LEVELS:
        set_variables({Setting.LOG_LEVEL: _LOG_LEVELS[tokens.pop(0)]})
    if tokens[:1] == ["connect"] and "--" in tokens:
        # The parser drops `--`, which alone distinguishes a stdio command from a mistyped URL.
        separator_index = tokens.index("--")
        tokens[separator_index:] = [f"--command={token}" for token in tokens[separator_index + 1 :]]
    return execute_app(app, tokens)


def print_completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a shell's completion script."""
    print_stdout(app.generate_completion(shell=shell))
