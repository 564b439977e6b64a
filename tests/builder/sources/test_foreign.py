"""A file of a well-known format that vstore does not read is called by that format's name."""

import gzip

import pytest
from support.files import rain_file

import vstore
from vstore.builder.sources.foreign import foreign_format
from vstore.builder.sources.view import View

HDF4 = b"\x0e\x03\x13\x01" + bytes(100)
NIMROD = (512).to_bytes(4) + bytes(range(256)) * 2 + (512).to_bytes(4) + bytes(100)


@pytest.mark.parametrize(
    ("path", "content", "name"),
    [
        ("a.hdf", HDF4, "HDF4"),
        ("a.dat", NIMROD, "NIMROD"),
        ("a", b"GIF89a\1\0\1\0", "GIF"),
        ("a", b"IUSD01 EDZW 011200\r\r\nBUFR\0\1\0\4", "BUFR"),
        ("a.asc", b"NCOLS 900\nNROWS 900\n", "Esri ASCII grid"),
        ("a.txt", b"# Stations\r\nid;time;rain\r\n1;2020-01-01;0,4\r\n", "CSV"),
        ("a.CSV", b"rain\n1\n", "CSV"),
        ("README.md", b"Rain, hourly\nFor Germany, since 2001\n", ""),
        ("notes.txt", b"Downloaded on Monday.\nComplete.\n", ""),
        ("a.bin", bytes(600), ""),
    ],
)
def test_a_format_is_known_by_its_start(path, content, name):
    assert foreign_format(View.of_bytes(content), path) == name


def test_a_build_names_them_alone_beside_data_and_under_the_name_of_data(source, store):
    (source / "radar.dat.gz").write_bytes(gzip.compress(NIMROD))
    with pytest.raises(vstore.BuildError, match=r"(?s)radar\.dat\.gz.*NIMROD"):
        vstore.build(source, store)
    rain_file(source, 0)
    assert "(NIMROD), such as radar.dat.gz" in " ".join(str(vstore.build(source, store)).split())
    (source / "modis.nc").write_bytes(HDF4)
    with pytest.raises(vstore.BuildError, match=r"(?s)modis\.nc.*HDF4"):
        vstore.build(source, store)
