"""Scanning a Zarr store in stretches of time, each with a record of its own.

A store may have millions of chunks, and grow. So its stretches are scanned in parallel, no record
is large, and an update leaves alone those that have not changed.
"""

import json
import math
import posixpath
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.describe import describe
from vstore.builder.scan.job import needs_digest, or_problem
from vstore.builder.scan.versions import SCAN_VERSION
from vstore.builder.sources.source import Chunks, FileVariable
from vstore.builder.sources.zarr.metadata import Metadata, load_metadata
from vstore.builder.sources.zarr.source import (
    ChunkFiles,
    ZarrSource,
    folder_of,
    list_files,
    targets_of,
)
from vstore.errors import Problem
from vstore.processes.helper import off_the_clock
from vstore.schema.records import FileRecord, ZarrPart
from vstore.schema.values import Array, Fingerprint, signature
from vstore.storage.files import ByteSource, byte_source
from vstore.storage.location import Location

CHUNKS_PER_PART = 1 << 13
_DOWNLOADS = 16
_KEPT_BYTES = 1 << 27


@dataclass(frozen=True)
class StoreJob:
    root: Location
    path: str
    options: Options
    earlier_cuts: tuple[int, ...] = ()
    """The steps at which an earlier scan cut the store, to compare its stretches as they were."""

    @property
    def name(self) -> str:
        """What `time_from_name` reads."""
        return folder_of(self.path) or posixpath.basename(self.root.path)


@dataclass(frozen=True)
class PartJob:
    """`files` has those of the stretch, for each array that is referenced or copied."""

    store: StoreJob
    metadata: Metadata
    part: ZarrPart
    files: dict[str, ChunkFiles]

    @property
    def targets(self) -> tuple[Fingerprint, ...]:
        return targets_of({path: self.files[path] for path in self.part.referenced})


class _Outline(ZarrSource):
    """The whole store without references. It notes which arrays a scan needs, and in what way."""

    def __init__(self, files: ByteSource, folder: str, metadata: Metadata) -> None:
        self.listed: dict[str, ChunkFiles] = {}
        self.referenced: list[str] = []
        self._values: dict[str, Array] = {}
        super().__init__(files, folder, metadata, self.listed)

    def files_of(self, path: str) -> ChunkFiles:
        if path not in self.listed:
            self.listed[path] = list_files(self._files, self._folder, self._arrays[path])
        return self.listed[path]

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        if not variable.refusal:
            self.files_of(path)
        if variable.nbytes > _KEPT_BYTES:
            return super().read(path, region)
        if path not in self._values:
            self._values[path] = super().read(path, [slice(0, size) for size in variable.shape])
        return np.array(self._values[path][tuple(region)], variable.dtype)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        self.referenced = sorted(variable.path for variable in variables)
        return {variable.path: Chunks(variable.nbytes) for variable in variables}


def outline(job: StoreJob) -> list[PartJob] | Problem:
    """The store's stretches as they are now. No chunk of a field is read."""
    # Nothing tells beforehand how long the listing may take.
    with off_the_clock():
        return or_problem(lambda: list(_part_jobs(job)), job.root, job.path, "Zarr")


def _part_jobs(job: StoreJob) -> Iterator[PartJob]:
    files, folder = byte_source(job.root), folder_of(job.path)
    metadata = load_metadata(files.below(folder))
    source = _Outline(files, folder, metadata)
    record = describe(source, Fingerprint(job.name, 0), job.options)
    scanned = {v.source for group in record.groups.values() for v in group.variables.values()}
    used = sorted({*scanned, *source.listed, *source.referenced})
    dim, cuts = _cuts(record, source, metadata)
    if dim and job.earlier_cuts:
        cuts = sorted({0, *job.earlier_cuts, max(cuts[-1], *job.earlier_cuts)})
    by_part: list[dict[str, ChunkFiles]] = [{path: {} for path in used} for _ in cuts[1:]]
    for path in used:
        dims, sides = source.variables[path].dims, metadata.arrays[path].file_shape
        axis = dims.index(dim) if dim in dims else None
        for position, file in source.files_of(path).items():
            first, last = 0, len(by_part)
            if axis is not None:
                first = bisect_right(cuts, position[axis] * sides[axis]) - 1
                last = bisect_right(cuts, (position[axis] + 1) * sides[axis] - 1)
            for own in by_part[first:last]:
                own[path][position] = file
    attrs = {path: array.attrs for path, array in metadata.arrays.items()}
    context = signature(json.dumps([metadata.groups, attrs]))
    copied = [path for path in used if path not in source.referenced]
    timeless = [path for path in used if dim not in source.variables[path].dims]
    constant = [_declared(source, metadata, path, ZarrPart()) for path in timeless]
    for (start, stop), own in zip(pairwise(cuts), by_part, strict=True):
        part = ZarrPart(dim, start, stop, tuple(source.referenced))
        timed = [_declared(source, metadata, path, part) for path in used if path not in timeless]
        others = tuple(file.path for file in targets_of({path: own[path] for path in copied}))
        part = replace(part, declared=signature(constant, timed), context=context, copied=others)
        yield PartJob(job, metadata, part, own)


