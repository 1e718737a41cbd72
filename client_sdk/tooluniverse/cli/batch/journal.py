"""Opens a batch's output and state files, and rejects any that belong to another batch."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mesh_core.errors import ConfigError
from tooluniverse.cli.batch.output_file import OutputFile, RowStatus
from tooluniverse.cli.batch.state_file import STATE_SUFFIX, BatchIdentity, RowState, StateFile
from tooluniverse.cli.terminal import format_count, print_stderr


def resolve_output_path(output: str, input_path: str) -> Path:
    """Resolves links, so that every name of a file has the same state file."""
    path = Path(output).expanduser()
    if output == "-" or (path.exists() and not path.is_file()):
        raise ConfigError(f"--output {output} must be a regular file, which a resume reads again.")
    path = path.resolve()
    if not path.parent.is_dir():
        raise ConfigError(f"The directory of --output, {path.parent}, does not exist. Create it.")
    with suppress(OSError):
        if os.path.samestat(path.stat(), os.stat(0 if input_path == "-" else input_path)):  # noqa: PTH116
            raise ConfigError(f"--output {output} is the input file. Choose another --output.")
    return path


@contextmanager
def open_journal(path: Path, identity: BatchIdentity) -> Iterator[tuple[OutputFile, StateFile]]:
    """Raises `ConfigError`, and changes nothing, if `path` has the results of another batch."""
    state_path = path.with_name(path.name + STATE_SUFFIX)
    # Checked first, so that no state file is created beside an unrelated file.
    if _has_content(path) and not state_path.exists():
        raise _build_unknown_origin_error(path, f"{state_path.name} is missing")
    with closing(StateFile(state_path)) as state:
        stored_identity = state.load()
        if stored_identity != identity:
            if _has_content(path) or (path.exists() and state.count_started_rows()):
                raise _build_mismatch_error(path, stored_identity, identity)
            state.reset(identity)
        elif not path.exists() and (started_count := state.count_started_rows()):
            print_stderr(
                f"Warning: {path} is missing, but {format_count(started_count, 'row')} of this "
                "batch may have run. They run again only if the tool is repeatable. To run every "
                f"row again, delete both {path.name} and {state_path.name}."
            )
        with closing(OutputFile(path, identity.row_count)) as output:
            _sync_directory(path.parent)
            output.load()
            _check_results_were_started(output, state)
            yield output, state


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _check_results_were_started(output: OutputFile, state: StateFile) -> None:
    """A result of a row that never started shows that one of the two files was replaced."""
    for index, status in enumerate(output.statuses):
        if status == RowStatus.SUCCEEDED and state.get_state(index) is RowState.NOT_RUN:
            cause = f"{state.path.name} has no record of the result at index {index}"
            raise _build_unknown_origin_error(output.path, cause)


def _build_mismatch_error(
    path: Path, stored: BatchIdentity | None, current: BatchIdentity
) -> ConfigError:
    if stored is None:
        return _build_unknown_origin_error(path, f"{path.name}{STATE_SUFFIX} is corrupt")
    if stored.tool != current.tool:
        problem = f"{path} has the results of the tool {stored.tool!r}, not {current.tool!r}."
        return ConfigError(f"{problem} Choose another --output.")
    counts = f" (from {stored.row_count:,} rows to {current.row_count:,})"
    return ConfigError(
        f"The input has changed{counts if stored.row_count != current.row_count else ''} since "
        f"{path} was started, so its indexes would refer to other rows. Restore the input to "
        "resume, or choose another --output to run every row."
    )


def _build_unknown_origin_error(path: Path, cause: str) -> ConfigError:
    return ConfigError(
        f"{path} already exists, and cannot be resumed because {cause}. "
        "Choose another --output, or delete the file to run every row."
    )


def _sync_directory(path: Path) -> None:
    """Makes new files' names durable. Windows and some file systems do not support it."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
