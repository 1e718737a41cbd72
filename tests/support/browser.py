"""Headless Chromium, and a tunnel agent that shares tools for the browser tests."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.processes import TU, find_program

MARKUP = "<img src=x onerror=alert(1)><b id=injected>'\"</b>"
BIG_INTEGER = 2**63 + 1

# Without these flags, Chromium contacts Google's servers at startup.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def launch_chromium():
    path = find_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser


def sign_in(page, key):
    page.goto("")
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def create_key(mesh, name, role, *flags):
    result = mesh.run_tu("key", "create", name, "--role", role, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def start_tunnel_agent(processes, upstream, name, service, key):
    """Starts a tunnel agent that forwards to a mock upstream."""
    command = [TU, "serve", "--forward", upstream.url, "--name", name, "--service", service]
    agent = processes.start(*command, env={"TOOLUNIVERSE_SERVICE_KEY": key})
    return agent.wait_for(lambda: "Sharing" in agent.output)
