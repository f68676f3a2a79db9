"""The docs' commands are ones that the scripts take, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, commands, each, main

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmark/*/README.md")]


@each()
def test_the_script_takes_every_command_that_the_docs_give_it(script):
    start = ["python", Path(script.__file__).name]
    found = [words[2:] for page in PAGES for words in commands(page) if words[:2] == start]
    assert len(found) > 3
    for words in found:
        if "catch:Catch-v0" not in words:  # which has a test of its own
            assert main(script, [*words, "--dry-run"]) == 0, words


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
