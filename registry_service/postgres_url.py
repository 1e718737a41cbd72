"""Parses a PostgreSQL URL as libpq does. Errors omit the URL, which may contain a password."""

import re
from urllib.parse import unquote

lazy import psycopg.conninfo

from mesh_core.errors import ConfigError

INVALID_URL_MESSAGE = (
    "The database URL is not valid. Use postgresql://USER:PASSWORD@HOST[:PORT][,HOST...]/NAME "
    "with libpq's parameters and with special characters percent-encoded, or sqlite:///PATH."
)

# libpq ends the user information at a `/`, and would parse the rest of a base64 password as the
# database name. An `@` in the value of a query parameter does not end it.
_URL_PATTERN = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://"
    r"(?:(?![^@]*[?&]\w+=[^@&]+@)(?P<user>[^:/@]*)(?::(?P<password>[^@]*))?@)?"
    r"(?P<location>[^@?]*(?:\?.*)?)"
)


def parse_postgres_url(url: str) -> dict[str, str]:
    """Returns libpq's connection parameters. Raises `ConfigError`."""
    if not (match := _URL_PATTERN.fullmatch(url)):
        raise ConfigError(INVALID_URL_MESSAGE)
    try:
        # The empty user information stops libpq from parsing an `@` in the query as its end.
        conninfo = psycopg.conninfo.conninfo_to_dict(f"postgresql://@{match['location']}")
    except ImportError:
        message = "PostgreSQL requires psycopg. Run: pip install 'tooluniverse-mesh[postgres]'"
        raise ConfigError(message) from None
    except psycopg.ProgrammingError, UnicodeError:
        raise ConfigError(INVALID_URL_MESSAGE) from None
    credentials = {name: unquote(match[name]) for name in ("user", "password") if match[name]}
    parameters = credentials | {name: str(value) for name, value in conninfo.items()}
    # If the `@` is missing, the password parses as the port and would appear in errors.
    if not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):
        raise ConfigError(INVALID_URL_MESSAGE)
    return parameters
