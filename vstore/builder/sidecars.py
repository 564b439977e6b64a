"""The files beside each TIFF, as a listing shows them. If they change, the TIFF is scanned anew."""

import posixpath
from collections.abc import Iterator
from itertools import batched, chain

from vstore.builder.sources import formats, tiff
from vstore.builder.spool import Shelf, Spool
from vstore.schema.values import Fingerprint, signature
from vstore.storage.files import ByteSource
from vstore.storage.files.globs import Selector, Start
from vstore.storage.location import Location

_IMAGE_SUFFIXES = (*formats.GEOTIFF.suffixes, *map(str.upper, formats.GEOTIFF.suffixes))
_NOT_OF_IMAGES = tuple(set(formats.SUFFIXES) - set(_IMAGE_SUFFIXES))
_AT_ONCE = 1024


def _images_of(path: str) -> list[str]:
    """The paths that a file can be a sidecar of."""
    if not path.endswith(tiff.SIDECAR_SUFFIXES):
        return []
    stem = path.removesuffix(".aux.xml") if path.endswith(".xml") else posixpath.splitext(path)[0]
    images = [stem, *(stem + suffix for suffix in _IMAGE_SUFFIXES)]
    return [image for image in images if path in tiff.sidecars_of(image)]


class _WithSidecars(Selector):
    """Globs such as `*.tif` do not select the sidecars, which count nonetheless."""

    def __init__(self, chosen: Selector) -> None:
        self._chosen = chosen

    def admits(self, path: str) -> bool:
        return self._chosen.admits(path) or any(map(self._chosen.admits, _images_of(path)))

    def enters(self, folder: str) -> bool:
        return self._chosen.enters(folder)

    def starts(self, folder: str) -> list[Start] | None:
        return self._chosen.starts(folder)


def _may_be_image(path: str) -> bool:
    return not (path.endswith(tiff.SIDECAR_SUFFIXES) or path.lower().endswith(_NOT_OF_IMAGES))


class Sidecars:
    """What one listing has seen beside the TIFFs."""

    def __init__(self, spool: Spool) -> None:
        self._images: Shelf[list[Fingerprint]] = spool.shelf()
        self._signatures: Shelf[int] = spool.shelf()
        self._suffixes: tuple[str, ...] = ()
        """Those of the sidecars found. Looking up the others too would slow the listing."""

    def of(self, path: str) -> int:
        """A signature of the sidecars of a file that has been listed, or 0 if it has none."""
        if not (self._suffixes and _may_be_image(path)):
            return 0
        own = [
            self._signatures.get(sidecar) if sidecar.endswith(self._suffixes) else None
            for sidecar in tiff.sidecars_of(path)
        ]
        return signature(own) if any(own) else 0

    def list_files(
        self, source: ByteSource, chosen: Selector, store: Location
    ) -> Iterator[Fingerprint]:
        """The chosen files. A listing has no order, so TIFFs come last, when all is known."""
        count, last = 0, ""
        for batch in batched(source.list(_WithSidecars(chosen), without=store), _AT_ONCE):
            images = []
            for file in batch:
                if _may_be_image(file.path):
                    images.append(file)
                    continue
                if file.path.endswith(tiff.SIDECAR_SUFFIXES):
                    self._note(file)
                    if not chosen.admits(file.path):
                        continue
                yield file
            if images:
                self._images.put(str(count), images)
                count, last = count + len(images), images[-1].path
        if count == 1:
            # The listing of a file that is named in full does not look beside it.
            for path in filter(source.is_file, tiff.sidecars_of(last)):
                self._note(source.stat(path))
        yield from chain.from_iterable(self._images)

    def _note(self, file: Fingerprint) -> None:
        stamp = file.size, file.mtime_ns, file.ctime_ns, file.etag.strip('"')
        self._signatures.put(file.path, signature(*stamp))
        if not file.path.endswith(self._suffixes):
            self._suffixes += tuple(filter(file.path.endswith, tiff.SIDECAR_SUFFIXES))
