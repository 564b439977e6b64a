"""A set of Kerchunk references as one record."""

from vstore.builder.options import Options
from vstore.builder.scan.describe import describe
from vstore.builder.sources.kerchunk.keys import fingerprint_of, split_settings, unusable
from vstore.errors import BuildError, VstoreError
from vstore.schema.records import FileRecord, UnfitFileError
from vstore.storage.location import Location

UNCHECKED = (
    "Not checked, because only the references were read: that the files agree in grid, units, "
    "calendar, packing and fill value; HDF5 filter masks; and that the files are still those that "
    "the references were made from. Files have no digest, so any later change to one, even a "
    "touch or a move, needs a new build. Building from the NetCDF files makes every check."
)


def scan_references(
    source: Location, options: Options, root: Location | None
) -> tuple[Location, FileRecord]:
    """The folder that holds the referenced files, and one record for all of them."""
    from vstore.builder.sources.kerchunk.source import KerchunkSource

    path, settings = split_settings(source)
    try:
        fingerprint = fingerprint_of(path)
        references = KerchunkSource(path, root, settings)
        return references.root, describe(references, fingerprint, options)
    except UnfitFileError as error:
        raise BuildError([error.problem(path)]) from None
    except VstoreError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        AttributeError,
        RuntimeError,
        ArithmeticError,
    ) as error:
        found = f"{type(error).__name__}: {error}"
        raise BuildError([unusable(found).problem(path)]) from None
