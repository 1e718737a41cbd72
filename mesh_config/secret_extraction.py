"""Finds the literal secrets in a config and replaces them with references."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any
from urllib.parse import unquote

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.secrets import detection
from mesh_core.secrets.detection import is_likely_secret, is_possible_secret, is_secret_name
from mesh_core.secrets.references import has_reference

_INLINE_REFERENCE = re.compile(r"(\$\{(?:env|secret):\w+\})")
_QUERY_VALUE = re.compile(r"(?<=[?&])([^=&#?]+)=([^&#]+)")
# Hosted MCP servers often put the API key in the path: long hex, or mixed case with digits.
_KEY_IN_PATH = re.compile(
    r"(?<=[^/]/)(?:[0-9a-f]{32,}|(?=[\w=-]*[A-Z])(?=[\w=-]*\d)[\w=-]{24,})(?=/|$)", re.ASCII
)
_ASSIGNMENT = re.compile(r"((?:--?[\w-]+=)?([\w.-]+)(?:=|: *))(?!//)(.+)", re.DOTALL)
# In a shell command line: `NAME=value` or `--flag value`.
_SHELL_ASSIGNMENT = re.compile(r"(?<!\S)(?:([\w-]+)=|--([\w-]+) +)([^\s-]\S*)")
_JSON_KEY = re.compile(r'"([\w-]+)"\s*:')
_URL_WITHOUT_PASSWORD = re.compile(r"https?://[^/@]*(/|$)")
_NON_SECRET_HEADER = re.compile(r"(?i)accept.*|content-.*|user-agent|origin|referer|.*version")
_CONNECTION_KEYS = ("fields", "settings", "remote_info", "headers")
# These sections contain only argument names, variable names and descriptions.
_NON_SECRET_KEYS = {
    "auth_param",
    "auth_header",
    "header_params",
    "param_mapping",
    "param_styles",
    "path_aliases",
    "path_param_safe",
    "rate_limit",
    "pagination_disclosure",
}


@dataclass(frozen=True, slots=True)
class SecretExtractor:
    # Takes a secret's name and value, and returns the name of its file.
    register_secret: Callable[[str, str], str]

    def rewrite_upstream(self, spec: UpstreamSpec) -> UpstreamSpec:
        return msgspec.structs.replace(
            spec,
            urls=tuple(map(self._rewrite_server_url, spec.urls)),
            command=tuple(starmap(self._rewrite_argument, pairwise(("", *spec.command)))),
            env={name: self._extract_if_secret(name, value) for name, value in spec.env.items()},
            headers=self._rewrite_setting("headers", spec.headers),
        )

    def rewrite_tool(self, config: JsonObject) -> JsonObject:
        return config | {
            key: self._rewrite_setting(key, value)
            for key, value in config.items()
            if key in _CONNECTION_KEYS or (isinstance(value, str) and is_secret_name(key))
        }

    def _rewrite_setting(self, name: str, value: Any) -> Any:
        if name in _NON_SECRET_KEYS:
            return value
        if isinstance(value, dict):
            rewrite_item = self._rewrite_header if name == "headers" else self._rewrite_setting
            return {key: rewrite_item(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._rewrite_setting(name, item) for item in value]
        is_number = type(value) in (int, float)
        if is_number and is_secret_name(name) and is_likely_secret(name, str(value)):
            value = str(value)
        if not isinstance(value, str):
            return value
        # A URL's origin must remain in plaintext, unless it contains a password.
        if _URL_WITHOUT_PASSWORD.match(value) and not is_secret_name(name):
            return self._rewrite_query(value)
        return self._extract_secret(name, value) if is_likely_secret(name, value) else value

    def _rewrite_header(self, name: str, value: Any) -> Any:
        if not isinstance(value, str) or _NON_SECRET_HEADER.fullmatch(name):
            return self._rewrite_setting(name, value)
        return self._extract_if_secret(name, value)

    def _extract_if_secret(self, name: str, value: str) -> str:
        return self._extract_secret(name, value) if is_possible_secret(name, value) else value

    def _rewrite_argument(self, previous_arg: str, argument: str) -> str:
        flag = previous_arg if previous_arg.startswith("-") and "=" not in previous_arg else ""
        is_secret_value = not argument.startswith("-") and is_likely_secret(flag, argument)
        if is_secret_value and is_secret_name(flag):
            return self._extract_secret(flag, argument)
        assignments = _SHELL_ASSIGNMENT.findall(argument) if " " in argument else ()
        if any(is_likely_secret(a or b, value) and "$" not in value for a, b, value in assignments):
            return self._rewrite_shell_line(argument)
        if (pair := _ASSIGNMENT.fullmatch(argument)) and is_likely_secret(pair[2], pair[3]):
            return pair[1] + self._extract_secret(pair[2], pair[3], inline=True)
        json_keys = _JSON_KEY.findall(argument) if argument.startswith("{") else ()
        if is_secret_value or any(map(is_secret_name, json_keys)):
            return self._extract_secret(flag or "argument", argument)
        return self._rewrite_server_url(argument) if "://" in argument else argument

    def _rewrite_shell_line(self, line: str) -> str:
        """Extracts all text except references, since quoting makes a value's end ambiguous."""
        segments = _INLINE_REFERENCE.split(line)
        segments[::2] = [self._extract_secret("script", s, inline=True) for s in segments[::2]]
        return "".join(segments)

    def _rewrite_server_url(self, url: str) -> str:
        path, separator, query = self._rewrite_query(url).partition("?")
        return _KEY_IN_PATH.sub(self._rewrite_path_segment, path) + separator + query

    def _rewrite_path_segment(self, segment: re.Match[str]) -> str:
        if detection.is_non_secret(text := segment[0]):
            return text
        return self._extract_secret("path", text, inline=True)

    def _rewrite_query(self, url: str) -> str:
        def rewrite_parameter(pair: re.Match[str]) -> str:
            # Braces mean a reference, or a REST tool's placeholder.
            if "{" in pair[2] or not is_likely_secret(unquote(pair[1]), pair[2]):
                return pair[0]
            return f"{pair[1]}={self._extract_secret(pair[1], pair[2], inline=True)}"

        return _QUERY_VALUE.sub(rewrite_parameter, url) if "?" in url and "://" in url else url

    def _extract_secret(self, name: str, text: str, *, inline: bool = False) -> str:
        if not text:
            return text
        if not has_reference(text):
            reference = f"secret:{self.register_secret(name, text)}"
            return f"${{{reference}}}" if inline else reference
        return "".join(
            self._extract_secret(name, segment, inline=True)
            if not has_reference(segment) and is_likely_secret("", segment)
            else segment
            for segment in _INLINE_REFERENCE.split(text)
        )
