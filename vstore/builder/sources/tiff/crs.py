"""The coordinate reference system that a file's GeoKeys describe."""

import math
from collections.abc import Mapping
from typing import Any

import pyproj
from pyproj.crs import (  # type: ignore[attr-defined]
    CoordinateOperation,
    Datum,
    Ellipsoid,
    PrimeMeridian,
    ProjectedCRS,
)
from pyproj.database import get_units_map

type Keys = Mapping[str, Any]
"""By tifffile's names, without their ending "GeoKey"."""

_USER_DEFINED = 32767
_GEOGRAPHIC = 2
_METRE, _DEGREES = 9001, (9102, 9122)
_WKT_MARK = "ESRI PE String = "
_METHODS = {
    1: "tmerc",
    3: "omerc +no_uoff",
    7: "merc",
    8: "lcc",
    9: "lcc",
    10: "laea",
    11: "aea",
    12: "aeqd",
    13: "eqdc",
    14: "stere",
    15: "stere",
    16: "sterea",
    17: "eqc",
    18: "cass",
    19: "gnom",
    20: "mill +R_A",
    21: "ortho",
    22: "poly",
    23: "robin",
    24: "sinu",
    25: "vandg +R_A",
    28: "cea",
    9815: "omerc",
}
"""By GeoTIFF's number: PROJ's name."""
_CONIC_WITH_ONE_PARALLEL, _POLAR = 9, 15
_CYLINDRICAL, _OBLIQUE = (7, 17, 28), (3, 9815)
# Writers disagree on which of these keys a method takes, so each is accepted for all.
_PARAMETERS = {
    "lat_0": ("ProjNatOriginLat", "ProjFalseOriginLat", "ProjCenterLat"),
    "lon_0": (
        "ProjStraightVertPoleLong",
        "ProjNatOriginLong",
        "ProjFalseOriginLong",
        "ProjCenterLong",
    ),
    "x_0": ("ProjFalseEasting", "ProjCenterEasting", "ProjFalseOriginEasting"),
    "y_0": ("ProjFalseNorthing", "ProjCenterNorthing", "ProjFalseOriginNorthing"),
    "k_0": ("ProjScaleAtNatOrigin", "ProjScaleAtCenter"),
    "lat_1": ("ProjStdParallel1",),
    "lat_2": ("ProjStdParallel2",),
    "alpha": ("ProjAzimuthAngle",),
    "gamma": ("ProjRectifiedGridAngle",),
}


def crs_of(keys: Keys) -> pyproj.CRS | None:
    """None if the keys name none, or one that is not known here."""
    try:
        if keys.get("GTModelType") == _GEOGRAPHIC:
            return _geographic(keys)
        return _projected(keys)
    except (pyproj.exceptions.CRSError, KeyError):
        return None


def _code(keys: Keys, name: str) -> int:
    """An EPSG code, or 0."""
    return int(keys.get(name, 0)) % _USER_DEFINED


def _projected(keys: Keys) -> pyproj.CRS:
    if code := _code(keys, "ProjectedCSType"):
        crs = pyproj.CRS.from_epsg(code)
        metres = crs.axis_info[0].unit_conversion_factor
        if "ProjLinearUnits" not in keys or abs(_metres(keys) / metres - 1) < 1e-9:
            return crs
        # The file's unit overrules that of the code.
        return _in_units(crs, _metres(keys))
    for citation in (str(keys.get(name, "")) for name in ("PCSCitation", "GTCitation")):
        if _WKT_MARK in citation and "ProjCoordTrans" not in keys:
            return pyproj.CRS.from_wkt(citation.partition(_WKT_MARK)[2].rstrip("|"))
    conversion: Any
    if code := _code(keys, "Projection"):
        conversion = CoordinateOperation.from_epsg(code)
    else:
        conversion = pyproj.CRS(f"{_projection(keys)} +ellps=WGS84").coordinate_operation
    return _in_units(ProjectedCRS(conversion, geodetic_crs=_geographic(keys)), _metres(keys))


def _in_units(crs: pyproj.CRS, metres: float) -> pyproj.CRS:
    document = crs.to_json_dict()
    document.pop("id", None)
    if metres != crs.axis_info[0].unit_conversion_factor:
        unit = {"type": "LinearUnit", "name": f"{metres:.15g} m", "conversion_factor": metres}
        for axis in document["coordinate_system"]["axis"]:
            axis["unit"] = unit
    return pyproj.CRS.from_json_dict(document)


def _metres(keys: Keys) -> float:
    """The length of the projection's unit."""
    code = int(keys.get("ProjLinearUnits", _METRE))
    if code == _METRE:
        return 1.0
    if code == _USER_DEFINED:
        return float(keys["ProjLinearUnitSize"])
    units = get_units_map("EPSG", "linear").values()
    return {int(unit.code): float(unit.conv_factor) for unit in units}[code]


def _projection(keys: Keys) -> str:
    method = int(keys["ProjCoordTrans"])
    terms = {
        term: float(keys[name])
        for term, names in _PARAMETERS.items()
        for name in reversed(names)
        if name in keys
    }
    for term in terms.keys() & {"x_0", "y_0"}:
        terms[term] *= _metres(keys)
    if method == _CONIC_WITH_ONE_PARALLEL:
        terms["lat_1"] = terms["lat_0"]
    elif method == _POLAR and abs(terms["lat_0"]) != 90:
        # The latitude is that of true scale, and its sign names the pole.
        terms |= {"lat_ts": terms["lat_0"], "lat_0": 90 if terms["lat_0"] > 0 else -90}
        terms.pop("k_0", None)
    elif method in _CYLINDRICAL and "lat_1" in terms:
        terms["lat_ts"] = terms.pop("lat_1")
    elif method in _OBLIQUE:
        terms["lonc"] = terms.pop("lon_0")
    return " ".join([f"+proj={_METHODS[method]}", *(f"+{k}={v!r}" for k, v in terms.items())])


def _geographic(keys: Keys) -> pyproj.CRS:
    if code := _code(keys, "GeographicType"):
        return pyproj.CRS.from_epsg(code)
    if keys.get("GeogAngularUnits", _DEGREES[0]) not in _DEGREES:
        raise KeyError("GeogAngularUnits")
    if code := _code(keys, "GeogGeodeticDatum"):
        return pyproj.crs.GeographicCRS(datum=Datum.from_epsg(code))
    if code := _code(keys, "GeogEllipsoid"):
        ellipsoid = Ellipsoid.from_epsg(code)
        major, minor = ellipsoid.semi_major_metre, ellipsoid.semi_minor_metre
    else:
        major, inverse = float(keys["GeogSemiMajorAxis"]), float(keys.get("GeogInvFlattening", 0))
        minor = float(keys.get("GeogSemiMinorAxis", major - major / inverse if inverse else major))
    meridian = float(keys.get("GeogPrimeMeridianLong", 0))
    if not meridian and (code := _code(keys, "GeogPrimeMeridian")):
        named = PrimeMeridian.from_epsg(code)
        meridian = math.degrees(named.longitude * float(named.unit_conversion_factor))
    return pyproj.CRS(f"+proj=longlat +a={major!r} +b={minor!r} +pm={meridian!r}")
