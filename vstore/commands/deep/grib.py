"""GRIB fields as ecCodes alone decodes them. Only their addresses come from our scan."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from vstore.builder.sources.containers.packed import compression_of
from vstore.builder.sources.grib import mrms
from vstore.builder.sources.view import View
from vstore.codecs.grib.packed import unpack_field
from vstore.commands.deep.direct import DirectFile, Truth, unzipped
from vstore.errors import require_extra
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array

_NO_VALUE = -3.25e38
_ROUNDED_FACTOR = 1e-6
_DATA_SECTION = 7
_NUDGED = 13
"""COSMO's time range, which ecCodes does not know. It is valid at the reference time."""


def is_grib(variable: VariableRecord) -> bool:
    codec = variable.layout.field_codec if variable.layout else None
    return codec is not None and codec.name == "vstore.grib"


class GribFile:
    """`view` lies at `offset` of the file from whose start the scan counts."""

    def __init__(self, view: View, offset: int, forecasts: bool, fallback: DirectFile) -> None:
        self._view, self._offset = view, offset
        self._forecasts, self._fallback = forecasts, fallback
        self._compression = compression_of(view)
        self._content = (
            View.of_bytes(unzipped(view.read(0, view.size))) if self._compression else view
        )
        self._eccodes = require_extra("eccodes", "grib")

    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        if (table := _table(variable)) is None:
            return self._fallback.read(variable, box)
        assert variable.layout is not None
        sides = variable.layout.chunk_shape
        # A chunk is one field: one cell along the first dimensions, and the whole grid.
        outer = next((axis for axis, side in enumerate(sides) if side > 1), len(sides))
        values = np.full([part.stop - part.start for part in box], np.nan, "f4")
        rows = table if variable.time_axis is not None else table[0]
        lines, is_rounded = rows[tuple(box[:outer])], False
        for place in np.ndindex(*values.shape[:outer]):
            file, offset, length = lines[place].ravel().tolist()
            if file >= 0:
                with self._field(offset, length) as field:
                    values[place] = self._rows(field).reshape(sides[outer:])[tuple(box[outer:])]
                    is_rounded |= self._has_rounded_factor(field)
        largest = np.abs(values[np.isfinite(values)]).max(initial=0) if is_rounded else 0
        return Truth(values, tolerance=float(largest) * _ROUNDED_FACTOR)

    def _has_rounded_factor(self, field: int) -> bool:
        """ecCodes' float32 values, which vstore serves, take the power of ten in float32."""
        get = partial(self._eccodes.codes_get, field)
        return (
            get("packingType") in ("grid_simple", "grid_ccsds") and get("decimalScaleFactor") != 0
        )

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        if (table := _table(variable)) is None:
            return []
        seconds = np.full(steps.stop - steps.start, np.nan)
        for step, lines in enumerate(table[steps].reshape(len(seconds), -1, 3)):
            found = set[float]()
            for _, offset, length in lines[lines[:, 0] >= 0].tolist():
                with self._field(offset, length) as field:
                    found.add(self._instant(field))
            seconds[step] = found.pop() if len(found) == 1 else math.inf if found else math.nan
        return [Truth(seconds)]

    def _instant(self, field: int) -> float:
        def key(name: str) -> int:
            return int(self._eccodes.codes_get_long(field, name))

        year, month, day = key("year"), key("month"), key("day")
        start = datetime(year, month, day, key("hour"), key("minute"), key("second"), tzinfo=UTC)
        if self._forecasts or (key("edition") == 1 and key("timeRangeIndicator") == _NUDGED):
            return start.timestamp()
        has_length = self._eccodes.codes_is_defined(field, "lengthOfTimeRange")
        if has_length and not 0 <= key("lengthOfTimeRange") < self._eccodes.CODES_MISSING_LONG:
            return math.nan  # For a length that is missing or negative, ecCodes has no valid time.
        if start.second:
            # ecCodes' valid time would drop them.
            return math.nan if key("endStep") else start.timestamp()
        valid = datetime.strptime(f"{key('validityDate'):08}{key('validityTime'):04}", "%Y%m%d%H%M")
        return valid.replace(tzinfo=UTC).timestamp()

    @contextmanager
    def _field(self, offset: int, length: int) -> Iterator[int]:
        """The field that a chunk means: the last that ends within its bytes, once unpacked."""
        offset -= self._offset
        if self._compression:
            frame, _ = unpack_field(self._compression.codec, self._view.buffer(offset, length))
            offset, length = frame.start, frame.stop - frame.start
        eccodes, data, earlier = self._eccodes, self._content.read(offset, length), 0
        if data.startswith(b"GRIB") and data[7] == 2:
            earlier = _count_fields(data) - 1
            data = self._content.read(offset, int.from_bytes(data[8:16]))
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.seek(0)
            eccodes.codes_grib_multi_support_on()
            try:
                fields = [eccodes.codes_grib_new_from_file(file) for _ in range(earlier + 1)]
                try:
                    yield fields[-1]
                finally:
                    for field in fields:
                        eccodes.codes_release(field)
            except eccodes.CodesInternalError as error:
                raise ValueError(f"ecCodes reports: {error}") from None
            finally:
                eccodes.codes_grib_multi_support_reset_file(file)
                eccodes.codes_grib_multi_support_off()

    def _rows(self, field: int) -> Array:
        eccodes = self._eccodes

        def key(name: str) -> Any:
            is_set = eccodes.codes_is_defined(field, name)
            return (
                is_set
                and not eccodes.codes_is_missing(field, name)
                and eccodes.codes_get(field, name)
            )

        eccodes.codes_set(field, "missingValue", _NO_VALUE)
        values: Array = eccodes.codes_get_values(field)
        values[values == _NO_VALUE] = np.nan
        if key("edition") == 2:
            names = "centre", "discipline", "parameterCategory", "parameterNumber"
            centre, *parameter = (eccodes.codes_get_long(field, name) for name in names)
            product = mrms.product_of(centre, tuple(parameter))
            for meaning, code in product.codec_settings().items() if product else ():
                values[values.astype("f4") == code] = -32 if meaning == "no_echo" else np.nan
        rows, columns = key("Nj") or key("Ny"), key("Ni") or key("Nx")
        if not rows or not columns or rows * columns != values.size:
            return values
        by_column = key("jPointsAreConsecutive")
        lines = values.reshape((columns, rows) if by_column else (rows, columns))
        if key("alternativeRowScanning"):
            lines[1::2] = lines[1::2, ::-1]
        return lines.T if by_column else lines


def _table(variable: VariableRecord) -> Array | None:
    """File, offset and length of each field. GRIB variables have time first, or one row."""
    layout = variable.layout
    if variable.table is None or layout is None or not is_grib(variable):
        return None
    return variable.table.unpack().reshape(-1, *layout.grid(variable.shape), 3)


def _count_fields(start_of_message: bytes) -> int:
    position, count = 16, 0
    while position + 5 <= len(start_of_message):
        count += start_of_message[position + 4] == _DATA_SECTION
        position += max(5, int.from_bytes(start_of_message[position : position + 4]))
    return count
