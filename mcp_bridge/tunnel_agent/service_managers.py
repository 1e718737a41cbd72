"""User-level services: systemd on Linux, launchd on macOS."""

import os
import plistlib
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.settings import read_variable

# Disables every expansion in a quoted argument of a systemd command line.
_SYSTEMD_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})

# The service managers' defaults, 90 s and 20 s, would kill long calls.
_STOP_TIMEOUT_SECONDS = 3600


class ServiceManager(ABC):
    """Manages this package's units under one service manager, keyed by computer slug."""

    directory: Path
    # A unit's file name, with `*` for the slug.
    pattern: str

    def get_unit_path(self, slug: str) -> Path:
        return self.directory / self.pattern.replace("*", slug)

    def list_units(self) -> list[str]:
        prefix, suffix = self.pattern.split("*")
        names = (path.name for path in self.directory.glob(self.pattern))
        return sorted(name.removeprefix(prefix).removesuffix(suffix) for name in names)

    @abstractmethod
    def render_unit(self, slug: str, command: Sequence[str], cwd: Path) -> str: ...

    @abstractmethod
    def start(self, slug: str) -> None:
        """Starts or restarts the unit now, and enables it at login."""

    @abstractmethod
    def stop(self, slug: str) -> None: ...

    @abstractmethod
    def is_running(self, slug: str) -> bool: ...

    @abstractmethod
    def get_log_hint(self, slug: str) -> str: ...


class Systemd(ServiceManager):
    pattern = "tooluniverse-share-*.service"

    def __init__(self) -> None:
        config = Path(read_variable("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.directory = config / "systemd" / "user"

    def render_unit(self, slug: str, command: Sequence[str], cwd: Path) -> str:
        if not all(argument.isprintable() for argument in (*command, str(cwd))):
            raise ConfigError("A service's name and paths must not contain control characters.")
        arguments = (f'"{argument.translate(_SYSTEMD_ESCAPES)}"' for argument in command)
        lines = [
            "[Unit]",
            f"Description=ToolUniverse Mesh: share {slug}",
            "",
            "[Service]",
            f"ExecStart={' '.join(arguments)}",
            f"WorkingDirectory={str(cwd).replace('%', '%%')}/",
            "Restart=on-failure",
            "RestartSec=5",
            "# Only the main process gets SIGTERM, and it exits once its calls have finished.",
            "KillMode=mixed",
            f"TimeoutStopSec={_STOP_TIMEOUT_SECONDS}",
            "# Exit code 2 is a rejected key, name or option, which a restart does not fix.",
            "RestartPreventExitStatus=2",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def start(self, slug: str) -> None:
        _run_command("systemctl", "--user", "daemon-reload")
        _run_command("systemctl", "--user", "enable", self.get_unit_path(slug).name)
        _run_command("systemctl", "--user", "restart", self.get_unit_path(slug).name)

    def stop(self, slug: str) -> None:
        _run_command("systemctl", "--user", "disable", "--now", self.get_unit_path(slug).name)

    def is_running(self, slug: str) -> bool:
        command = ("systemctl", "--user", "is-active", self.get_unit_path(slug).name)
        return _run_command(*command, check=False).strip() == "active"

    def get_log_hint(self, slug: str) -> str:
        return f"journalctl --user -u {self.get_unit_path(slug).name}"


class Launchd(ServiceManager):
    pattern = "tooluniverse.share.*.plist"
    _domain: str

    def __init__(self) -> None:
        self.directory = Path.home() / "Library" / "LaunchAgents"
        if sys.platform != "win32":
            self._domain = f"gui/{os.getuid()}"

    def render_unit(self, slug: str, command: Sequence[str], cwd: Path) -> str:
        job = {
            "Label": self.get_unit_path(slug).stem,
            "ProgramArguments": list(command),
            "WorkingDirectory": str(cwd),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": 30,
            "ExitTimeOut": _STOP_TIMEOUT_SECONDS,
            "StandardOutPath": self.get_log_hint(slug),
            "StandardErrorPath": self.get_log_hint(slug),
        }
        return plistlib.dumps(job).decode()

    def start(self, slug: str) -> None:
        self.stop(slug)
        _run_command("launchctl", "bootstrap", self._domain, str(self.get_unit_path(slug)))

    def stop(self, slug: str) -> None:
        # `bootout` fails for a job that is not loaded, which is equivalent to stopped.
        _run_command("launchctl", "bootout", self._get_service_target(slug), check=False)

    def is_running(self, slug: str) -> bool:
        output = _run_command("launchctl", "print", self._get_service_target(slug), check=False)
        return "state = running" in output

    def get_log_hint(self, slug: str) -> str:
        return str(Path.home() / "Library" / "Logs" / f"{self.get_unit_path(slug).stem}.log")

    def _get_service_target(self, slug: str) -> str:
        return f"{self._domain}/{self.get_unit_path(slug).stem}"


def get_service_manager() -> ServiceManager:
    if sys.platform == "win32":
        hint = "On Windows, have Task Scheduler run `tu serve FILE --share` at logon."
        raise ConfigError(f"`tu service` requires systemd or launchd. {hint}")
    return Launchd() if sys.platform == "darwin" else Systemd()


def _run_command(*command: str, check: bool = True) -> str:
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise UnavailableError(f"{command[0]} is not installed.") from None
    if check and process.returncode:
        cause = process.stderr.strip().rstrip(".")
        raise UnavailableError(f"`{' '.join(command)}` failed: {cause}.")
    return process.stdout
