"""The output and state files of `tu batch`, after crashes and after a user's changes."""

import asyncio
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_core.errors import ConfigError
from tooluniverse.cli.batch.journal import open_journal, resolve_output_path
from tooluniverse.cli.batch.output_file import RowStatus
from tooluniverse.cli.batch.state_file import BatchIdentity, RowState

IDENTITY = BatchIdentity("search", "digest", 4)


def write_results(path, *results):
    with open_journal(path, IDENTITY) as (output, state):
        for index, ok, value in results:
            state.set_state(index, RowState.MAY_HAVE_RUN)
            output.append_result(index, ok, json.dumps(value).encode())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_rejected(path, message, identity=IDENTITY):
    files = read_files(path.parent)
    with pytest.raises(ConfigError, match=message), open_journal(path, identity):
        pass
    assert read_files(path.parent) == files


@pytest.fixture
def path(tmp_path):
    write_results(path := tmp_path / "out.jsonl", (0, True, "a"), (2, False, "b"))
    return path


@pytest.fixture
def state_path(path):
    return path.with_name("out.jsonl.tu-state")


@pytest.mark.parametrize(
    ("identity", "message"),
    [
        (BatchIdentity("fetch", "digest", 4), "the tool 'search', not 'fetch'"),
        (BatchIdentity("search", "other", 4), "input has changed since"),
        (BatchIdentity("search", "other", 5), "from 4 rows to 5"),
    ],
)
def test_another_batch_is_rejected_until_the_output_is_deleted(path, identity, message):
    assert_rejected(path, message, identity)
    # Rows may have run even if no result was written.
    path.write_text("")
    assert_rejected(path, message, identity)
    path.unlink()
    with open_journal(path, identity) as (_, state):
        assert state.count_started_rows() == 0


def test_an_output_without_a_valid_state_file_is_rejected(path, state_path):
    state_path.write_bytes(state_path.read_bytes()[:-1])
    assert_rejected(path, "tu-state is corrupt")
    state_path.unlink()
    assert_rejected(path, "tu-state is missing")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my notes", "Line 3 of"),
        ('{"index":1,"ok":tr\n', "Line 3 of"),
        ('{"index":4,"ok":true,"result":1}\n', "Line 3 of"),
        ('{"index":1,"ok":true,"result":1}\n', "no record of the result at index 1"),
    ],
)
def test_foreign_content_is_rejected_and_kept(path, text, message):
    path.write_text(path.read_text() + text)
    assert_rejected(path, message)


def test_a_deleted_output_does_not_erase_which_rows_may_have_run(path, capsys):
    path.unlink()
    with open_journal(path, IDENTITY) as (output, state):
        assert not any(output.statuses)
        assert state.get_state(0) is RowState.MAY_HAVE_RUN
    assert "2 rows of this batch may have run" in capsys.readouterr().err


def test_an_output_deleted_during_the_run_is_restored(path):
    expected = path.read_bytes()
    with open_journal(path, IDENTITY) as (output, _):
        path.unlink()
        output.compact()
    assert path.read_bytes() == expected


def test_a_concurrent_run_is_rejected_under_any_name(path):
    (link := path.with_name("link.jsonl")).symlink_to(path)
    with open_journal(path, IDENTITY):
        assert_rejected(resolve_output_path(str(link), "rows.csv"), "Another `tu batch`")


def test_the_output_must_be_a_regular_file_other_than_the_input(path):
    (link := path.with_name("rows.jsonl")).hardlink_to(path)
    for output, message in [
        (path, "is the input file"),
        ("-", "regular file"),
        (path.parent, "regular file"),
        (path.parent / "missing/out.jsonl", "does not exist"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resolve_output_path(str(output), str(link))


def test_compaction_keeps_the_last_line_of_each_row_and_the_file_mode(path, state_path):
    write_results(path, (2, False, "c"), (1, True, "d"), (2, True, "e"))
    path.chmod(0o600)
    with open_journal(path, IDENTITY) as (output, _):
        output.compact()
    assert [json.loads(line)["result"] for line in path.read_text().splitlines()] == [*"ade"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert set(path.parent.iterdir()) == {path, state_path}


@settings(max_examples=25)
@given(st.data(), st.sampled_from([b"", b"\0" * 20]))
def test_an_output_cut_at_any_byte_keeps_its_complete_lines(tmp_path_factory, data, padding):
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    path.write_text("")
    write_results(path, (0, True, "é\n"), (1, True, {"a": [1]}), (3, True, 12))
    content = path.read_bytes()
    size = data.draw(st.integers(0, len(content)))
    path.write_bytes(content[:size] + padding)
    # A line that lacks only its newline is complete.
    line_count = content[: size + (not padding)].count(b"\n")
    with open_journal(path, IDENTITY) as (output, _):
        assert output.statuses.count(RowStatus.SUCCEEDED) == line_count
        output.append_result(2, False, b"0")
    lines = path.read_bytes().splitlines()
    assert lines == [*content.splitlines()[:line_count], b'{"index":2,"ok":false,"result":0}']


async def test_concurrent_rows_share_a_sync_that_starts_after_their_writes(
    path, state_path, monkeypatch
):
    synced_states = []

    async def start_row(state, index):
        state.set_state(index, RowState.MAY_HAVE_RUN)
        await state.sync()
        assert synced_states[-1][index] == RowState.MAY_HAVE_RUN

    with open_journal(path, IDENTITY) as (_, state):
        monkeypatch.setattr(
            os, "fsync", lambda _: synced_states.append(state_path.read_bytes()[-4:])
        )
        await asyncio.gather(start_row(state, 1), start_row(state, 3))
    assert synced_states == [b"xxxx"]
