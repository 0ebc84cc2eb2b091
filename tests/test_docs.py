"""The manual's links lead somewhere, and its examples of the API run."""

import re
import sys
import types

import pytest
import torch

import safetensorops
from tests.core.support import needs_native, only_rules
from tests.isolation import ROOT, isolated, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


@pytest.mark.core
def test_examples_of_the_api_run(tmp_path):
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    (tmp_path / "examples.py").write_text("\n".join(examples), encoding="utf-8")
    ended = python(tmp_path / "examples.py")
    assert examples and ended.returncode == 0, ended.stderr


def published_buffer_is_written():
    page = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")
    exec(re.search(r"^## A rule that keeps state.*?^```python\n(.*?)^```", page, re.M | re.S)[1], names := {})
    card = sys.modules["card"] = types.ModuleType("card")
    card.publish = lambda tensor: None
    with only_rules(names["PUBLISHED"]), safetensorops.guard() as findings:
        card.publish(buffer := torch.ones(4))
        torch.ones(4).add_(buffer)
        assert not findings
        buffer.untyped_storage().fill_(0)
    assert [finding.rule for finding in findings] == ["published"]


@needs_native
def test_contributors_worked_rule_works():
    ending = isolated(published_buffer_is_written)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
