"""Links in the docs resolve, the index is complete, and the source names pages that exist."""

import re

import pytest

from tests import ROOT

DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    """The page without its code blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the headings. A repeated one gets -1, -2 and so on."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = base = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{base}-{repeats}"
        found.add(anchor)
    return found


def relative_links(page):
    """Each link as its target file and its anchor, which may be empty."""
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in relative_links(index)}

    assert [page.name for page in MANUAL if page != index and page not in listed] == []


def test_pages_that_the_source_names_exist():
    """Help texts and error messages also name a page without `docs/`."""
    missing = [
        f"{source.relative_to(ROOT)}: {name}"
        for source in sorted((ROOT / "minivllm").rglob("*.py"))
        for name in re.findall(r"(?<![\w/-])(?:docs/)?([a-z][\w/-]*\.md)\b", source.read_text())
        if not (DOCS / name).exists()
    ]

    assert missing == []
