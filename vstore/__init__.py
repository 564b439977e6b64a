"""Train on NetCDF, GRIB and radar archives in place.

The public interface is what this module exports, and `vstore.torch`, `vstore.ray` and
`vstore.weathergen`. Names load on first use, so that importing vstore starts no runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vstore.errors import (
    BuildError,
    MissingExtraError,
    OutageError,
    Problem,
    SourceError,
    StoreError,
    UsageError,
    VstoreError,
)

if TYPE_CHECKING:
    from vstore.api import build, open_dataset
    from vstore.builder.report import BuildReport
    from vstore.read.store import open_store
    from vstore.sample.constructors import concat, samples
    from vstore.sample.from_config import from_config
    from vstore.sample.loading.loader import Loader
    from vstore.sample.points import Points
    from vstore.sample.reader import Reader
    from vstore.sample.samples import Samples
    from vstore.sample.streams.stream import Stream
    from vstore.sample.windows.sliding import Windows
    from vstore.sample.windows.window import Window
    from vstore.stats.moments import Stats

__all__ = [
    "BuildError",
    "BuildReport",
    "Loader",
    "MissingExtraError",
    "OutageError",
    "Points",
    "Problem",
    "Reader",
    "Samples",
    "SourceError",
    "Stats",
    "StoreError",
    "Stream",
    "UsageError",
    "VstoreError",
    "Window",
    "Windows",
    "build",
    "concat",
    "from_config",
    "open_dataset",
    "open_store",
    "samples",
]
__version__ = "0.2.0"

_HOMES = {
    "BuildReport": "vstore.builder.report",
    "Loader": "vstore.sample.loading.loader",
    "Points": "vstore.sample.points",
    "Reader": "vstore.sample.reader",
    "Samples": "vstore.sample.samples",
    "Stats": "vstore.stats.moments",
    "Stream": "vstore.sample.streams.stream",
    "Window": "vstore.sample.windows.window",
    "Windows": "vstore.sample.windows.sliding",
    "build": "vstore.api",
    "concat": "vstore.sample.constructors",
    "from_config": "vstore.sample.from_config",
    "open_dataset": "vstore.api",
    "open_store": "vstore.read.store",
    "samples": "vstore.sample.constructors",
}
_ADAPTERS = ("ray", "torch", "weathergen")


def __getattr__(name: str) -> Any:
    if name in _ADAPTERS:
        return import_module(f"vstore.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'vstore' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
