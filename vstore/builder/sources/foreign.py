"""Well-known formats that vstore does not read, so that a message can say what a file is."""

import re

from vstore.builder.sources.tiff.selection import WAYS_OUT
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError

CAUSE = "Files cannot be read, since vstore does not support their format"
WAY_OUT = (
    "Convert them to NetCDF, GRIB, GeoTIFF or Zarr. Leave out any that hold no data with --exclude."
)

_HEAD_BYTES = 1 << 12
_SIGNATURES = {
    "HDF4": rb"\x0e\x03\x13\x01",
    "GIF": rb"GIF8[79]a",
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PGM": rb"P[25]\s+[#\d]",
    # These two begin with a Fortran record, which has its length at both ends.
    "NIMROD": rb"\0\0\x02\0.{512}\0\0\x02\0",
    "Met Office PP": rb"\0\0\x01\0.{256}\0\0\x01\0",
    # A bulletin's header may come first.
    "BUFR": rb".{0,256}?BUFR...[\x02-\x04]",
    "NEXRAD Level II": rb"AR2V\d{4}|ARCHIVE2",
    "NEXRAD Level III": rb".{0,32}?SDUS\d\d ",
    "Rainbow": rb"<(volume|product) version=",
    "McIDAS AREA": rb"\0{7}\x04|\0{4}\x04\0{3}",
    "Parquet": rb"PAR1",
    "NumPy": rb"\x93NUMPY",
    "MATLAB": rb"MATLAB 5",
    "Shapefile": rb"\0\0\x27\x0a",
    "SQLite or GeoPackage": rb"SQLite format 3",
    "Erdas Imagine": rb"EHFA_HEADER_TAG",
    "Esri ASCII grid": rb"(?i)\s*ncols\s+\d",
    "PDF": rb"%PDF-",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
    # Two lines with the same separator, and no binary bytes.
    "CSV": rb"(?=[^\0]*\Z)(?:#[^\n]*\n)*+(?![\[{<])[^,;\t\n]{0,64}([,;\t])[^\n]*\n[^\n]{0,64}?\1",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz")
_PROSE_SUFFIXES = (".md", ".rst", ".py", ".sh", ".log", ".json", ".yaml", ".yml", ".xml")


def refusal(name: str) -> UnfitFileError:
    """For a format's name, or for the reason that a TIFF file is passed over."""
    if name in WAYS_OUT:
        return UnfitFileError("TIFF files were not taken for data", name, WAYS_OUT[name])
    return UnfitFileError(CAUSE, name, WAY_OUT)


def foreign_format(view: View, path: str = "") -> str:
    """The name of the format, or '' if it is none of these."""
    head, path = view.read(0, _HEAD_BYTES), path.lower()
    found = next((n for n, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), "")
    if found == "CSV" and path.endswith(_PROSE_SUFFIXES):
        return ""
    return found or ("CSV" if path.endswith(_TABLE_SUFFIXES) else "")
