"""The manual against the code."""

import importlib
import re
from collections import defaultdict

import pytest

import tokenmill
from tests.support.files import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def promised():
    """The names in docs/development.md's tables, by their module or class."""
    section, names = (
        (ROOT / "docs/development.md").read_text().partition("### Public Python names")[2],
        defaultdict(set),
    )
    for owners, members in re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE):
        for owner in re.findall("`(.*?)`", owners):
            names[owner] |= set(re.findall("`(.*?)`", members))
    return names


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_listed_names_are_those_that_the_modules_offer():
    names = promised()
    assert names["tokenmill"] == set(importlib.import_module("tokenmill").__all__)
    for module in ("pipelines.cli", "runner.cli"):
        assert [callable(getattr(importlib.import_module(module), name)) for name in names[module]] == [True]


def test_the_listed_members_are_those_that_the_classes_have(story_data):
    loader, names = tokenmill.Loader(story_data, 8, 2), promised()
    for instance in (tokenmill.open_dataset(story_data), loader, loader[0], tokenmill.Reporter()):
        assert names[type(instance).__name__] == {name for name in dir(instance) if not name.startswith("_")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)
