"""Every Python snippet of the manual runs, a page's snippets in order, on two ranks."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest

from ringattn.testing import run_on_ranks
from tests.cases import torchrun

ROOT = Path(__file__).parents[2]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(mesh, page):
    namespace = {"__name__": "__main__"}
    with patch("torch.distributed.destroy_process_group"):  # The ranks serve other tests afterwards.
        for number, snippet in enumerate(snippets(page), 1):
            exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)
    return number


def test_the_readme_runs_under_torchrun(tmp_path):
    (demo := tmp_path / "demo.py").write_text("\n".join(snippets(README)))
    result = torchrun(demo)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matches one device") == 2


@pytest.mark.parametrize("page", [page for page in MANUAL if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page):
    assert run_on_ranks(run_page, 2, page) == [len(snippets(page))] * 2


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
