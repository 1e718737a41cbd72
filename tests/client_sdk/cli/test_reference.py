import re

import pytest

from tests.support.processes import ROOT
from tooluniverse.cli.app import app

CLI_DOCS = (ROOT / "docs/cli.md").read_text()


def iter_commands(parent, command_path=()):
    for name in parent:
        if not name.startswith("-"):
            command = parent[name]
            if command.default_command:
                yield " ".join((*command_path, name)), command
            yield from iter_commands(command, (*command_path, name))


def list_visible_arguments(command):
    return [a for a in command.assemble_argument_collection() if a.show and not a.children]


COMMANDS = dict(iter_commands(app))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_flag_and_environment_variable_is_documented(name):
    assert re.search(rf"`tu {name}[ `]", CLI_DOCS)
    for argument in list_visible_arguments(COMMANDS[name]):
        flags = [flag for flag in argument.names if flag.startswith("--")]
        assert not flags or any(re.search(rf"{flag}(?![\w-])", CLI_DOCS) for flag in flags), flags
        assert all(variable in CLI_DOCS for variable in argument.parameter.env_var or ()), flags


def test_every_documented_flag_exists():
    defined_flags = {
        name
        for c in COMMANDS.values()
        for argument in list_visible_arguments(c)
        for name in argument.names
    }
    command_docs = CLI_DOCS.partition("## ToolUniverse 1.5.7 launchers")[0]
    documented_flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", command_docs))
    assert documented_flags - defined_flags == {"--help", "--version", "--quiet", "--verbose"}


def test_each_server_flag_has_help_text():
    arguments = COMMANDS["up"].assemble_argument_collection(parse_docstring=True)
    assert [a.name for a in arguments if a.show and not (a.children or a.parameter.help)] == []
