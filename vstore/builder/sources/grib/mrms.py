"""The products of NOAA's radar mosaic MRMS, which ecCodes does not know.

Their messages state no name, units or period, and mark empty cells with plain numbers. The facts
here are from NSSL's GRIB 2 user tables, versions 10 to 12.2. Retired products stay, for archives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vstore.schema.values import Attrs

_CENTRE, _DISCIPLINE = 161, 209
_HOUR, _DAY = 3600, 86400
_HOURS = (1, 3, 6, 12, 24, 48, 72)
_SWATH_MINUTES = (30, 60, 120, 240, 360, 1440)
_SINCE_NOON = "RadarOnly_QPE_Since12Z"

# Each pair is the code for a missing value and that for no coverage.
_SMALL, _LARGE = (-1, -3), (-99, -999)
_ZERO = ()
"""These products have 0 for both, and 0 is also their value in calm weather."""
_FLASH = (-9999, -999)
"""Version 12.1 replaced the second with the first."""

_PRECIPITATION_TYPES = {
    0: "no_precipitation",
    1: "warm_stratiform_rain",
    3: "snow",
    6: "convective_rain",
    7: "rain_and_hail",
    10: "cold_stratiform_rain",
    91: "tropical_stratiform_rain",
    96: "tropical_convective_rain",
}
_STANDARD_NAMES = {"dBZ": "equivalent_reflectivity_factor", "mm h-1": "lwe_precipitation_rate"}


@dataclass(frozen=True)
class Product:
    """`method` is the statistic that was taken over the `seconds` up to a field's time."""

    name: str
    units: str
    codes: tuple[int, ...] = _SMALL
    method: str = ""
    seconds: int = 0

    def attributes(self) -> Attrs:
        attrs: Attrs = {"long_name": self.name, "units": self.units}
        if self.method == "sum":
            attrs["standard_name"] = "lwe_thickness_of_precipitation_amount"
        elif self.units in _STANDARD_NAMES:
            attrs["standard_name"] = _STANDARD_NAMES[self.units]
        if self.name == "PrecipFlag":
            attrs["flag_values"] = list(_PRECIPITATION_TYPES)
            attrs["flag_meanings"] = " ".join(_PRECIPITATION_TYPES.values())
        return attrs

    def codec_settings(self) -> dict[str, int]:
        """For the codec `vstore.grib`. A reflectivity is "missing" where the sky is clear."""
        first = "no_echo" if self.units == "dBZ" else "missing"
        return dict(zip((first, "no_coverage"), self.codes, strict=False))

    def period(self, valid: int) -> int:
        """The seconds that a field covers, which is valid at this many seconds since 1970."""
        if self.name == _SINCE_NOON:
            return (valid - 12 * _HOUR) % _DAY or _DAY
        return self.seconds


def _alike(names: str, units: str, codes: tuple[int, ...] = _SMALL) -> Iterator[Product]:
    return (Product(name, units, codes) for name in names.split())


def _reflectivities(names: str) -> Iterator[Product]:
    return _alike(names, "dBZ", _LARGE)


def _amounts(name: str) -> Iterator[Product]:
    return (Product(name.format(f"{n:02}H"), "mm", _SMALL, "sum", n * _HOUR) for n in _HOURS)


def _indices(name: str) -> Iterator[Product]:
    return (Product(name.format(f"{hours:02}H"), "1") for hours in _HOURS)


def _swaths(
    stem: str, units: str, codes: tuple[int, ...], minutes: tuple[int, ...] = _SWATH_MINUTES
) -> Iterator[Product]:
    return (Product(f"{stem}{n}min", units, codes, "max", n * 60) for n in minutes)


def _runoff(model: str) -> list[Product]:
    outputs = {"UNITSTREAMFLOW": "m3 s-1 km-2", "STREAMFLOW": "m3 s-1", "SOILSAT": "%"}
    return [Product(f"FLASH_{model}_MAX{name}", units, _FLASH) for name, units in outputs.items()]


