"""Sound files of each format, and a check of what vstore makes of damaged ones.

`scripts/fuzz_parsers.py` and the property tests drive this.
"""

import bz2
import gzip
import io
import math
import re
import tarfile
import zlib
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache

import h5py
import numpy as np

from support import grib, packings, radar
from vstore.builder.options import Options
from vstore.builder.scan.job import ScanJob, Tar, scan
from vstore.builder.sources import cf
from vstore.builder.sources.opening import open_scanned
from vstore.builder.sources.source import read_whole
from vstore.codecs.fields import decode_field
from vstore.codecs.grib import decode_by_eccodes, framing
from vstore.codecs.grib.unpacking import unpack_into
from vstore.errors import Problem, SourceError
from vstore.schema.layout import FieldCodec
from vstore.schema.values import Fingerprint
from vstore.storage.location import Location

_COUNTS = np.arange(24, dtype="u1").reshape(4, 6) * 11
_COUNTS[-1, -1] = 255


def _radolan():
    cells = _COUNTS.astype("u2") + np.array([0, 0x1000, 0x2000, 0x4000, 0x8000, 0], "u2")
    return [
        radar.radolan(cells),
        radar.radolan(cells, product="RV", exponent=-2, version=5, more="VV 060MF 00000008QN 016"),
        radar.radolan(_COUNTS, product="RX", exponent=0),
    ]


def _odim():
    rain = np.where(_COUNTS < 50, radar.OPERA_CODES["undetect"], _COUNTS)
    rate = {"dataset1/data1": (rain, {"quantity": "RATE", **radar.OPERA_CODES})}
    reflectivity = {"dataset1/data1": (_COUNTS, {"quantity": "DBZH", **radar.BYTE_CODES})}
    files = radar.odim(io.BytesIO(), rate, chunks=(3, 4)), radar.odim(io.BytesIO(), reflectivity)
    return [file.getvalue() for file in files]


def _knmi():
    images = [("PRECIP_[MM]", _COUNTS.astype("u2") + lead) for lead in range(2)]
    single = radar.knmi(io.BytesIO(), [("REFLECTIVITY_[DBZ]", _COUNTS)])
    return [single.getvalue(), radar.knmi(io.BytesIO(), images, is_nowcast=True).getvalue()]


def _grib():
    holed = np.where(_COUNTS < 50, np.nan, grib.cells(2))
    return [
        grib.message(grib.cells(0)) + grib.message(grib.cells(1), lead=6),
        grib.message(holed, edition=1),
        grib.joined(grib.message(holed, "u"), grib.message(holed + 1, "v")),
        grib.message(grib.cells(3), grid=grib.LAMBERT, packingType="grid_ccsds"),
        grib.message(np.tile(grib.cells(4), (3, 3)), packingType="grid_complex"),
    ]


def _packings():
    return [
        packings.drawn(name, seed, (4, 6))[0] for name in packings.PACKINGS for seed in range(8)
    ]


def _tar():
    files = []
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
            for hour, name in enumerate(["first", "folder/" * 15 + "second"]):
                data = radar.radolan(
                    _COUNTS.astype("u2") + hour, radar.NOON + timedelta(hours=hour)
                )
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            end = archive.offset + 2 * tarfile.BLOCKSIZE
        files.append(file.getvalue()[:end])
    return files


def _gzip():
    fields = _radolan()[0], grib.message(grib.cells(0))
    return [*(gzip.compress(field, mtime=0) for field in fields), bz2.compress(fields[0])]


_WRITERS = {
    "radolan": _radolan,
    "odim": _odim,
    "knmi": _knmi,
    "grib": _grib,
    "packings": _packings,
    "tar": _tar,
    "gzip": _gzip,
}
FORMATS = tuple(_WRITERS)


@cache
def sound_files(form):
    return _WRITERS[form]()


