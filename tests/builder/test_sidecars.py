"""Listing images together with the files beside them."""

import tracemalloc

from vstore.builder import sidecars
from vstore.builder.spool import open_spool
from vstore.storage.files import byte_source
from vstore.storage.files.globs import Glob
from vstore.storage.location import Location


def listed(folder):
    """The number of images, that of those with sidecars, and the most memory that it took."""
    source, store = byte_source(Location.parse(folder)), Location.parse(folder / "store")
    images = with_sidecars = 0
    with open_spool() as spool:
        seen = sidecars.Sidecars(spool)
        tracemalloc.start()
        try:
            for file in seen.list_files(source, Glob("*.tif"), store):
                images += 1
                with_sidecars += bool(seen.of(file.path))
            return images, with_sidecars, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def test_ten_times_the_images_in_one_folder_take_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sidecars, "_AT_ONCE", 32)
    peaks = []
    for count in (160, 1600):
        for number in range(count):
            (tmp_path / f"{number}.tif").touch()
            (tmp_path / (f"{number}.tif.aux.xml", f"{number}.tfw", "other")[number % 4 % 3]).touch()
        images, with_sidecars, peak = listed(tmp_path)
        assert (images, with_sidecars) == (count, count * 3 // 4)
        peaks.append(peak)
    assert peaks[1] < 2 * peaks[0]
