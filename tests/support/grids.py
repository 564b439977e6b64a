"""Grids of every kind, as (latitudes, longitudes), and a smooth field on the globe."""

import numpy as np
import pyproj


def smooth(lat, lon):
    lat, lon = np.radians(lat), np.radians(lon)
    return 2 + np.sin(lat) + np.cos(lat) * np.sin(lon) + np.cos(lat) ** 2 * np.cos(2 * lon)


def regular(lat, lon):
    return np.broadcast_arrays(np.asarray(lat, float)[:, None], np.asarray(lon, float))


def projected(crs, x, y):
    to_earth = pyproj.Transformer.from_crs(crs, "+proj=longlat +R=6371000", always_xy=True)
    lon, lat = to_earth.transform(*np.meshgrid(x, y))
    return [np.where(np.isfinite(part), part, np.nan) for part in (lat, lon)]


def stereographic(lat, lon, km, count):
    metres = (np.arange(count) - (count - 1) / 2) * km * 1000
    return projected(f"+proj=stere +lat_0={lat} +lon_0={lon} +R=6371000", metres, metres[3:])


def rotated(lat, lon):
    """A regular grid whose poles lie at 50 degrees."""
    lat, lon = np.radians(regular(lat, lon))
    x, y, z = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    cos, sin = np.cos(np.radians(40)), np.sin(np.radians(40))
    return np.degrees([np.arcsin(sin * x + cos * z), np.arctan2(y, cos * x - sin * z)])


def octahedral(rows):
    """ECMWF's reduced Gaussian grid with that many rows from pole to equator."""
    lat = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(2 * rows)[0]))[::-1]
    counts = 20 + 4 * np.array([*range(rows), *reversed(range(rows))])
    return np.repeat(lat, counts), np.concatenate([np.arange(n) * 360 / n for n in counts])


def mesh(count):
    """Points that lie evenly on the globe, in no order."""
    numbers = np.random.default_rng(0).permutation(count)
    return np.degrees(np.arcsin(1 - (2 * numbers + 1) / count)), numbers * 137.50776405 % 360


def stations(count, lat=(45, 55), lon=(-8, 12)):
    rng = np.random.default_rng(1)
    return rng.uniform(*lat, count), rng.uniform(*lon, count)