_SERIES: dict[tuple[int, int], list[Product]] = {
    (2, 0): [
        *(
            Product(f"NLDN_CG_{n:03}min_AvgDensity", "km-2 min-1", _SMALL, "mean", n * 60)
            for n in (1, 5, 15, 30)
        ),
        Product("LightningProbabilityNext30min", "%", _ZERO),
        *_alike("LightningProbabilityNext30minGrid LightningProbabilityNext60minGrid", "%", _ZERO),
        *_alike("LightningJumpGrid LightningJumpGrid_Max_005min", "1", (-99900, -99903)),
    ],
    (3, 0): [
        *_alike("MergedAzShear0to2kmAGL MergedAzShear3to6kmAGL", "0.001 s-1", _ZERO),
        *_swaths("RotationTrack", "0.001 s-1", _ZERO),
    ],
    (3, 14): [*_swaths("RotationTrackML", "0.001 s-1", _ZERO)],
    (3, 26): [
        Product("SHI", "1"),
        Product("POSH", "%"),
        Product("MESH", "mm"),
        *_swaths("MESHMax", "mm", _SMALL),
    ],
    (3, 37): [*_swaths("VIL_Max_", "kg m-2", _SMALL, (120,))],
    (3, 40): [
        *_swaths("VIL_Max_", "kg m-2", _SMALL, (1440,)),
        Product("VIL", "kg m-2"),
        Product("VIL_Density", "g m-3"),
        Product("VII", "kg m-2"),
        *_alike("EchoTop_18 EchoTop_30 EchoTop_50 EchoTop_60", "km"),
        *_alike("H50AboveM20C H50Above0C H60AboveM20C H60Above0C", "km", _LARGE),
        *(Product(f"Reflectivity_{n}C", "dBZ", _LARGE) for n in (0, -5, -10, -15, -20)),
        *_reflectivities("ReflectivityAtLowestAltitude MergedReflectivityAtLowestAltitude"),
    ],
    (4, 0): [
        Product("IRband4", "K", _LARGE),
        Product("Visible", "1"),
        *_alike("WaterVapor CloudCover", "K", _LARGE),
    ],
    (6, 0): [
        Product("PrecipFlag", "1"),
        Product("PrecipRate", "mm h-1"),
        *_amounts("RadarOnly_QPE_{}"),
        *_amounts("GaugeCorr_QPE_{}"),
        *_amounts("GaugeOnly_QPE_{}"),
        *_amounts("MountainMapper_QPE_{}"),
        *_amounts("MultiSensor_QPE_{}_Pass1"),
        *_amounts("MultiSensor_QPE_{}_Pass2"),
        Product("SyntheticPrecipRateID", "1"),
        Product("RadarOnly_QPE_15M", "mm", _SMALL, "sum", 15 * 60),
        Product(_SINCE_NOON, "mm", _SMALL, "sum"),
    ],
    (7, 0): [
        *_alike("Model_SurfaceTemp Model_WetBulbTemp", "degC", _LARGE),
        Product("WarmRainProbability", "%"),
        *_alike("Model_0degC_Height BrightBandTopHeight BrightBandBottomHeight", "m"),
    ],
    (8, 0): [
        Product("RadarQualityIndex", "1"),
        *_indices("GaugeInflIndex_{}_Pass1"),
        *_reflectivities("SeamlessHSR"),
        Product("SeamlessHSRHeight", "km"),
        *_indices("RadarAccumulationQualityIndex_{}"),
        *_indices("GaugeInflIndex_{}_Pass2"),
    ],
    (9, 0): [*_reflectivities("MergedReflectivityQC ConusPlusMergedReflectivityQC")],
    (9, 3): [Product("MergedRhoHV", "1", _LARGE), Product("MergedZdr", "dB", _LARGE)],
    (10, 0): [
        *_reflectivities("MergedReflectivityQCComposite"),
        Product("HeightCompositeReflectivity", "m"),
        *_reflectivities("LowLevelCompositeReflectivity"),
        Product("HeightLowLevelCompositeReflectivity", "m"),
        *_reflectivities("LayerCompositeReflectivity_Low LayerCompositeReflectivity_High"),
        *_reflectivities("LayerCompositeReflectivity_Super"),
        Product("CREF_1HR_MAX", "dBZ", _LARGE, "max", _HOUR),
    ],
    (10, 9): [
        *_reflectivities("LayerCompositeReflectivity_ANC"),
        Product("BREF_1HR_MAX", "dBZ", _LARGE, "max", _HOUR),
    ],
    (11, 0): [
        *_reflectivities("MergedBaseReflectivityQC MergedReflectivityComposite"),
        *_reflectivities("MergedReflectivityQComposite MergedBaseReflectivity"),
        Product("Merged_LVL3_BaseDHC", "1"),
    ],
    (12, 0): _runoff("CREST"),
    (12, 4): _runoff("SAC"),
    (12, 14): [
        Product(f"FLASH_QPE_ARI{span}", "year", (-999,))
        for span in ("30M", "01H", "03H", "06H", "12H", "24H", "MAX")
    ],
    (12, 26): [Product(f"FLASH_QPE_FFG{s}", "1", (-999,)) for s in ("01H", "03H", "06H", "MAX")],
    (12, 39): _runoff("HP")[:2],
    (13, 0): [
        Product("ANC_ConvectiveLikelihood", "1", _ZERO),
        Product("ANC_FinalForecast", "dBZ", _ZERO),
    ],
    (14, 0): [Product("LVL3_HREET", "kft"), Product("LVL3_HighResVIL", "kg m-2")],
}
"""By category and first number: the products that are numbered from there on."""

_PRODUCTS: dict[tuple[int, ...], Product] = {
    (_DISCIPLINE, category, number): product
    for (category, first), series in _SERIES.items()
    for number, product in enumerate(series, start=first)
}


def product_of(centre: int | None, parameter: tuple[int, ...]) -> Product | None:
    """`parameter` is a field's discipline, category and number."""
    return _PRODUCTS.get(parameter) if centre == _CENTRE else None
