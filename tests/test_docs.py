"""The examples of the manual run, in order, on the demo's archive."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.processes import cli, python, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


def run_page(page, folder, *, with_torch):
    """Shell examples come first on a page; its Python examples are one program."""
    cli("demo", folder)
    shutil.copytree(folder / "archive", folder / "radklim")
    if any("build radklim" in code for _, code in examples(page)):
        shutil.rmtree(folder / "radklim.icechunk")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = "".join(code for kind, code in examples(page) if kind == "sh")
    run(["bash", "-ec", shell], cwd=folder, env=os.environ | {"PATH": path})
    blocks = [code for kind, code in examples(page) if kind == "python"]
    python("".join(code for code in blocks if with_torch or "torch" not in code), cwd=folder)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path / "work", with_torch=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
