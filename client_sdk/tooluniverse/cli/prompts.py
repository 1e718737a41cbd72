"""Answers a tool's elicitation requests on the terminal."""

import sys
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import get_properties
from tooluniverse.cli.forms import FormField, parse_boolean
from tooluniverse.cli.terminal import erase_status_line, format_one_line, print_stderr
from tooluniverse.elicitation import ElicitationRequest


class _RefusalError(Exception):
    """The user ended the request. The argument is the action: decline or cancel."""


def prompt_user(request: ElicitationRequest) -> JsonObject | str:
    """An `elicitation_handler`."""
    erase_status_line()
    print_stderr(f"{format_one_line(request.tool)} asks:")
    # The prefix distinguishes the upstream's lines from this program's.
    for line in request.message.splitlines():
        print_stderr(f"  | {line}")
    try:
        if request.url is not None:
            _confirm_url(request.url)
            return {}
        schema = request.requested_schema or {}
        if fields := [FormField(name, schema) for name in get_properties(schema)]:
            return _fill_form(fields)
        _confirm("Accept? [y/N] ")
        return {}
    except _RefusalError as refusal:
        return str(refusal)


def _confirm_url(url: str) -> None:
    print_stderr(f"URL:  {format_one_line(url)}\nHost: {format_one_line(_format_host(url))}")
    _confirm("If you trust this host, open the URL in your browser. Continue? [y/N] ")


def _format_host(url: str) -> str:
    """Returns the host as a browser resolves it, in ASCII, which exposes look-alike characters."""
    with suppress(ValueError):
        if host := urlsplit(url.replace("\\", "/")).hostname:
            host = host.encode("idna").decode()
            return f"{host} (Punycode: it may imitate another name)" if "xn--" in host else host
    return "none (this is not a valid web address)"


def _confirm(prompt: str) -> None:
    if not _read_value(prompt, lambda line: parse_boolean(line or "n")):
        raise _RefusalError("decline")


def _fill_form(fields: list[FormField]) -> JsonObject:
    print_stderr("Enter :decline to refuse, or :cancel to dismiss the request.")
    while True:
        for field in fields:
            for line in field.format_help():
                print_stderr(f"  {line}")
            # An edit offers the previous value as the default.
            field.default = _read_value(field.format_prompt(), field.parse_line)
        if len(fields) == 1 or _read_value("Send? [Y/n/edit] ", _parse_review):
            return {field.name: field.default for field in fields}


def _parse_review(line: str) -> bool:
    """Returns True to send the form, and False to edit it."""
    if line.lower() in ("e", "edit"):
        return False
    if not parse_boolean(line or "y"):
        raise _RefusalError("decline")
    return True


def _read_value[T](prompt: str, parse: Callable[[str], T]) -> T:
    """Prompts until `parse` accepts a line."""
    while True:
        print(prompt, end="", file=sys.stderr, flush=True)
        if not (data := sys.stdin.buffer.readline()):
            print_stderr("")
            raise _RefusalError("cancel")
        try:
            if (line := data.decode(sys.stdin.encoding).strip()) in (":decline", ":cancel"):
                raise _RefusalError(line.removeprefix(":"))
            return parse(line)
        except ValueError as error:
            print_stderr(f"  {format_one_line(error)}")
