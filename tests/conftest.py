import gc
import os
import signal

import aiohttp
import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import Processes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# Isolate the code under test from the developer's environment variables.
for name in [name for name in os.environ if name.startswith(("TOOLUNIVERSE_", "TU_", "OTEL_"))]:
    del os.environ[name]
os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
# A shell starts a background job with SIGINT ignored, which subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Gives each test its own `HOME` and `TOOLUNIVERSE_HOME` directories."""
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("TOOLUNIVERSE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as manager:
        yield manager


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


def pytest_collection_finish():
    # Otherwise each full collection traverses every imported module, and pauses a test.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every program is installed, so a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
