"""URL templates in which an argument fills its placeholder and cannot alter the rest."""

import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote, unquote, unquote_plus

from mesh_core.errors import ConfigError
from mesh_core.model.upstream import check_url

_URL = re.compile(r"([^/]*//[^/?#]*)([^?#]*)\??([^#]*)")
_PLACEHOLDER = re.compile(r"(\$\{(?:env|secret):\w+\}|\{[^{}]+\})")
_URL_CHARACTERS = "!$%&'()*+,/:;=?@"
_UNESCAPED_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")
# Some servers decode before they normalize, treat `\` as `/`, or ignore what follows a `;`.
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;]|\Z)")
_NEVER_SAFE_IN_PATH = frozenset("?#%\\")
_NEVER_SAFE_IN_QUERY = frozenset("&#%;")


class ArgumentError(ValueError):
    """The arguments cannot be encoded in the request."""


class UrlTemplate:
    def __init__(self, url: str, safe: Mapping[str, str]) -> None:
        """`safe` maps an argument to the characters to leave unencoded. Raises `ConfigError`."""
        match = _URL.match(url)
        if match and "{" in match[1]:
            raise ConfigError("The host in a tool's URL cannot be a placeholder. Use a literal.")
        check_url(match[1] if match else url)
        assert match
        self.origin, path, query = match.groups()
        if _DOT_SEGMENT.search(unquote(path)):
            raise ConfigError("A tool's URL must not have `.` or `..` segments. Use the full path.")
        self._path = _tokenize_template(path or "/")
        pairs = query.split("&")
        self._query = _tokenize_template(query)
        keys = [pair.partition("=")[0] for pair in pairs]
        self._key_templates = [_tokenize_template(key) for key in keys if "{" in key]
        # The decoded keys without a placeholder, and the values of the pairs without one.
        self.query_keys = [unquote_plus(key) for key in keys if key and "{" not in key]
        self.literal_query: dict[str, list[str]] = {}
        for key, _, value in (pair.partition("=") for pair in pairs if pair and "{" not in pair):
            self.literal_query.setdefault(unquote_plus(key), []).append(unquote_plus(value))
        placeholders = (*self._path[1::2], *self._query[1::2])
        self.arguments = frozenset(token[1:-1] for token in placeholders if token[0] == "{")
        self.references = [token for token in placeholders if token[0] == "$"]
        self._safe_in_path = _filter_safe_characters(safe, _NEVER_SAFE_IN_PATH)
        self._safe_in_query = _filter_safe_characters(safe, _NEVER_SAFE_IN_QUERY)

    def fill(self, values: Mapping[str, str], resolve: Callable[[str], str]) -> tuple[str, str]:
        """Returns the encoded path and query. `values` needs an entry for each of `arguments`."""
        if len(self._path) == len(self._query) == 1:
            return self._path[0], self._query[0]
        tokens = _fill_tokens(self._path, values, self._safe_in_path, resolve, "%/")
        path = "".join(tokens)
        if _DOT_SEGMENT.search(unquote(path)):
            raise ArgumentError("A URL path argument must not contain `.` or `..` segments.")
        for index in range(1, len(tokens), 2):
            # `/items/{id}` must not become the whole collection.
            if not tokens[index].strip("/") and _is_whole_segment(tokens, index):
                raise ArgumentError(f"The argument {self._path[index][1:-1]!r} cannot be empty.")
        return path, "".join(_fill_tokens(self._query, values, self._safe_in_query, resolve, "%"))

    def fill_query_keys(self, values: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Yields (argument, decoded key) for each argument in a query key, as in `?{field}=1`."""
        for tokens in self._key_templates:
            filled_key = "".join(_fill_tokens(tokens, values, self._safe_in_query, str, "%"))
            for token in tokens[1::2]:
                if token[0] == "{":
                    yield token[1:-1], unquote_plus(filled_key.partition("=")[0])


def _tokenize_template(text: str) -> list[str]:
    """Returns encoded literals at even indexes, and placeholders and references at odd ones."""
    tokens = _PLACEHOLDER.split(text)
    tokens[::2] = [_percent_encode(token, _URL_CHARACTERS) for token in tokens[::2]]
    return tokens


def _percent_encode(text: str, safe: str) -> str:
    return quote(_UNESCAPED_PERCENT.sub("%25", text), safe=safe)


def _filter_safe_characters(safe: Mapping[str, str], denylist: frozenset[str]) -> dict[str, str]:
    allowlist = set(_URL_CHARACTERS) - denylist
    return {name: "".join(allowlist.intersection(characters)) for name, characters in safe.items()}


def _fill_tokens(
    tokens: list[str],
    values: Mapping[str, str],
    safe: Mapping[str, str],
    resolve: Callable[[str], str],
    safe_in_secret: str,
) -> list[str]:
    filled_tokens = tokens.copy()
    for index in range(1, len(tokens), 2):
        token = tokens[index]
        if token[0] == "$":
            filled_tokens[index] = _percent_encode(resolve(token), safe_in_secret)
        else:
            filled_tokens[index] = quote(values[token[1:-1]], safe=safe.get(token[1:-1], ""))
    return filled_tokens


def _is_whole_segment(tokens: list[str], index: int) -> bool:
    prefix, suffix = "".join(tokens[:index]), "".join(tokens[index + 1 :])
    return prefix.endswith("/") and suffix[:1] in ("", "/")
