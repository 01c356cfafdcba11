"""Every Python snippet of the manual runs, a page's snippets in order, on two ranks."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from ringattn.testing import run_on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(mesh, page):
    namespace = {"__name__": "__main__"}
    # The ranks serve other tests afterwards.
    with patch("torch.distributed.destroy_process_group"), patch.dict(os.environ):
        for number, snippet in enumerate(snippets(page), 1):
            exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)
    return number


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page):
    assert run_on_ranks(run_page, 2, page) == [len(snippets(page))] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
