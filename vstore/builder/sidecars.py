"""The files beside each TIFF, as a listing shows them. If they change, the TIFF is scanned anew."""

import posixpath
from collections.abc import Iterator

from vstore.builder.options import Options
from vstore.builder.sources import formats, tiff
from vstore.schema.values import Fingerprint, signature
from vstore.storage.files import ByteSource
from vstore.storage.files.globs import Selector, Start
from vstore.storage.location import Location

_IMAGE_SUFFIXES = (*formats.GEOTIFF.suffixes, *map(str.upper, formats.GEOTIFF.suffixes))
_NOT_OF_IMAGES = tuple(set(formats.SUFFIXES) - set(_IMAGE_SUFFIXES))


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
        return any(map(self._chosen.admits, [path, *_images_of(path)]))

    def enters(self, folder: str) -> bool:
        return self._chosen.enters(folder)

    def starts(self, folder: str) -> list[Start] | None:
        return self._chosen.starts(folder)


class Sidecars:
    """What one listing has seen beside the TIFFs."""

    def __init__(self) -> None:
        self._signatures: dict[str, int] = {}

    def of(self, path: str) -> int:
        """A signature of the sidecars of a file that has been listed, or 0 if it has none."""
        return self._signatures.get(path, 0)

    def list_files(
        self, source: ByteSource, chosen: Selector, store: Location, options: Options
    ) -> Iterator[Fingerprint]:
        """The chosen files. A listing has no order, so TIFFs come last, when all is known."""
        if not tiff.can_be_sources(options):
            yield from source.list(chosen, without=store)
            return
        images, found = [], dict[str, int]()

        def note(file: Fingerprint) -> None:
            found[file.path] = signature(
                file.size, file.mtime_ns, file.ctime_ns, file.etag.strip('"')
            )

        for file in source.list(_WithSidecars(chosen), without=store):
            if file.path.endswith(tiff.SIDECAR_SUFFIXES):
                note(file)
                if chosen.admits(file.path):
                    yield file
            elif file.path.lower().endswith(_NOT_OF_IMAGES):
                yield file
            else:
                images.append(file)
        if len(images) == 1:
            # The listing of a file that is named in full does not look beside it.
            for path in filter(source.is_file, tiff.sidecars_of(images[0].path)):
                note(source.stat(path))
        for image in images:
            own = [found.get(path) for path in tiff.sidecars_of(image.path)]
            if any(own):
                self._signatures[image.path] = signature(own)
            yield image
