"""The archives of the three workloads, and the converted copies that they are measured against."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import eccodes
import h5py
import netCDF4
import numpy as np
import zarr
from bench_archives import FULL_SIZE, REAL_RAIN
from bench_jobs import AIR, AIR_STEPS, CHANNELS, GLOBE, LEVELS, ORIGIN, PATCH_NAMES

from vstore.commands import synthetic

RADAR_STEPS, PATCH_STEPS = 3 * 288, 32
# A prime, so that the repeats never line up with a file, a chunk or a window.
DISTINCT_FRAMES = 59
NEW_CDS_CHUNKS = {"time": 24, "level": 5, "latitude": 91, "longitude": 180}
QUANTA_PER_STD = 4096

type Frames = Callable[[int], np.ndarray]


@cache
def _rain() -> np.ndarray:
    if REAL_RAIN.exists():
        with np.load(REAL_RAIN) as real:
            rain = real["hundredths_mm"][:DISTINCT_FRAMES].astype("f4") / 100
            return np.where(real["outside"], synthetic.FILL, rain)
    weather = synthetic.Weather(FULL_SIZE)
    return np.stack([weather.frame(step) for step in range(DISTINCT_FRAMES)])


def rain_frame(step: int) -> np.ndarray:
    frame = _rain()[step % DISTINCT_FRAMES]
    return np.where(frame == synthetic.FILL, np.nan, frame)


@cache
def _patterns() -> np.ndarray:
    """Random fields of unit variance, whose amplitudes fall with the wavenumber."""
    rng = np.random.default_rng(0)
    rows, columns = np.meshgrid(*map(np.fft.fftfreq, GLOBE), indexing="ij")
    amplitudes = np.hypot(rows, columns).clip(min=0.016) ** -2.3
    fields = np.fft.ifft2(amplitudes * np.exp(2j * np.pi * rng.random((7, *GLOBE)))).real
    return (fields / fields.std(axis=(1, 2), keepdims=True)).astype("f4")


def air_field(step: int, channel: int) -> np.ndarray:
    """It has 16 bits, as ERA5 has, so every layout holds the same values."""
    east, west = (
        np.roll(_patterns()[(channel + offset) % 7], speed * step + 4 * channel, axis=1)
        for offset, speed in ((0, 2), (3, -7))
    )
    quanta = np.rint((east + west) * np.float32(QUANTA_PER_STD / np.sqrt(2)))
    variable = AIR[CHANNELS[channel][0]]
    return variable.mean + quanta * np.float32(variable.std / QUANTA_PER_STD)


def air_frame(step: int) -> np.ndarray:
    return np.stack([air_field(step, channel) for channel in range(len(CHANNELS))])


def patch_frame(step: int) -> np.ndarray:
    return np.stack([air_field(step, channel) for channel in range(len(PATCH_NAMES))])


def _new_file(path: Path, minutes: range, kind: str = "NETCDF4", **axes: object) -> netCDF4.Dataset:
    units = {"level": "hPa", "latitude": "degrees_north", "longitude": "degrees_east"}
    units["time"] = f"minutes since {ORIGIN}"
    path.parent.mkdir(exist_ok=True)
    file = netCDF4.Dataset(path, "w", format=kind)
    for name, values in {"time": minutes, **axes}.items():
        is_record = name == "time" and kind != "NETCDF4"
        file.createDimension(name, None if is_record else len(values))
        axis = file.createVariable(name, "f8", name)
        axis.units = units.get(name, "km")
        axis[:] = np.array(values)
    return file


def radar(folder: Path) -> None:
    """Daily files as in RADKLIM YW. Each distinct frame is deflated only once."""
    deflated = [zlib.compress(frame.tobytes(), 4) for frame in _rain()]
    y, x = map(range, FULL_SIZE)
    for first in range(0, RADAR_STEPS, 288):
        path = folder / f"rain_{first:04}.nc"
        with _new_file(path, range(5 * first, 5 * (first + 288), 5), y=y, x=x) as file:
            layout = {"shuffle": False, "chunksizes": (1, *FULL_SIZE), "fill_value": synthetic.FILL}
            file.createVariable("RR", "f4", ("time", "y", "x"), "zlib", **layout)
        with h5py.File(path, "a") as file:
            write = file["RR"].id.write_direct_chunk
            for row in range(288):
                write((row, 0, 0), deflated[(first + row) % DISTINCT_FRAMES])


def _cds(folder: Path, steps: int, kind: str, create: Callable) -> None:
    grid = {"latitude": range(90, -91, -1), "longitude": range(360)}
    minutes = range(0, 360 * steps, 360)
    with _new_file(folder / "era5.nc", minutes, kind, level=LEVELS, **grid) as file:
        dims = {
            n: ("time", "level", *grid) if v.has_levels else ("time", *grid) for n, v in AIR.items()
        }
        for variable in [create(file, name, dims[name]) for name in AIR]:
            own = [at for at, (name, _) in enumerate(CHANNELS) if name == variable.name]
            values = np.array([[air_field(step, at) for at in own] for step in range(steps)])
            variable[:steps] = values if len(own) > 1 else values[:, 0]


def old_cds(folder: Path) -> None:
    """NetCDF3 with packed int16, as the Climate Data Store delivered until 2024."""

    def create(file: netCDF4.Dataset, name: str, dims: tuple) -> netCDF4.Variable:
        variable = file.createVariable(name, "i2", dims, fill_value=-32767)
        variable.add_offset = float(AIR[name].mean)
        variable.scale_factor = AIR[name].std / QUANTA_PER_STD
        return variable

    _cds(folder, AIR_STEPS, "NETCDF3_64BIT_OFFSET", create)


def new_cds(folder: Path) -> None:
    """Deflated float32 in chunks that span many steps, as it delivers now."""

    def create(file: netCDF4.Dataset, name: str, dims: tuple) -> netCDF4.Variable:
        chunks = [NEW_CDS_CHUNKS[dim] for dim in dims]
        return file.createVariable(
            name, "f4", dims, "zlib", complevel=1, chunksizes=chunks, fill_value=np.nan
        )

    _cds(folder, NEW_CDS_CHUNKS["time"], "NETCDF4", create)


def grib(folder: Path, packing: str) -> None:
    """GRIB 2 with 16 bits, in a file for each step."""
    corners = {
        "latitudeOfFirst": 90,
        "latitudeOfLast": -90,
        "longitudeOfFirst": 0,
        "longitudeOfLast": 359,
    }
    fixed = {f"{corner}GridPointInDegrees": degrees for corner, degrees in corners.items()}
    fixed |= {f"{axis}DirectionIncrementInDegrees": 1 for axis in "ij"}
    fixed |= {"Nj": GLOBE[0], "Ni": GLOBE[1]}
    folder.mkdir()
    for step in range(AIR_STEPS):
        time = (ORIGIN + np.timedelta64(6 * step, "h")).item()
        with (folder / f"{time:%Y%m%d%H}.grib2").open("wb") as file:
            for channel, (name, level) in enumerate(CHANNELS):
                keys = {"dataDate": int(f"{time:%Y%m%d}"), "hour": time.hour, "bitsPerValue": 16}
                keys["paramId"] = AIR[name].grib_id
                if level:
                    keys["level"] = level
                template = "regular_ll_pl_grib2" if level else "regular_ll_sfc_grib2"
                message = eccodes.codes_grib_new_from_samples(template)
                eccodes.codes_set_key_vals(message, fixed | keys)
                eccodes.codes_set_values(message, air_field(step, channel).astype("f8").ravel())
                eccodes.codes_set(message, "packingType", packing)
                file.write(eccodes.codes_get_message(message))
                eccodes.codes_release(message)


def patches(folder: Path) -> None:
    """Hourly fields, each in a shuffled and deflated chunk."""
    values = np.stack([patch_frame(step) for step in range(PATCH_STEPS)], axis=1)
    y, x = map(range, GLOBE)
    with _new_file(folder / "fields.nc", range(0, 60 * PATCH_STEPS, 60), y=y, x=x) as file:
        layout = {"complevel": 1, "chunksizes": (1, *GLOBE), "fill_value": -9999}
        for name, own in zip(PATCH_NAMES, values, strict=True):
            file.createVariable(name, "f4", ("time", "y", "x"), "zlib", **layout)[:] = own


def zarr_copy(path: Path, frames: Frames, steps: int, chunks: tuple[int, ...]) -> None:
    """Decoded float32 under Blosc's LZ4, in the chunks that suit the job."""
    lz4 = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    shape = (steps, *frames(0).shape)
    copy = zarr.create_array(
        path, shape=shape, dtype="f4", chunks=chunks, compressors=lz4, fill_value=np.nan
    )
    for rows in np.arange(steps).reshape(-1, chunks[0]).tolist():
        copy[rows[0] : rows[-1] + 1] = np.stack([frames(row) for row in rows])


ARCHIVES: dict[str, Callable[[Path], None]] = {
    "radar": radar,
    "old CDS": old_cds,
    "new CDS": new_cds,
    "GRIB simple": lambda folder: grib(folder, "grid_simple"),
    "GRIB CCSDS": lambda folder: grib(folder, "grid_ccsds"),
    "GRIB complex": lambda folder: grib(folder, "grid_complex_spatial_differencing"),
    "GRIB JPEG2000": lambda folder: grib(folder, "grid_jpeg"),
    "patches": patches,
}
COPIES: dict[str, Callable[[Path], None]] = {
    "A": lambda path: zarr_copy(path, rain_frame, RADAR_STEPS, (12, 128, 128)),
    "B": lambda path: zarr_copy(path, air_frame, AIR_STEPS, (1, len(CHANNELS), *GLOBE)),
    "C": lambda path: zarr_copy(path, patch_frame, PATCH_STEPS, (1, len(PATCH_NAMES), 32, 32)),
}
