"""A store as Kerchunk references, in JSON or Parquet."""

import base64
import json
import math
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from vstore.errors import StoreError, require_extra
from vstore.export import zarr2
from vstore.schema.codecs import field_codec_names
from vstore.storage.files import byte_source
from vstore.storage.snapshot import Reference, Snapshot

_FETCHED_AT_ONCE = 64

type _Entry = tuple[str, bytes | list[str | int] | None]


def require_expressible(snapshot: Snapshot) -> None:
    store = snapshot.address.store
    if snapshot.address.source is None:
        raise StoreError(
            f"{store} is a copy and refers to no files. Export the store it came from."
        )
    if codecs := field_codec_names(entry.layout for entry in snapshot.catalog.arrays.values()):
        raise StoreError(
            f"{store} needs the codec {', '.join(codecs)}, which Kerchunk's Zarr 2 metadata cannot "
            "name. Export a copy with --format zarr or zarr2."
        )
    segmented = [path for path, v in snapshot.catalog.variables() if v.segments[0].path != path]
    if segmented:
        raise StoreError(
            f"{store} keeps {', '.join(segmented)} in segments, which Kerchunk cannot express. "
            "Build with --misfits copy first, or export a copy with --format zarr or zarr2."
        )


def _chunks(snapshot: Snapshot, path: str) -> Iterator[_Entry]:
    """References into the files, which must be unchanged; bytes for copies; None for no chunk."""
    entry, source = snapshot.catalog.arrays[path], snapshot.address.source
    assert source is not None
    columns = range(math.prod(entry.grid))
    located = (
        (zarr2.chunk_key(entry, path, row, column), chunk)
        for row in range(entry.rows if columns else 0)
        for column, chunk in enumerate(snapshot.locate(path, row, columns))
    )
    checked = set()
    for batch in batched(located, _FETCHED_AT_ONCE):
        held = iter(snapshot.fetch([chunk for _, chunk in batch if isinstance(chunk, str)]))
        for key, chunk in batch:
            if isinstance(chunk, Reference):
                if chunk.file not in checked:
                    byte_source(source).require_unchanged(chunk.file)
                    checked.add(chunk.file)
                yield key, [source.show(chunk.file.path), chunk.offset, chunk.length]
            elif chunk is None:
                yield key, None
            else:
                yield key, bytes(next(held) or b"")


def write_json(snapshot: Snapshot, out: Path) -> None:
    """Written as a stream: an archive has millions of references."""
    texts = {key: value.decode() for key, value in zarr2.documents(snapshot.catalog).items()}
    with out.open("w") as file:
        file.write(json.dumps({"version": 1, "refs": texts}).removesuffix("}}"))
        for path in snapshot.catalog.arrays:
            for key, chunk in _chunks(snapshot, path):
                if isinstance(chunk, bytes):
                    file.write(f',\n{json.dumps(key)}: "base64:{base64.b64encode(chunk).decode()}"')
                elif chunk:
                    file.write(f",\n{json.dumps(key)}: {json.dumps(chunk)}")
        file.write("}}\n")


def write_parquet(snapshot: Snapshot, out: Path) -> None:
    import fsspec
    from fsspec.implementations.reference import LazyReferenceMapper

    require_extra("fastparquet", "parquet")
    mapper = LazyReferenceMapper.create(str(out), fs=fsspec.filesystem("file"), record_size=100_000)
    for key, document in zarr2.documents(snapshot.catalog).items():
        mapper[key] = document
    for path in snapshot.catalog.arrays:
        for key, chunk in _chunks(snapshot, path):
            if chunk is None:
                del mapper[key]  # So that a part without chunks is written, and not taken as lost.
            else:
                mapper[key] = chunk
    mapper.flush()
