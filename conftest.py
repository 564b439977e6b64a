"""The examples in docstrings run in the folder that `vstore demo` writes."""

import numpy as np
import pytest

import vstore
from vstore.commands.demo import run_demo


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    list(run_demo(folder))
    return folder


@pytest.fixture(autouse=True)
def doctest_setting(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("demo_folder"))
        doctest_namespace.update(np=np, vstore=vstore)
