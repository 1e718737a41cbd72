"""Exceptions; a failed tool call is a `Failure` instead. Messages state the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class MeshError(Exception):
    """An expected failure, shown as one message with no traceback."""


class ConfigError(MeshError, ValueError):
    """A config, flag or file was rejected, and nothing was changed."""


class TooLargeError(MeshError):
    """Input exceeded a documented limit."""


class NotFoundError(MeshError):
    """The requested object does not exist."""


class ConflictError(MeshError):
    """A concurrent write conflicted with this one."""


class UnauthenticatedError(MeshError):
    """The API key is missing, unknown or revoked."""


class ForbiddenError(MeshError):
    """The API key is valid, but lacks permission for the operation."""


class UnavailableError(MeshError):
    """A service or its storage is temporarily unavailable."""


class StaleStoreError(UnavailableError):
    """The registry's database is empty, or older than the config that a watcher already has."""


def find_close_matches(word: str, choices: Iterable[str], *, cutoff: float = 0.6) -> list[str]:
    """Returns up to three of `choices` that are similar to `word`, best match first."""
    choice_by_key = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word[:256].casefold(), choice_by_key, cutoff=cutoff)
    return [choice_by_key[match] for match in matches]


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a "Did you mean" suffix for a message, or "" if none of `choices` is similar."""
    matches = find_close_matches(word, choices)
    return f" Did you mean {matches[0]!r}?" if matches else ""
