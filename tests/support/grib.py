"""Writing GRIB files for tests, and reading them with ecCodes alone."""

from dataclasses import dataclass
from datetime import datetime

import eccodes
import numpy as np

SHAPE = (4, 6)
MISSING = 1e20
LAMBERT = {
    "gridDefinitionTemplateNumber": 30,
    "shapeOfTheEarth": 6,
    "latitudeOfFirstGridPointInDegrees": 30.0,
    "longitudeOfFirstGridPointInDegrees": 250.0,
    "LaDInDegrees": 25.0,
    "LoVInDegrees": 265.0,
    "Latin1InDegrees": 25.0,
    "Latin2InDegrees": 25.0,
    "Dx": 80_000_000,
    "Dy": 80_000_000,
    "jScansPositively": 1,
}


def cells(seed, shape=SHAPE):
    """Whole numbers, which 16 bits hold exactly."""
    return np.random.default_rng(seed).integers(1, 1000, shape).astype(float)


def regular_grid(shape, step=1.0):
    rows, columns = shape
    return {
        "Ni": columns,
        "Nj": rows,
        "latitudeOfFirstGridPointInDegrees": 50.0,
        "latitudeOfLastGridPointInDegrees": 50 - (rows - 1) * step,
        "longitudeOfFirstGridPointInDegrees": 10.0,
        "longitudeOfLastGridPointInDegrees": 10 + (columns - 1) * step,
        "iDirectionIncrementInDegrees": step,
        "jDirectionIncrementInDegrees": step,
    }


def from_sample(sample, values=None, **keys):
    """Keys are set in their order. NaN among the values gives a bitmap."""
    handle = eccodes.codes_grib_new_from_samples(sample)
    try:
        packing = keys.pop("packingType", None)
        for key, value in keys.items():
            eccodes.codes_set(handle, key, value)
        if values is not None:
            eccodes.codes_set(handle, "bitsPerValue", 16)
            if np.isnan(values).any():
                eccodes.codes_set(handle, "missingValue", MISSING)
                eccodes.codes_set(handle, "bitmapPresent", 1)
            flat = np.nan_to_num(values, nan=MISSING).ravel()
            eccodes.codes_set_values(handle, flat)
            if packing:
                eccodes.codes_set(handle, "packingType", packing)
                eccodes.codes_set_values(handle, flat)
        return eccodes.codes_get_message(handle)
    finally:
        eccodes.codes_release(handle)


def message(values, name="t", *, run=0, lead=0, member=None, edition=2, grid=None, **keys):
    """One field, by default at 500 hPa. `run` counts hours from 2020-01-01."""
    head = {"dataDate": 20200101 + run // 24, "dataTime": run % 24 * 100}
    if member is not None:
        head |= {"productDefinitionTemplateNumber": 1} if edition == 2 else {}
        head |= {"number": member, "totalNumber": 5}
    head |= grid | {"Nx": values.shape[1], "Ny": values.shape[0]} if grid else {}
    head |= {} if grid else regular_grid(values.shape)
    head |= {"shortName": name} if name else {}
    if "typeOfLevel" not in keys and name in ("t", "u", "v", "z", "gh"):
        head |= {"typeOfLevel": "isobaricInhPa", "level": keys.pop("level", 500)}
    keys |= {} if "stepRange" in keys else {"step": lead}
    return from_sample(f"regular_ll_sfc_grib{edition}", values, **head | keys)


def sections(data):
    """Those of a GRIB 2 message of one field, by number."""
    found, at = {}, 16
    while at < len(data) - 4:
        length = int.from_bytes(data[at : at + 4])
        found[data[at + 4]] = data[at : at + length]
        at += length
    return found


def joined(first, *others, share_bitmap=False):
    """One GRIB 2 message of several fields on one grid, as NCEP writes its winds."""
    body = b"".join(sections(first).values())
    for other in map(sections, others):
        bitmap = b"\0\0\0\6\6\xfe" if share_bitmap else other[6]
        body += other[4] + other[5] + bitmap + other[7]
    return first[:8] + (len(body) + 20).to_bytes(8) + body + b"7777"


def write(path, *messages):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(messages))
    return path


@dataclass
class Decoded:
    keys: dict
    valid: np.datetime64
    values: np.ndarray


def decoded(path, *keys):
    """Every field of a file by ecCodes' own reader, flat and as float32."""
    eccodes.codes_grib_multi_support_on()
    try:
        with open(path, "rb") as file:
            eccodes.codes_grib_multi_support_reset_file(file)
            while handle := eccodes.codes_grib_new_from_file(file):
                eccodes.codes_set(handle, "missingValue", MISSING)
                values = eccodes.codes_get_values(handle)
                date, time = (eccodes.codes_get(handle, f"validity{k}") for k in ("Date", "Time"))
                found = {key: eccodes.codes_get_array(handle, key) for key in keys}
                eccodes.codes_release(handle)
                yield Decoded(
                    {key: value[0] if len(value) == 1 else value for key, value in found.items()},
                    np.datetime64(datetime.strptime(f"{date:08}{time:04}", "%Y%m%d%H%M")),
                    np.where(values == MISSING, np.nan, values).astype("f4"),
                )
    finally:
        eccodes.codes_grib_multi_support_off()
