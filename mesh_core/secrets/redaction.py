"""Redacts known secrets from values before they are output.

Upstreams echo credentials in errors and page links, so each secret is also matched percent-encoded
and backslash-escaped. A value in which no secret occurs is returned unchanged.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any
lazy import json

from msgspec.structs import replace

from mesh_core.limits import MAX_DEPTH
from mesh_core.model.outcome import Failure, JsonResult, McpResult, NativeResult

# A shorter value is not treated as a secret, since it would match unrelated text.
_MIN_SECRET_LENGTH = 4
# Redacting a shorter value, such as the public token `demo`, would corrupt a successful result.
_MIN_SECRET_LENGTH_IN_DATA = 8

_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")
_ESCAPED_ALPHANUMERIC = re.compile(r"\\u00(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
# An HTTP path may contain `@`. In any other URL, an unescaped password may contain `/`.
_USERINFO = re.compile(r"(?i)^(https?://)[^/]*@|^(?!https?:)([^/]*//).*@")

type _Span = tuple[int, int]


def redact_secrets(value: Any, secrets: Collection[str]) -> Any:
    """Redacts the strings, bytes and exceptions in `value` and in its built-in containers."""
    return _redact_value(value, secrets, {}, 0) if secrets else value


def redact_json(
    data: bytes, secrets: Collection[str], min_length: int = _MIN_SECRET_LENGTH_IN_DATA
) -> bytes:
    """Rewrites only the JSON strings that contain a secret of `min_length` characters or more."""
    secrets = [secret for secret in secrets if len(secret) >= min_length]
    if not (secrets and _find_spans(text := data.decode(), secrets)):
        return data

    def redact_string(match: re.Match[str]) -> str:
        string = json.loads(match[0]) if "\\" in match[0] else match[0][1:-1]
        spans = _find_spans(string, secrets)
        return json.dumps(_mask_spans(string, spans)) if spans else match[0]

    return _JSON_STRING.sub(redact_string, text).encode()


def redact_failure(failure: Failure, secrets: Collection[str]) -> Failure:
    if not secrets:
        return failure
    result = failure.result
    if isinstance(result, McpResult | JsonResult):
        result = replace(result, json=redact_json(result.json, secrets, _MIN_SECRET_LENGTH))
    elif result:
        result = NativeResult(redact_secrets(result.value, secrets))
    names = ("message", "next_steps", "details", "warnings")
    fields = {name: redact_secrets(getattr(failure, name), secrets) for name in names}
    return replace(failure, result=result, **fields)


def redact_tail(output: bytes, secrets: Collection[str], size: int) -> bytes:
    """Returns the last `size` bytes of `output`. Also redacts a secret that starts earlier."""
    text, head = (data.decode(errors="surrogateescape") for data in (output, output[:-size]))
    return _mask_spans(text, _find_spans(text, secrets), len(head)).encode(errors="surrogateescape")


def redact_url(url: str, secrets: Collection[str]) -> str:
    """A short secret is redacted only where it is a whole query value or path segment."""
    spans = (
        (start, end)
        for start, end in _find_spans(url, secrets)
        if end - start >= _MIN_SECRET_LENGTH_IN_DATA
        or (url.endswith(("=", "/"), 0, start) and url[end : end + 1] in "&#/;?")
    )
    return _mask_spans(url, spans)


def strip_url_credentials(url: str) -> str:
    """Returns `url` for messages and labels, without its user, password and query."""
    base_url, _, query = url.partition("?")
    if "@" in query.partition("=")[0] and not url.lower().startswith("http"):
        # The `?` is an unescaped part of the password.
        return f"{url.partition(':')[0]}://***"
    return _USERINFO.sub(r"\1\2", base_url)


def _redact_value(value: Any, secrets: Collection[str], memo: dict[int, Any], depth: int) -> Any:
    """`memo` caches each container's result, so that a shared container is traversed once."""
    if isinstance(value, str | BaseException):
        spans = _find_spans(text := str(value), secrets)
        return _mask_spans(text, spans) if spans else value
    if isinstance(value, bytes):
        redacted_bytes = redact_tail(value, secrets, len(value))
        return value if redacted_bytes == value else redacted_bytes
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if depth > MAX_DEPTH:
        return "..."
    # A cyclic reference to the original container would expose the secrets.
    memo[id(value)] = "..."
    items = [*value, *value.values()] if isinstance(value, dict) else value
    new_items = [_redact_value(item, secrets, memo, depth + 1) for item in items]
    result: Any
    if all(new is old for new, old in zip(new_items, items, strict=True)):
        result = value
    elif isinstance(value, dict):
        result = dict(zip(new_items[: len(value)], new_items[len(value) :], strict=True))
    else:
        result = next(t for t in (list, tuple, set, frozenset) if isinstance(value, t))(new_items)
    memo[id(value)] = result
    return result


def _find_spans(text: str, secrets: Iterable[str]) -> list[_Span]:
    spans: list[_Span] = []
    for secret in map(str.strip, secrets):
        # Encoders rarely escape letters and digits, and a substring search is much faster.
        if len(secret) >= _MIN_SECRET_LENGTH and (
            _find_longest_run(secret) in text or _ESCAPED_ALPHANUMERIC.search(text)
        ):
            spans += (match.span() for match in _compile_pattern(secret).finditer(text))
    return spans


def _mask_spans(text: str, spans: Iterable[_Span], offset: int = 0) -> str:
    """Returns `text[offset:]` with each of `spans`, which may overlap, replaced by `***`."""
    parts: list[str] = []
    for start, end in sorted(spans):
        if start >= offset or (end > offset and not parts):
            parts += text[offset:start], "***"
        offset = max(offset, end)
    return "".join(parts) + text[offset:]


@lru_cache(maxsize=1024)
def _find_longest_run(secret: str) -> str:
    return max(_ALPHANUMERIC_RUN.findall(secret), key=len, default="")


@lru_cache(maxsize=1024)
def _compile_pattern(secret: str) -> re.Pattern[str]:
    return re.compile("".join(map(_build_character_pattern, re.sub(r"\\+", r"\\", secret))))


def _build_character_pattern(character: str) -> str:
    """Matches `character` literally, escaped by JSON or `repr`, or percent-encoded repeatedly."""
    # No text may match in two ways: backtracking would take exponential time on a partial secret.
    unicode_escape = f"u{ord(character):04x}"
    if _ALPHANUMERIC_RUN.match(character):
        return rf"(?:{character}|\\?(?i:{unicode_escape}))"
    percent_form = "".join(f"%(?:25)*{byte:02x}" for byte in character.encode(errors="replace"))
    if character == "\\":
        return rf"(?i:\\(?:{unicode_escape})?|{percent_form}){{1,64}}+"
    escapes = (quote(character)[1:-1].removeprefix("\\") for quote in (json.dumps, repr))
    forms = {character, unicode_escape, *escapes, "+" if character == " " else character}
    # JSON that is nested in a JSON string doubles each backslash.
    escape_form = "|".join(map(re.escape, sorted(forms))).replace(r"\\", r"\\++")
    return rf"\\{{0,4}}+(?i:{percent_form}|{escape_form})"
