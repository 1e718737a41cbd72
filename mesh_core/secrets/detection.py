"""Detects secrets in config values, and rejects credentials sent over plain HTTP."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Protocol
from urllib.parse import parse_qsl, urlsplit

from mesh_core.errors import ConfigError
from mesh_core.runtime.network import is_loopback_url
from mesh_core.secrets.randomness import has_random_substring
from mesh_core.secrets.references import has_reference

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|passcode|token|credentials?|authorization|cookie|signature)\b"
    r"|\b(pwd?|pass|pat|auth|bearer|jwt|sig|dsn|appid|creds|mnemonic|seed phrase)\b"
    r"|\b(pin|otp|salt|pepper|session ?id|secrets|passwords|api ?keys)$"
    r"|(db|sql|smtp|imap|mail|ftp|ssh|user|admin|root|store|key)(pass|pwd?)\b"
    r"|(api|access|private|licen[sc]e|subscription|app|x) ?key\b|^key$"
)
# Names of a secret's attribute or setting, and of pagination tokens and LLM tokens.
_NON_SECRET_NAME = re.compile(
    r"\b(file|path|dir|directory|sock|store|backend|provider|env|var|name|header|param|field|prefix"
    r"|type|mode|method|scheme|strategy|format|encoding|algorithm|alg|version|policy"
    r"|url|uri|endpoint|host|port|domain|region|realm|issuer|audience|scopes?|user(name)?|email"
    r"|(client|tenant) id|enabled|disabled|required|limit|length|size|count|budget"
    r"|ttl|timeout|interval|lifetime|expiry|expiration|expires( in)?|age|seconds|minutes|days|ms)$"
    r"|^(no|disable|enable|skip|use|allow|require|max|min)\b"
    r"|\b(page|next|continuation|resumption|[be]os|pad|stop|per) ?token$"
)
# Names of table or project keys, as opposed to API keys.
_LOOKUP_KEY_NAME = re.compile(
    r"\b(sort|partition|primary|foreign|hash|range|row|cache|routing|project|space|object) key$"
    r"|\bhot ?key$"
)
# With a short number as its value, such a name is an LLM token count.
_TOKEN_COUNT_NAME = re.compile(r"\btoken |\b(max|min) .*token$")
_COUNT = re.compile(r"[0-9]{1,7}(\.[0-9]+)?")
# Names of public identifiers, which may look random.
_IDENTIFIER_NAME = re.compile(r"(?<!\bapp )\b(id|ids|uuid|guid|arn|sha|commit|revision|digest)$")
_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:[sr]k[-_]|tu-sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AKIA|AIza|eyJ)"
    r"(?=[\w.-]{0,64}\d)[\w.-]{16,}|A[KS]IA[A-Z0-9]{16}"
    r"|Bearer [\w.~+/=-]{8,}|Basic (?![A-Z]?[a-z]+\b)[\w+/=]{8,})"
    r"|://[^/@:\s]{0,256}:[^/@\s]{1,256}@|https?://[^/@:\s]{1,256}@|PRIVATE KEY-----"
    # `user:password@host`, without a scheme.
    r"|^(?!mailto:)[\w.-]{1,64}:[^/@\s]{1,256}@(?!sha256:)\w"
)
# In a connection string, a JSON object or a command line. Prose has a space after its colon.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?:([\w.-]{1,64})(?:["']\s?:\s?|\s?=\s?|:(?!\s))"""
    r"""|(--[\w-]{1,64}|\w{1,32}[_-][\w-]{1,32}:)\s)"""
    r"""(?=["']?([^\s"',;&]{1,256}))"""
)
_BOOLEAN = re.compile(r"(?i)true|false|yes|no|on|off|none|null|enabled|disabled|[01]")
_PATH = re.compile(r"(\.{0,2}|~|[A-Za-z]:)[/\\]([\w .-]{1,15}[/\\][^+=]*|[\w-]*\.\w{1,8})")


def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Returns whether `name`, of a header, environment variable, flag or key, implies a secret."""
    words = _split_words(name)
    return bool(_SECRET_NAME.search(words)) and not _NON_SECRET_NAME.search(words)


def is_non_secret(value: str) -> bool:
    """Returns whether `value` matches no secret pattern, like a number, date, path or prose."""
    if _has_credential(value):
        return False
    # A directory may be named by a hash. Base64 may start with a slash, but has no `.` or `-`.
    is_path = bool(_PATH.fullmatch(value)) and not value.replace("/", "").isalnum()
    return is_path or not has_random_substring(value)


def _has_credential(value: str) -> bool:
    return bool(_TOKEN.search(value)) or any(
        _is_named_secret(key or flag, text) for key, flag, text in _NAMED_VALUE.findall(value)
    )


def _is_named_secret(name: str, value: str) -> bool:
    """Excludes booleans, token counts and file paths, which a secret's name may also have."""
    if not is_secret_name(name) or _BOOLEAN.fullmatch(value):
        return False
    if _COUNT.fullmatch(value) and _TOKEN_COUNT_NAME.search(words := _split_words(name)):
        return is_secret_name(words.replace("token", ""))
    return "passw" in name.lower() or not _PATH.fullmatch(value) or has_random_substring(value)


def is_likely_secret(name: str, value: str) -> bool:
    """A strict check for contexts with few secrets, such as arguments and query values."""
    if not value:
        return False
    if _is_named_secret(name, value) or _TOKEN.search(value):
        return True
    is_key_name = name[-3:].lower() == "key" and _split_words(name).endswith(" key")
    return is_key_name and not is_non_secret(value)


def is_possible_secret(name: str, value: str) -> bool:
    """A broad check for environment variables and headers, where a secret can have any name."""
    words = _split_words(name)
    if is_likely_secret(name, value) or _has_credential(value):
        return True
    # `USE_TOKEN` is usually a boolean, but any other value may be a secret.
    if _is_named_secret(words.removeprefix("use "), value):
        return True
    if ":" in value and words.endswith(("basic", "login", "account")):
        return "//" not in value or not is_non_secret(value)
    if words.endswith("key") and not _LOOKUP_KEY_NAME.search(words):
        is_setting = _BOOLEAN.fullmatch(value) or _PATH.fullmatch(value)
        return not is_setting or has_random_substring(value)
    return not _IDENTIFIER_NAME.search(words) and not is_non_secret(value)


def check_cleartext(url: str, values: Mapping[str, str], setting: str = "allow_http") -> None:
    """Raises `ConfigError` if `url`, or the `values` sent to it, would expose a credential."""
    if not url.lower().startswith("http:") or is_loopback_url(url):
        return
    pairs = [*values.items(), *parse_qsl(urlsplit(url).query)]
    if has_reference(url) or any(has_reference(v) or is_likely_secret(k, v) for k, v in pairs):
        message = f"Its credential would be sent unencrypted to {urlsplit(url).netloc}."
        raise ConfigError(f"{message} Use https, or set `{setting}: true` on a trusted network.")


class UpstreamAuthConfig(Protocol):
    """The authentication settings of an upstream or a `RemoteTool`."""

    @property
    def auth_env(self) -> str | None: ...
    @property
    def headers(self) -> dict[str, str]: ...
    @property
    def allow_http(self) -> bool: ...


def check_auth_config(url: str, auth_config: UpstreamAuthConfig) -> None:
    """Raises `ConfigError` if a credential in `auth_config` would be sent to `url` unencrypted."""
    if not auth_config.allow_http:
        bearer = {"Authorization": f"env:{auth_config.auth_env}"} if auth_config.auth_env else {}
        check_cleartext(url, auth_config.headers | bearer)