def _cuts(record: FileRecord, source: _Outline, metadata: Metadata) -> tuple[str, list[int]]:
    """The dimension of time, and steps that cut no file. They stay the same as the store grows."""
    axes = {
        variable.source: variable.time_axis
        for group in record.groups.values()
        for variable in group.variables.values()
        if variable.time_axis is not None
    }
    timed = {
        (source.variables[p].dims[at], source.variables[p].shape[at]) for p, at in axes.items()
    }
    fields = [(metadata.arrays[p], axes[p]) for p in source.referenced if p in axes]
    if len(timed) != 1 or len(record.times) != 1 or not fields:
        return "", [0, 0]
    ((dim, length),), (time,) = timed, record.times.values()
    steps = math.lcm(*(array.file_shape[axis] for array, axis in fields))
    chunks = 0
    for array, axis in fields:
        shape = [steps if at == axis else size for at, size in enumerate(array.shape)]
        chunks += math.prod(-(-n // side) for n, side in zip(shape, array.chunk_shape, strict=True))
    steps *= max(CHUNKS_PER_PART // chunks, 2 if steps == 1 else 1)
    # No stretch has only one step, since the variables of such a file may all gain time.
    return dim, [*range(0, max(time.steps - 1, 1), steps), length]


def _declared(source: _Outline, metadata: Metadata, path: str, part: ZarrPart) -> int:
    """What the values of a stretch depend on, but for the files that are referenced."""
    array, variable = metadata.arrays[path], source.variables[path]
    sides = zip(variable.dims, variable.shape, strict=True)
    region = [slice(part.start, part.stop) if d == part.dim else slice(0, n) for d, n in sides]
    shape = [(span.start, span.stop) for span in region]
    text = json.dumps([path, array.document | {"shape": shape}, array.attrs], sort_keys=True)
    if path in source.referenced:
        return signature(text)
    values = source.read(path, region)
    return signature(text, values.tolist() if values.dtype.kind == "O" else values.tobytes())


def scan_part(job: PartJob) -> FileRecord | Problem:
    return or_problem(lambda: _record(job), job.store.root, job.store.path, "Zarr")


def _record(job: PartJob) -> FileRecord:
    root, options = job.store.root, job.store.options
    files = byte_source(root)

    def hashed(file: Fingerprint) -> Fingerprint:
        lacks_digest = not file.digest and needs_digest(root, file, options)
        return replace(file, digest=files.digest(file)) if lacks_digest else file

    known = dict(job.files)
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        each = pool.map if files.is_remote and options.checksum else map
        for path in job.part.referenced:
            known[path] = dict(zip(known[path], each(hashed, known[path].values()), strict=True))
    source = ZarrSource(files, folder_of(job.store.path), job.metadata, known, job.part)
    record = describe(source, Fingerprint(job.store.name, 0), options)
    contents = [(file.path, file.digest or file.etag.strip('"')) for file in record.targets]
    digest = xxhash.xxh3_128_hexdigest(json.dumps([job.part.declared, contents]).encode())
    size = sum(file.size for file in record.targets)
    return replace(
        record,
        fingerprint=Fingerprint(job.store.path, size, digest=digest),
        zarr=job.part,
        scan_version=SCAN_VERSION,
        forecasts=options.forecasts,
    )
