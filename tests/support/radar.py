"""Writing small RADOLAN, ODIM and KNMI files, as their producers do."""

from datetime import datetime, timedelta

import h5py
import numpy as np
import pyproj

NOON = datetime(2021, 7, 14, 12)
LAEA = "+proj=laea +lat_0=55.0 +lon_0=10.0 +x_0=1950000.0 +y_0=-2100000.0 +units=m +ellps=WGS84"
KNMI_STEREOGRAPHIC = "+proj=stere +lat_0=90 +lon_0=0 +lat_ts=60 +a=6378.14 +b=6356.75 +x_0=0 y_0=0"
OPERA_CODES = {"gain": 1.0, "offset": 0.0, "nodata": -9999000.0, "undetect": -8888000.0}
BYTE_CODES = {"gain": 0.5, "offset": -32.0, "nodata": 255.0, "undetect": 0.0}
RUN_LENGTH = b"PG102045100000814BY29371LV 6  1.0 19.0CS0BG460460\x03"


def radolan(cells, time=NOON, product="RW", *, exponent=-1, version=3, more="", sites="boo,ros"):
    """The bytes of a file. `cells` are uint8, or uint16 with their flags; `more` are entries."""
    rows, columns = cells.shape
    start = f"{product}{time:%d%H%M}10000{time:%m%y}BY"
    rest = (
        f"VS{version:2}SW   2.13.1PR E{exponent:+03}INT  60GP{rows:4}x{columns:4}{more}"
        f"MS{len(sites) + 2:3}<{sites}>\x03"
    )
    size = len(start) + 7 + len(rest) + cells.nbytes
    return f"{start}{size:7}{rest}".encode() + cells.astype(cells.dtype.newbyteorder("<")).tobytes()


def label(file, path, **attrs):
    """Texts have a fixed length in these formats."""
    group = file.require_group(path)
    for name, value in attrs.items():
        group.attrs[name] = np.bytes_(value) if isinstance(value, str) else value


def odim_time(time, prefix=""):
    return {f"{prefix}date": f"{time:%Y%m%d}", f"{prefix}time": f"{time:%H%M%S}"}


def odim(target, layers, time=NOON, *, kind="COMP", **storage):
    """`layers` gives cells and `what` by path, such as dataset1/data1. Cells are 2 km wide."""
    rows, columns = next(iter(layers.values()))[0].shape
    west, south = 1_900_000, -2_200_000
    corners = [west, west + 2000 * columns], [south, south + 2000 * rows]
    lon, lat = pyproj.Proj(LAEA)(*corners, inverse=True)
    with h5py.File(target, "w") as file:
        label(file, "/", Conventions="ODIM_H5/V2_4")
        label(file, "what", object=kind, source="ORG:247", **odim_time(time))
        label(file, "where", projdef=LAEA, xsize=columns, ysize=rows, xscale=2e3, yscale=2e3)
        label(file, "where", LL_lon=lon[0], LL_lat=lat[0], UR_lon=lon[1], UR_lat=lat[1])
        for path, (cells, what) in layers.items():
            file.create_dataset(f"{path}/data", data=cells, **({"compression": "gzip"} | storage))
            label(file, f"{path}/what", **what)
    return target


def knmi_time(time):
    return f"{time:%d-%b-%Y;%H:%M:%S}.000".upper()


def knmi(target, images, time=NOON, *, formula="GEO=0.5*PV+-32", is_nowcast=False, **storage):
    """`images` are pairs of a parameter and cells; a nowcast's are five minutes apart."""
    rows, columns = images[0][1].shape
    end = time + timedelta(minutes=5 * (len(images) - 1)) if is_nowcast else time
    start = time if is_nowcast else time - timedelta(minutes=5)
    with h5py.File(target, "w") as file:
        label(file, "overview", product_datetime_start=knmi_time(start))
        file["overview"].attrs["product_datetime_end"] = [np.bytes_(knmi_time(end))]
        label(file, "geographic", geo_dim_pixel="KM,KM", geo_pixel_def="LU")
        label(file, "geographic", geo_number_rows=[rows], geo_number_columns=[columns])
        label(file, "geographic", geo_pixel_size_x=[1.0000035], geo_pixel_size_y=[-1.0000048])
        label(file, "geographic", geo_column_offset=[0.0], geo_row_offset=[3649.982])
        label(file, "geographic/map_projection", projection_proj4_params=KNMI_STEREOGRAPHIC)
        for index, (parameter, cells) in enumerate(images):
            path = f"image{index + 1}"
            options = {"compression": "gzip"} | storage
            file.create_dataset(f"{path}/image_data", data=cells, **options)
            label(file, path, image_geo_parameter=parameter)
            if is_nowcast:
                valid = time + timedelta(minutes=5 * index)
                label(file, path, image_datetime_valid=knmi_time(valid))
            label(
                file,
                f"{path}/calibration",
                calibration_formulas=formula,
                calibration_missing_data=[0],
                calibration_out_of_image=[np.iinfo(cells.dtype).max],
            )
    return target
