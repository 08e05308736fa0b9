"""Every relative link in the README and the manual leads to a file, and to a heading in it."""

import re
from urllib.parse import urlsplit

import manual
import pytest


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def links(page):
    text = re.sub(r"`[^`]*`", "", manual.prose(page))
    return [urlsplit(target) for target in re.findall(r"\]\(([^)]+)\)", text)]


def resolves(link, page):
    target = page.parent / link.path if link.path else page
    if not target.exists():
        return False
    return not link.fragment or link.fragment in map(anchor, manual.headings(target))


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_resolve(page):
    relative = [link for link in links(page) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *others = manual.PAGES
    assert set(others) <= {manual.ROOT / link.path for link in links(readme)}
