"""The two kinds of `ManifestArray` that our parsers make: referenced and inlined."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from virtualizarr.manifests import ChunkManifest, ManifestArray
from virtualizarr.manifests.utils import create_v3_array_metadata

from vstore.schema.codecs import array_document
from vstore.schema.layout import Coding, Layout
from vstore.schema.values import Array, Attrs

UNCODED = Coding()


@lru_cache(maxsize=256)
def _metadata(text: bytes, layout: Layout, coding: Coding) -> Any:
    """The files of an archive repeat it, and making it would take a third of a GRIB file's scan."""
    document = json.loads(text)
    return create_v3_array_metadata(
        shape=tuple(document["shape"]),
        data_type=np.dtype(layout.dtype),
        chunk_shape=layout.chunks,
        fill_value=coding.blank(layout.dtype),
        codecs=document["codecs"],
        attributes=document["attributes"],
        dimension_names=layout.dims,
    )


def _array(
    layout: Layout, shape: Sequence[int], coding: Coding, attrs: Attrs, manifest: ChunkManifest
) -> ManifestArray:
    text = array_document(layout, coding, shape, layout.dims, attrs)
    return ManifestArray(_metadata(text, layout, coding), manifest)


def referenced(
    url: str, spans: Array, layout: Layout, shape: Sequence[int], coding: Coding, attrs: Attrs
) -> ManifestArray:
    """`spans` is the grid of chunks, with an offset and a length for each; 0 for a missing one."""
    paths: Any = np.where(spans[..., 1] > 0, url, "").astype(np.dtypes.StringDType())
    manifest = ChunkManifest.from_arrays(
        paths=paths,
        offsets=spans[..., 0].astype("u8"),
        lengths=spans[..., 1].astype("u8"),
        validate_paths=False,
    )
    return _array(layout, shape, coding, attrs, manifest)


def inlined(
    values: ArrayLike, dims: tuple[str, ...], attrs: Attrs, coding: Coding = UNCODED
) -> ManifestArray:
    """An array of one chunk, which the manifest itself holds."""
    array = np.asarray(values)
    data = array.tobytes()
    entry = {"path": "", "offset": 0, "length": len(data), "data": data}
    manifest = ChunkManifest({".".join("0" for _ in dims) or "0": entry}, shape=(1,) * array.ndim)
    layout = Layout(array.dtype.str, dims, array.shape, time_axis=None, time_chunk=1, codecs=())
    return _array(layout, array.shape, coding, attrs, manifest)
