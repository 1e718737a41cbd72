"""Checks the manual's references to the rest of the repository."""

import re

import pytest

from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(page):
    return re.sub(r"`[^`\n]*`", "code", page.read_text())


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), anchor


def test_the_readme_lists_every_page():
    listed_pages = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed_pages == {page.name for page in ROOT.glob("docs/*.md")}


def test_each_guarantee_names_existing_tests():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    test_names = re.findall(r"`(test_\w+)`", (ROOT / "docs/promises.md").read_text())
    assert len(test_names) >= 9
    assert [name for name in test_names if f"def {name}(" not in source] == []


def test_each_path_in_the_architecture_page_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:mesh_\w+|\w+_service|mcp_bridge|client_sdk|tests)/[\w./]*)`", text)
    assert len(paths) >= 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
