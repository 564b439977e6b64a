"""Running the examples of a page of the manual."""

import os
import re
import shutil
import sys
from pathlib import Path

from support.processes import cli, python, run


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
