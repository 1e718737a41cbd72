"""`tu catalog`: installs and removes the scientific tools of ToolUniverse 1.5.7."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from mesh_config.science_catalog import get_catalog_directory
from mesh_core.errors import ConfigError
from mesh_core.settings import read_variable
from tooluniverse.cli.app import create_app
from tooluniverse.cli.registry_access import run_admin_action
from tooluniverse.cli.terminal import format_count, format_one_line, print_stderr, print_stdout
lazy from mesh_config.science_catalog import install as catalog

app = create_app("catalog", help="Install ToolUniverse's scientific tools.")


@app.command(name="install")
def install_catalog(*, allow_code_execution: bool = False, python: Path | None = None) -> None:
    """Serve the tools of ToolUniverse 1.5.7 through the mesh. Idempotent.

    Args:
        allow_code_execution: Include the tools that run code written by a caller or a model.
        python: Skip the download, and use this interpreter, which has tooluniverse 1.5.7 installed.
    """
    if python and not python.is_file():
        raise ConfigError(f"--python {python} is not a file. Pass the path of an interpreter.")
    run_admin_action(catalog.get_stored_upstream)
    if python is None:
        with _show_progress(f"Installing tooluniverse {catalog.VERSION}") as report_step:
            python = catalog.build_environment(get_catalog_directory() / "venv", report_step)
    with _show_progress("Reading its tools"):
        # Not `resolve()`: a venv's interpreter is a symlink, and its target is outside the venv.
        register = partial(catalog.register_catalog, python=python.absolute())
        manifest = run_admin_action(partial(register, code_execution=allow_code_execution))
    configs = map(catalog.get_tool_config, manifest.tools)
    required_keys = [config.get("required_api_keys", []) for config in configs]
    hidden_count = sum(not all(map(read_variable, names)) for names in required_keys)
    print_stdout(f"Installed {format_count(len(required_keys), 'tool')}.")
    if hidden_count:
        print_stdout(f"{hidden_count:,} of them stay hidden until their API keys are set.")
    print_stdout('Try: tu find "reverse complement of a DNA sequence"')


@app.command(name="remove")
def remove_catalog() -> None:
    """Remove the catalog's tools and its environment."""
    was_installed = run_admin_action(catalog.remove_catalog)
    print_stdout("Removed the catalog." if was_installed else "The catalog is not installed.")


@contextmanager
def _show_progress(title: str) -> Iterator[Callable[[str], None]]:
    """Shows the elapsed time and current step on a terminal, and only `title` otherwise."""
    print_stderr(f"{title}...")
    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with progress:
        task, width = progress.add_task("", total=None), console.width - 12
        yield lambda step: progress.update(task, description=format_one_line(step)[:width])
