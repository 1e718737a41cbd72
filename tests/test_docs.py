"""Runs the examples in the README and the manual.

A page's ```python blocks run top to bottom as one script, in an empty directory. A block with
`title="FILE"` is saved under that name when the script reaches it, and a ```py block is a fragment
that only has to parse. The home directory is empty too. In a ```console block, each line is a
command after `$ `, or its expected output.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.mesh import start_tu_up
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_ADDRESS = "127.0.0.1:50051"

_FENCE = re.compile(
    r"^(?P<indent> *)(?P<fence>`{3,})(?P<language>\w*)(?P<info>[^\n`]*)\n"
    r"(?P<code>.*?)^(?P=indent)(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)
# Each block is compiled with the page's file name and line number, for accurate tracebacks.
_RUNNER = """
import __main__, pathlib
for title, code in {steps!r}:
    if title:
        pathlib.Path(title).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(title).write_text(code, encoding="utf-8")
    else:
        exec(compile(code, {page!r}, "exec"), vars(__main__))
"""


class Block(NamedTuple):
    language: str
    title: str
    code: str
    line: int

    @property
    def is_runnable(self):
        return self.language == "python" and not self.title

    @property
    def padded_code(self):
        return "\n" * self.line + self.code


def parse_blocks(text):
    blocks = []
    for match in _FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', match["info"])
        line = text.count("\n", 0, match.start()) + 1
        code = textwrap.dedent(match["code"])
        blocks.append(Block(match["language"], title[1] if title else "", code, line))
    return blocks


def read_blocks(page):
    return parse_blocks(page.read_text(encoding="utf-8"))


def run_page(page, directory):
    steps = [
        (block.title, block.code if block.title else block.padded_code)
        for block in read_blocks(page)
        if block.title or block.is_runnable
    ]
    directory.mkdir()
    script = _RUNNER.format(steps=steps, page=str(page))
    return run_program([sys.executable, "-"], script, directory)


def run_program(command, script, directory):
    # Ensures that an example's `tu` is the one under test.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command,
        input=script,
        cwd=directory,
        env=os.environ | {"PATH": path, "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=100,
    )


def filter_pages(condition):
    return [
        pytest.param(page, id=page.name) for page in PAGES if any(map(condition, read_blocks(page)))
    ]


@pytest.mark.parametrize("page", filter_pages(lambda block: block.is_runnable))
def test_page_examples_run_successfully(page, tmp_path):
    process = run_page(page, tmp_path / "empty")
    assert process.returncode == 0, process.stderr[-4000:]


@pytest.mark.parametrize("page", filter_pages(lambda block: block.language in ("py", "python")))
def test_fragments_and_saved_files_compile(page):
    for block in read_blocks(page):
        if block.language in ("py", "python"):
            compile(block.padded_code, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_failing_example_reports_its_line_number(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        '```python title="saved.py"\nVALUE = 1\n```\n'
        "```py\nnever_run()\n```\n"
        "- A list item:\n\n  ```python\n  from saved import VALUE\n  ```\n"
        "```python\nassert VALUE == 2\n```\n"
    )
    process = run_page(page, tmp_path / "empty")
    assert process.returncode == 1
    assert f'File "{page}", line 13' in process.stderr
    assert process.stderr.rstrip().endswith("AssertionError")


@pytest.mark.slow
def test_long_work_commands_print_what_the_page_shows(processes, tmp_path):
    blocks = read_blocks(ROOT / "docs/long-work.md")
    files = {block.title: block.code for block in blocks if block.title}
    (tmp_path / "lab.py").write_text(files["lab.py"])
    address = f"127.0.0.1:{start_tu_up(processes, tmp_path / 'lab.py').grpc_port}"
    for name in files.keys() - {"lab.py"}:
        (tmp_path / name).write_text(files[name].replace(DEFAULT_ADDRESS, address))
    transcripts = [block.code.splitlines() for block in blocks if block.language == "console"]

    assert len(transcripts) >= 4
    for lines in transcripts:
        script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
        process = run_program(["bash", "-e"], script.replace(DEFAULT_ADDRESS, address), tmp_path)
        assert process.returncode == 0, process.stderr[-4000:]
        assert process.stdout.splitlines() == [line for line in lines if not line.startswith("$ ")]
