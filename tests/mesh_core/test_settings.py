import re

import pytest

from mesh_core.errors import ConfigError
from mesh_core.rpc.tls import TlsConfig
from mesh_core.settings import Setting
from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("text", "expected"),
    [("TRUE", True), (" on\n", True), ("1", True), ("No", False), ("0", False), (" ", False)],
)
def test_boolean_settings_accept_the_same_spellings(monkeypatch, text, expected):
    monkeypatch.setenv(Setting.TLS, text)
    assert Setting.TLS.read_boolean(default=False) is expected
    assert (TlsConfig.from_env() is not None) is expected


def test_misspelled_boolean_is_rejected_with_the_variable_name(monkeypatch):
    monkeypatch.setenv(Setting.COERCE_TYPES, "flase")
    with pytest.raises(ConfigError, match="TOOLUNIVERSE_COERCE_TYPES is 'flase'"):
        Setting.COERCE_TYPES.read_boolean(default=True)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "ten"])
def test_number_must_be_finite_and_positive(monkeypatch, text):
    monkeypatch.setenv(Setting.CACHE_DEFAULT_TTL, text)
    with pytest.raises(ConfigError, match="TOOLUNIVERSE_CACHE_DEFAULT_TTL"):
        Setting.CACHE_DEFAULT_TTL.read_number()


def test_only_the_settings_module_accesses_the_environment():
    packages = ("mesh_*", "*_service", "mcp_bridge", "client_sdk")
    paths = [path for package in packages for path in ROOT.glob(f"{package}/**/*.py")]
    users = {p.name for p in paths if re.search(r"os\.(environ|getenv)", p.read_text("utf-8"))}
    # The worker runs in another environment, where it cannot import this package.
    assert users == {"settings.py", "worker.py"}
