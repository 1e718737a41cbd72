"""Escapes control characters in untrusted text, and redirects tools' output to stderr."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from mesh_core.settings import read_variable

# Control characters except tab and newline, bidirectional controls, and lone surrogates.
_UNSAFE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ERASE_LINE = "\r\x1b[K"


def escape_unsafe(text: str) -> str:
    """Escapes unsafe characters as `\\uXXXX`, which preserves the meaning of JSON."""
    return _UNSAFE_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_one_line(value: object) -> str:
    return escape_unsafe(" ".join(str(value).split()))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 100 else f"{per_second:.3g}/s"


def print_stdout(text: str) -> None:
    print(escape_unsafe(text), flush=True)


def print_stderr(text: str) -> None:
    print(escape_unsafe(text), file=sys.stderr, flush=True)


def has_status_line() -> bool:
    return sys.stderr.isatty() and read_variable("TERM") != "dumb"


def erase_status_line() -> None:
    if has_status_line():
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


@contextmanager
def open_status_line() -> Iterator[Callable[[object], None] | None]:
    """Yields a function that overwrites one line of stderr, or None if that is not a terminal."""
    if not has_status_line():
        yield None
        return
    is_shown = False

    def show_message(message: object) -> None:
        nonlocal is_shown
        is_shown = True
        # A line that wraps cannot be overwritten.
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(
            _ERASE_LINE + format_one_line(message)[: width - 1], end="", file=sys.stderr, flush=True
        )

    try:
        yield show_message
    finally:
        if is_shown:
            erase_status_line()


@contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yields the real stdout, and redirects other output to stderr, even from C or subprocesses."""
    sys.stdout.flush()
    original_stdout = sys.stdout
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as stream, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield stream
        finally:
            original_stdout.flush()
            os.dup2(stream.fileno(), 1)
