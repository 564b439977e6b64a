"""Running the examples of a page of the manual."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.files import ROOT
from support.processes import python, run

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def examples(page, kind):
    return "".join(re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.M | re.S))


def for_each(pages):
    names = [str(page.relative_to(ROOT)) for page in pages]
    return pytest.mark.parametrize("page", pages, ids=names)


def run_page(page, demo, folder):
    """Run a page's shell examples in a copy of the demo, then its Python ones as one program."""
    shell, program = examples(page, "sh"), examples(page, "python")
    for name in ("archive", "reanalysis", "runs"):
        shutil.copytree(demo / name, folder / name)
    if "build radklim" in shell:
        shutil.copytree(demo / "archive", folder / "radklim")
    else:
        shutil.copytree(demo / "radklim.icechunk", folder / "radklim.icechunk")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run(["bash", "-ec", shell], cwd=folder, env=os.environ | {"PATH": path})
    return python(program, cwd=folder).stdout
