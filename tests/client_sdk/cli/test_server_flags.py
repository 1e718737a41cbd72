"""How the server commands parse boolean flags and their environment variables."""

import pytest
from cyclopts import CoercionError

from tooluniverse.cli.app import app


def parse_booleans(*flags):
    _, bound_arguments, _ = app.parse_args(["up", *flags], print_error=False, exit_on_error=False)
    bound_arguments.apply_defaults()
    server, http = bound_arguments.arguments["server"], bound_arguments.arguments["http"]
    return {
        "REQUIRE_KEY": server.require_key,
        "MUTUAL_TLS": server.mutual_tls,
        "ALLOW_PLAINTEXT": server.allow_plaintext,
        "PORTABLE_SCHEMAS": http.portable_schemas,
        "HTTPS": http.https,
    }


@pytest.mark.parametrize(("text", "expected"), [("on", True), (" OFF", False), ("y", True)])
def test_boolean_variables_accept_on_and_off(text, expected, monkeypatch):
    for name in parse_booleans():
        monkeypatch.setenv(f"TOOLUNIVERSE_{name}", text)
    assert set(parse_booleans().values()) == {expected}

    values = parse_booleans("--require-key", "--no-https")
    assert (values["REQUIRE_KEY"], values["HTTPS"]) == (True, False)


def test_invalid_boolean_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_REQUIRE_KEY", "maybe")
    with pytest.raises(CoercionError, match="TOOLUNIVERSE_REQUIRE_KEY"):
        parse_booleans()
