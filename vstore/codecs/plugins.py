"""The field codecs as Zarr 3 array-to-bytes codecs. They only decode."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec

from vstore.codecs.fields import decode_field
from vstore.errors import UsageError
from vstore.schema.layout import FieldCodec

if TYPE_CHECKING:
    from zarr.abc.buffer import Buffer, NDBuffer
    from zarr.core.array_spec import ArraySpec


@dataclass(frozen=True, init=False)
class _Plugin(ArrayBytesCodec):
    name: ClassVar[str]
    field: FieldCodec

    def __init__(self, **settings: bool | int | float | str) -> None:
        object.__setattr__(self, "field", FieldCodec.of(self.name, **settings))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "configuration": dict(self.field.settings)}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: "ArraySpec") -> int:
        raise NotImplementedError

    async def _decode_single(self, chunk_data: "Buffer", chunk_spec: "ArraySpec") -> "NDBuffer":
        out = np.empty(chunk_spec.shape, chunk_spec.dtype.to_native_dtype())
        await asyncio.to_thread(decode_field, (self.field,), chunk_data.as_numpy_array().data, out)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(out)

    async def _encode_single(self, chunk_data: "NDBuffer", chunk_spec: "ArraySpec") -> None:
        raise UsageError(
            f"The codec {self.name} only reads. To write these values with xarray, "
            "call drop_encoding() on the dataset first."
        )


class GribCodec(_Plugin):
    """One field of a GRIB message."""

    name = "vstore.grib"


class RadolanCodec(_Plugin):
    """One RADOLAN composite."""

    name = "vstore.radolan"


class OdimCodec(_Plugin):
    """One HDF5 chunk of an ODIM or KNMI composite that has a code for no echo."""

    name = "vstore.odim"


class TiffCodec(_Plugin):
    """One strip or tile of a TIFF file."""

    name = "vstore.tiff"
