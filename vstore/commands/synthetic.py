"""Made-up rain in files of RADKLIM's layout, for the demo, the tests and the benchmarks."""

from pathlib import Path

import netCDF4
import numpy as np

from vstore.schema.values import Array

FILL = np.float32(999.0)
_EARTH_RADIUS = 6_370_040.0
_SOUTH_WEST = (-4_758_145.0, -442_962.0)
_EXTENT = (1_100_000.0, 900_000.0)


class Weather:
    """Showers that drift north-east over a grid whose rim no radar covers."""

    def __init__(self, shape: tuple[int, int], seed: int = 0) -> None:
        self.shape = shape
        rng = np.random.default_rng(seed)
        waves = np.hypot(*np.meshgrid(*(np.fft.fftfreq(n) * n for n in shape), indexing="ij"))
        spectra = np.fft.fft2(rng.standard_normal((2, *shape))) / (3 + waves) ** 2.2
        fields = np.fft.ifft2(spectra).real
        self._fields = ((fields - fields.mean()) / fields.std()).astype("f4")
        down, across = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
        self._outside = np.hypot(down, across) > 0.89 + 0.05 * np.sin(7 * np.arctan2(down, across))

    def frame(self, step: int) -> Array:
        phase = np.float32(step / 15)
        field = np.cos(phase) * self._fields[0] + np.sin(phase) * self._fields[1]
        rain = np.maximum(np.roll(field, (step, 2 * step), (0, 1)) - 0.8, 0) ** 2 * 4
        return np.where(self._outside, FILL, rain.round(2))


def coordinates_of(shape: tuple[int, int]) -> dict[str, tuple[tuple[str, ...], Array, str, str]]:
    """By name: dimensions, values, standard name and units."""
    y, x = (
        corner + np.arange(size) * (extent / size)
        for corner, extent, size in zip(_SOUTH_WEST, _EXTENT, shape, strict=True)
    )
    reach = _EARTH_RADIUS * (1 + np.sin(np.radians(60)))
    lat = 90 - 2 * np.degrees(np.arctan(np.hypot(x, y[:, None]) / reach))
    lon = 10 + np.degrees(np.arctan2(x, -y[:, None]))
    return {
        "y": (("y",), y, "projection_y_coordinate", "m"),
        "x": (("x",), x, "projection_x_coordinate", "m"),
        "lat": (("y", "x"), lat, "latitude", "degrees_north"),
        "lon": (("y", "x"), lon, "longitude", "degrees_east"),
    }


def write_file(
    path: Path, weather: Weather, times: Array, first_step: int, shuffle: bool = False
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    with netCDF4.Dataset(unfinished, "w") as file:
        file.title = "Made-up rain in the layout of RADKLIM"
        file.createDimension("time", None)
        for dim, size in zip("yx", weather.shape, strict=True):
            file.createDimension(dim, size)
        seconds = times.astype("M8[s]").astype("f8")
        coordinates = {"time": (("time",), seconds, "time", "seconds since 1970-01-01 00:00:00")}
        grid = coordinates_of(weather.shape)
        for name, (dims, values, meaning, units) in (coordinates | grid).items():
            coordinate = file.createVariable(name, "f8", dims)
            coordinate.standard_name, coordinate.units = meaning, units
            coordinate[:] = values
        file.createVariable("crs", "f8").grid_mapping_name = "polar_stereographic"
        rain = file.createVariable(
            "RR",
            "f4",
            ("time", "y", "x"),
            compression="zlib",
            shuffle=shuffle,
            chunksizes=(1, *weather.shape),
            fill_value=FILL,
        )
        rain.long_name, rain.units = "Rainfall", "kg m-2"
        rain.coordinates, rain.grid_mapping = "lat lon", "crs"
        for index in range(len(times)):
            rain[index] = weather.frame(first_step + index)
    unfinished.replace(path)


def write_archive(
    folder: Path,
    days: range,
    shape: tuple[int, int],
    steps_per_day: int = 24,
    shuffle: bool = False,
) -> list[Path]:
    """One file a day, counted from 2010-01-01. Files that exist are left as they are."""
    weather, paths = Weather(shape), []
    for number in days:
        day = np.datetime64("2010-01-01") + np.timedelta64(number, "D")
        times = day + np.arange(steps_per_day) * np.timedelta64(86_400 // steps_per_day, "s")
        year, month, date = str(day).split("-")
        paths.append(folder / year / month / f"rain_{year}{month}{date}.nc")
        if not paths[-1].exists():
            write_file(paths[-1], weather, times, number * steps_per_day, shuffle)
    return paths
