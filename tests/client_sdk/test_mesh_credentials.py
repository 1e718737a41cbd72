"""`ToolUniverse(token=, tls=)` against a mesh that requires an API key and mutual TLS."""

from types import SimpleNamespace

import pytest
import trustme

from tests.support.certificates import write_identity
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.sdk import build_call, get_error_reason, run_script, write_file
from tooluniverse import TlsConfig, ToolUniverse

pytestmark = pytest.mark.slow

TOKEN = "tu_" + "k" * 40
TOOL_FILE = """
    from tooluniverse import remote_tool

    @remote_tool
    def double_number(n: int):
        return 2 * n
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mesh")
    tls_env = write_identity(directory / "tls", trustme.CA(), "127.0.0.1")
    tool_file = write_file(directory / "doubling.py", TOOL_FILE)
    with Processes(directory) as processes:
        node = start_tu_up(
            processes,
            tool_file,
            "--require-key",
            "--mutual-tls",
            home=directory / "home",
            env=tls_env | {"TOOLUNIVERSE_ADMIN_KEY": TOKEN},
        )
        yield SimpleNamespace(address=node.address, env=tls_env, tls=TlsConfig(*tls_env.values()))


def call_double(mesh, **options):
    with ToolUniverse(mesh=mesh.address, **options) as universe:
        return universe.run(build_call("double_number", n=2))


def test_arguments_override_the_environment(mesh, monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", "not-a-key")
    monkeypatch.setenv("TOOLUNIVERSE_TLS_CA", "missing.crt")
    assert call_double(mesh, token=TOKEN, tls=mesh.tls) == 4
    assert get_error_reason(call_double(mesh, tls=mesh.tls)) == "forbidden"
    assert "missing.crt" in call_double(mesh, token=TOKEN)["error"]


def test_environment_is_the_default_and_can_be_disabled(mesh, monkeypatch):
    for name, value in (mesh.env | {"TOOLUNIVERSE_API_TOKEN": TOKEN}).items():
        monkeypatch.setenv(name, value)
    assert call_double(mesh) == call_double(mesh, tls=True) == 4
    assert get_error_reason(call_double(mesh, token="")) == "forbidden"
    assert get_error_reason(call_double(mesh, tls=False)) == "unavailable"


def test_forked_process_uses_the_arguments(mesh, tmp_path):
    program = f"""
        import multiprocessing
        from tooluniverse import TlsConfig, ToolUniverse

        universe = ToolUniverse(mesh={mesh.address!r}, token={TOKEN!r}, tls={mesh.tls!r})

        def call_double(n):
            return universe.tools.double_number(n=n)

        print(call_double(1))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(call_double, [2]))
    """
    env = {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
    assert run_script(tmp_path, program, env) == "2\n[4]\n"


@pytest.mark.parametrize(("option", "value"), [("token", b"key"), ("tls", "ca.crt")])
def test_invalid_argument_type_is_rejected(option, value):
    with pytest.raises(TypeError, match=f"{option} must be"):
        ToolUniverse(**{option: value})
