"""Every real GRIB field that vstore unpacks itself has ecCodes' values, bit for bit."""

import gzip

import numpy as np
import pytest
from support.files import SHARED

from vstore.codecs.grib import decode_by_eccodes, framing, library
from vstore.codecs.grib.unpacking import unpack_into

FILES = sorted(path for kind in ("grib*", "mrms*") for path in SHARED.glob(f"formats/{kind}/*"))
pytestmark = pytest.mark.skipif(not FILES, reason="../shared/formats is absent")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_real_fields(path):
    data = path.read_bytes()
    data = memoryview(gzip.decompress(data) if path.suffix == ".gz" else data)
    for frame in framing.frames(framing.reader_of(data)):
        message = frame.message(framing.reader_of(data))
        with library.opened(message) as keys:
            ours, theirs = np.zeros((2, keys.size("values")), "f4")
            packing = keys.text("packingType")
        decode_by_eccodes(message, theirs)
        if unpack_into(data[frame.start : frame.stop], ours):
            assert np.array_equal(ours.view("u4"), theirs.view("u4"))
        else:
            assert packing == "grid_jpeg" or np.nanmin(theirs) == np.nanmax(theirs)
