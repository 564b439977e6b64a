"""A store keeps its names when ecCodes comes to name its fields otherwise."""

import shutil
import sys

import pytest
from numpy.testing import assert_array_equal
from support.files import ROOT
from support.grib import cells, message, write
from support.processes import run

import vstore


@pytest.fixture
def with_other_eccodes(tmp_path):
    """Runs a command with definitions by which temperature is `temp`."""
    folder = tmp_path / "definitions/grib2/localConcepts/ecmf"
    folder.mkdir(parents=True)
    codes = "discipline = 0; parameterCategory = 0; parameterNumber = 0; centre = 98;"
    for concept, name in {"shortName": "temp", "cfVarName": "temp", "paramId": "999130"}.items():
        (folder / f"{concept}.def").write_text(f"'{name}' = {{ {codes} }}\n")
    setting = f"ECCODES_EXTRA_DEFINITION_PATH={tmp_path / 'definitions'}"
    return lambda *words: run(["env", setting, sys.executable, "-m", "vstore", *map(str, words)])


def test_an_update_with_a_new_level_and_a_repeated_message(with_other_eccodes, source, tmp_path):
    store, fresh, first = tmp_path / "store", tmp_path / "fresh", message(cells(0))
    write(source / "old.grib", first)
    vstore.build(source, store)
    write(source / "new.grib", first, message(cells(1), run=1))
    write(source / "level.grib", message(cells(2), level=50))
    with_other_eccodes("build", source, store)
    dataset = vstore.open_dataset(store)
    assert list(dataset) == ["t"]
    assert_array_equal([*dataset.t[:, 0], dataset.t[0, 1]], [cells(0), cells(1), cells(2)])
    with_other_eccodes("verify", store, "--deep")
    with_other_eccodes("build", source, fresh)
    assert list(vstore.open_dataset(fresh)) == ["temp"]


def test_a_store_of_format_2_keeps_its_names_in_a_new_scan(with_other_eccodes, tmp_path):
    shutil.copytree(ROOT / "tests/formats/v2", tmp_path / "v2")
    source, store = tmp_path / "v2/source", tmp_path / "v2/store"
    with_other_eccodes("relocate", store, source)
    with_other_eccodes("build", source, store)
    names = set(vstore.open_dataset(store))
    assert names & {"t", "temp", "RW"} == {"t", "RW"}
    with_other_eccodes("build", source, tmp_path / "fresh")
    assert "temp" in vstore.open_dataset(tmp_path / "fresh")
