"""The docs agree with the repository: their diagram is current, and what they point to exists."""

import re
import runpy
from pathlib import Path

import pytest

from secagg.protocol.reasons import Cause
from secagg.protocol.steps import Step

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/**/*.md")])
FOLDERS = "secagg|clients|server|configs|docs|tests|benchmarks|examples|fuzz"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text("utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    return [link for link in links if not leads_somewhere(link)]


def missing_paths(page):
    # `secagg/1/LABEL` is the prefix of the protocol's labels.
    paths = re.findall(rf"(?<![\w/.-])(?!secagg/1/)(?:{FOLDERS})/[\w/.-]*[\w/]", text_of(page))
    return [path for path in paths if not (ROOT / path).exists()]


def test_the_diagram_of_steps_is_the_one_that_the_table_gives():
    script = runpy.run_path(str(ROOT / "docs/steps_diagram.py"))
    page = text_of(script["PAGE"])
    assert script["redrawn"](page) == page, "run `make docs`"


def test_the_protocol_has_a_row_for_every_step():
    page = text_of(ROOT / "docs/protocol.md")
    assert [step for step in Step if f"| `{step}` |" not in page] == []


def test_the_reference_has_a_row_for_every_cause():
    page = text_of(ROOT / "docs/config.md")
    assert [cause for cause in Cause if f"| `{cause}` |" not in page] == []


def test_the_architecture_names_only_modules_and_definitions_that_exist():
    modules = list(ROOT.glob("secagg/**/*.py"))
    words = set(re.findall(r"\w+", "\n".join(map(text_of, modules))))
    known = words | {module.name for module in modules} | {"pyproject.toml", "secagg_configs"}
    named = re.findall(r"`([\w.]+)`", prose(ROOT / "docs/architecture.md"))
    assert [name for name in named if name not in known and set(name.split(".")) - known] == []


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


@each_page
def test_every_path_in_the_repository_that_a_page_names_exists(page):
    assert missing_paths(page) == []


def test_the_readme_lists_every_page():
    readme = text_of(ROOT / "README.md")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_the_checks_notice_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A site's `policy`\n[good](#a-sites-policy) [gone](gone.md) [moved](page.md#moved)\n"
        "```sh\n# moved\n```\n`secagg/errors.py`, `secagg/gone.py` and `secagg/1/LABEL`\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#moved"]
    assert missing_paths(page) == ["secagg/gone.py"]