@cache
def header_positions(form, data):
    """Where a change may matter: most bytes of HDF5 and tar files are padding."""
    positions = {at for at in range(len(data)) if any(data[max(at - 3, 0) : at + 4])}
    if form == "tar":
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                positions -= set(range(member.offset_data, member.offset_data + member.size))
    return sorted(positions)


def damaged(data, changes=(), length=None):
    """`changes` are pairs of a position and its new byte; `length` cuts the file short."""
    changed = bytearray(data)
    for position, byte in changes:
        changed[position] = byte
    return bytes(changed[:length])


def _records(path):
    status = path.stat()
    fingerprint = Fingerprint(path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    root, options = Location.parse(path.parent), Options()
    found = scan(ScanJob(root, fingerprint, options))
    if not isinstance(found, Tar):
        return [found]
    members = [ScanJob(root, found.fingerprint, options, member) for member in found.listing.files]
    return [*found.listing.problems, *map(scan, members)]


def _stored(path, source, variable):
    """From the references, where a container has moved them."""
    chunks = source.chunks([variable])[variable.path]
    is_one_field = chunks.table is not None and chunks.table.size == 3
    if not (is_one_field and chunks.codecs and isinstance(chunks.codecs[0], FieldCodec)):
        return read_whole(source, variable)
    _, offset, length = chunks.table.ravel()
    out = np.empty(chunks.shape, variable.dtype)
    decode_field(chunks.codecs, path.read_bytes()[offset : offset + length], out)
    return out[tuple(map(slice, variable.shape))]


def served(path):
    """The times and the fields that a store of this file would give, or why it would give none."""
    times, fields = set(), []
    for record in _records(path):
        if isinstance(record, Problem):
            return record.found
        if record.no_time:
            raise AssertionError("it is taken for a NetCDF file of fixed fields")
        time = record.times[""]
        times |= set((time.ticks.unpack() // (60 * 10**9 // time.tick_ns)).astype("M8[m]"))
        names = [v.source for v in record.groups[""].variables.values() if v.role == "data"]
        try:
            with open_scanned(Location.parse(path.parent), record) as source:
                for variable in map(source.variables.get, names):
                    values = cf.declared_coding(variable).decode(_stored(path, source, variable))
                    frames = values.reshape(-1, math.prod(variable.shape[-2:]))
                    fields += [frame for frame in frames if not np.isnan(frame).all()]
        except (SourceError, zlib.error) as error:
            return f"on reading: {error}"
    return times, fields


def _plain_radolan(path):
    head, _, body = path.read_bytes().partition(b"\3")
    text = head.decode("latin-1").partition("MS")[0]
    lead = timedelta(minutes=int(re.search(r"VV *(-?\d+)|$", text[17:])[1] or 0))
    time = datetime.strptime(f"20{text[15:17]}{text[13:15]}{text[2:8]}", "%Y%m%d%H%M") + lead
    cells = np.frombuffer(body, "u1" if len(body) == _COUNTS.size else "<u2").astype(int)
    values = (cells & 0xFFF) * float("1" + re.search(r"PR *(E...)", text)[1])
    values[cells & 0x4000 > 0] *= -1
    values[(cells & 0x2000 > 0) | (cells & 0x8FFF == 0x8000 + 2490)] = np.nan
    if len(body) == _COUNTS.size:
        values[np.isin(cells, (249, 250))] = np.nan
    # An altered product code may name a reflectivity.
    return {np.datetime64(time, "m")}, [values, values / 2 - 32.5]


def _plain_odim(path):
    with h5py.File(path) as file:
        what, raw = file["dataset1/data1/what"].attrs, file["dataset1/data1/data"][()].ravel()
        values = raw.astype("f8") * what["gain"] + what["offset"]
        # HDF5 passes over an attribute whose kind is altered, as if it had never been written.
        undetected = raw == what.get("undetect")
        if what["quantity"] in (b"RATE", b"ACRR"):
            values[undetected] = 0
        elif what["quantity"] in (b"DBZH", b"DBZV", b"DBZ"):
            values[undetected & ~((values > -100) & (values <= -30))] = -32
        else:
            values[undetected] = np.nan
        values[raw == what["nodata"]] = np.nan
        text = (file["what"].attrs["date"] + file["what"].attrs["time"][:4]).decode()
    return {np.datetime64(datetime.strptime(text, "%Y%m%d%H%M"), "m")}, [values]


def _plain_knmi(path):
    times, fields = set(), []
    with h5py.File(path) as file:
        for image in (file[name] for name in file if name.startswith("image")):
            calibration, raw = image["calibration"].attrs, image["image_data"][()].ravel()
            gain, offset = calibration["calibration_formulas"][4:].split(b"*PV+")
            codes = [calibration[f"calibration_{n}"] for n in ("missing_data", "out_of_image")]
            values = raw * float(gain) + float(offset)
            is_missing = np.isin(raw, codes)
            unit = image.attrs["image_geo_parameter"].upper().partition(b"[")[2]
            if unit == b"DBZ]" and codes[1] != 0:
                is_missing &= raw != 0
                values[(raw == 0) & ~((values > -100) & (values <= -30))] = -32
            fields.append(np.where(is_missing, np.nan, values))
            text = image.attrs.get("image_datetime_valid")
            text = text or file["overview"].attrs["product_datetime_end"][0]
            times.add(np.datetime64(datetime.strptime(text[:17].decode(), "%d-%b-%Y;%H:%M"), "m"))
    return times, fields


def _in_rows(field):
    """ecCodes leaves the cells as they were scanned."""
    by_column = field.keys["jPointsAreConsecutive"]
    lines = field.values.reshape(field.keys["Ni" if by_column else "Nj"], -1)
    if field.keys["alternativeRowScanning"]:
        lines[1::2] = lines[1::2, ::-1]
    return (lines.T if by_column else lines).ravel()


def _plain_grib(path):
    fields = list(grib.decoded(path, "Ni", "Nj", "jPointsAreConsecutive", "alternativeRowScanning"))
    return {field.valid.astype("M8[m]") for field in fields}, [_in_rows(field) for field in fields]


_PLAIN = {"radolan": _plain_radolan, "odim": _plain_odim, "knmi": _plain_knmi, "grib": _plain_grib}


def _is_part(found, allowed):
    def same(one, other):
        return one.shape == other.shape and np.allclose(one, other, 1e-6, 0, equal_nan=True)

    (times, fields), (allowed_times, allowed_fields) = found, allowed
    return times <= allowed_times and all(
        any(same(field, other) for other in allowed_fields) for field in fields
    )


def _unpacked_as_by_eccodes(data):
    """Our own unpacking must take only what ecCodes takes, and give the same bits."""
    ours, theirs = np.zeros((2, _COUNTS.size), "f4")
    try:
        if not unpack_into(memoryview(data), ours):
            return "left to ecCodes"
    except ValueError as error:
        return str(error)
    chunk = memoryview(data)
    decode_by_eccodes(framing.last_frame(chunk).message(framing.reader_of(chunk)), theirs)
    assert np.array_equal(ours.view("u4"), theirs.view("u4")), f"served {ours}, not {theirs}"
    return ""


def outcome(form, path, sound):
    """Why the file at `path` is refused, or "" if it is read rightly. Raises if it is read wrongly.

    It is right to give what the undamaged file gave, which is `sound`, or what the format's
    plain decoder makes of the damaged one, since a changed date or gain looks like any other.
    """
    with np.errstate(all="ignore"):
        found = served(path)
        if isinstance(found, str):
            return found
        if form == "packings":
            return _unpacked_as_by_eccodes(path.read_bytes())
        if _is_part(found, sound):
            return ""
        plain = set(), []
        with suppress(Exception):
            plain = _PLAIN[form](path)
        assert _is_part(found, (plain[0] | sound[0], plain[1] + sound[1])), f"served {found}"
    return ""
