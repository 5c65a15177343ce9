"""The manual against the code, and against itself."""

import re
import shlex

import pytest

import tokenmill
from scripts.make_reference import APPLICATIONS, reference
from tests.support.files import ROOT
from tests.support.manual import PAGES, REFERENCE, examples_of, missing_line

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_that_of_the_code():
    assert REFERENCE.read_text() == reference(), "make reference"


def test_the_reference_has_every_public_name(story_data):
    loader, words = tokenmill.Loader(story_data, 8, 2), set(re.findall(r"(?m)(?:^|`)(\w+)[(`]", REFERENCE.read_text()))
    instances = (tokenmill.open_dataset(story_data), loader, loader[0], tokenmill.Reporter())
    assert {*tokenmill.__all__, *(name for each in instances for name in dir(each) if name[0] != "_")} <= words


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page != REFERENCE) <= 20_000


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= {
        *re.findall(r"\((docs/\w+\.md)", PAGES[0].read_text())
    }


def test_the_readmes_figures_are_in_the_table_of_performance():
    claims = PAGES[0].read_text().partition("## Speed\n")[2].partition("\n## ")[0]
    table = "".join(re.findall(r"(?m)^\|.*", (ROOT / "docs/performance.md").read_text()))
    figures, in_table = (set(re.findall(r"(?<![\w.-])\d[\d,]*(?:\.\d+)?", text)) for text in (claims, table))
    assert len(figures) > 5
    assert figures <= in_table


@each_page
def test_each_flag_that_a_page_names_exists(page):
    commands = [command for application in APPLICATIONS.values() for command in application.commands.values()]
    known = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    of_others = {"--help", "--privileged", "--runner", "--project", "--region", "--only"}
    of_others |= {"--max-capitals"}  # docs/extending.md adds it.
    assert set(re.findall(r"`(--[a-z][a-z-]*)[` ]", page.read_text())) <= known | of_others


@each_page
def test_an_example_that_is_not_run_says_why_and_has_real_flags(page):
    for example in (each for each in examples_of(page) if each.exemption):
        assert re.fullmatch(r"Not run: .+|Run by .+", example.exemption)
        for line in re.findall(r"(?m)^(?:tokenmill|runner) .*", example.code.replace("\\\n", "")):
            program, name, *arguments = shlex.split(line.partition(" -- ")[0], comments=True)
            assert APPLICATIONS[program].commands[name].make_context(name, arguments).args == []


def test_shown_output_is_compared_in_order_and_but_for_losses():
    printed = "read  507\nstep 1  loss 6.43  12 tokens/s\nkept 98.6%"
    assert missing_line("read 507\n\nstep 1 loss 6.1 …", printed) is None
    assert missing_line("kept 98.7%", printed) == "kept 98.7%"
    assert missing_line("kept 98.6%\nread 507", printed) == "read 507"


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)
