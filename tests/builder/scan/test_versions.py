"""Records of an older scanner."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from support.files import rain_file
from support.oracle import assert_exact, truth
from support.processes import cli

import vstore
from vstore.builder import survey
from vstore.builder.scan import job
from vstore.schema.values import Ints
from vstore.storage import repository
from vstore.storage.location import Location


@pytest.fixture
def released(tmp_path):
    """The store of format 1, pointed at a copy of its files by other means than `relocate`."""
    shutil.copytree(Path(__file__).parents[2] / "formats/v1", tmp_path / "v1")
    source, store = tmp_path / "v1/source", tmp_path / "v1/store"
    location = Location.parse(store)
    repository.point_at(repository.open_repository(location), location, Location.parse(source))
    return source, store


def test_an_update_rescans_says_so_and_keeps_statistics(released):
    source, store = released
    assert vstore.build(source, store, dry_run=True).changes == {"rescanned": 3}
    report = vstore.build(source, store)
    assert (report.scanned, report.changes) == (3, {"rescanned": 3})
    assert "Rescanned 3 files that an older version" in str(report)
    assert_exact(store, source)
    assert vstore.Reader(store).stats()["v"].max == truth(source, "v").max()
    again = vstore.build(source, store)
    assert (again.scanned, again.committed) == (0, False)


def test_relocate_rescans_too(released):
    source, store = released
    done = cli("relocate", store, source)
    assert "Rescanned 3 files" in done.stdout + done.stderr
    assert vstore.Reader(store).stats()["v"].max == truth(source, "v").max()


def refusing_scan(scan_job):
    return job.unreadable("refused now").problem(scan_job.path)


def test_a_file_that_is_refused_now_does_not_stop_a_move(released, monkeypatch):
    source, store = released
    monkeypatch.setattr(survey, "scan", refusing_scan)
    cli("relocate", store, source)
    assert_exact(store, source)
    with pytest.raises(vstore.BuildError, match="refused now"):
        vstore.build(source, store)


def faulty_scan(scan_job):
    """An older scanner, which had the chunks of the first file in the wrong order."""
    record = job.scan(scan_job)
    if record.path == "rain_000.nc":
        variables = record.groups[""].variables
        backwards = Ints.pack(variables["RR"].table.unpack()[::-1])
        variables["RR"] = replace(variables["RR"], table=backwards)
    return replace(record, scan_version=0)


def test_what_a_rescan_corrects_is_written_anew_and_its_statistics_go(source, store, monkeypatch):
    for day in range(2):
        rain_file(source, day)
    with monkeypatch.context() as patch:
        patch.setattr(survey, "scan", faulty_scan)
        vstore.build(source, store)
    cli("stats", store)
    assert not np.array_equal(vstore.Reader(store).read()["RR"], truth(source), equal_nan=True)
    vstore.build(source, store)
    assert_exact(store, source)
    reader = vstore.Reader(store)
    assert reader.stats(start=reader.times[24])["RR"].max == np.nanmax(truth(source)[24:])
    with pytest.raises(vstore.VstoreError, match="vstore stats"):
        reader.stats()
    cli("stats", store)
    (source / "rain_000.nc").touch()
    vstore.build(source, store)
    assert vstore.Reader(store).stats()["RR"].max == np.nanmax(truth(source))
