"""A program written for a release keeps working."""

import inspect
from operator import attrgetter
from pathlib import Path

import pytest

import vstore

LINES = (Path(__file__).parent / "released_names.txt").read_text().splitlines()
RELEASED = [line for line in LINES if not line.startswith("#")]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_call_is_still_valid(line):
    name, _, parameters = line.removesuffix(")").partition("(")
    if name.startswith(("torch.", "ray.")):
        pytest.importorskip(name.partition(".")[0])
    found = attrgetter(name)(vstore)
    if not parameters:
        return
    then = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    now = inspect.signature(found).parameters
    for position, (key, old) in enumerate(then.items()):
        assert (now[key].kind, now[key].default) == (old.kind, old.default)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == key
    assert all(now[key].default is not inspect.Parameter.empty for key in now.keys() - then.keys())
