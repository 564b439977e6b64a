import re
import tomllib
from pathlib import Path

import vstore


def test_messages_name_only_extras_that_exist():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    code = "".join(file.read_text() for file in Path(vstore.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'require_extra\(\s*"[\w.]+",\s*"(\w+)"', code))
    assert "grib" in named
    assert named <= project["optional-dependencies"].keys()
