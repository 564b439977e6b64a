"""NetCDF3 and NetCDF4, from a view of their bytes: headers, chunk addresses and values."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vstore.builder.sources.view import View


@contextmanager
def open_netcdf(path: str) -> Iterator[Any]:
    open_source = pkgutil.resolve_name("vstore.builder.sources.formats:open_source")
    with open(path, "rb") as file, open_source(View.of_descriptor(file.fileno())) as source:
        yield source
