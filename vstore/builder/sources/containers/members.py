"""Files that count as folders of their members: plain tars and uncompressed zips."""

from collections.abc import Iterator

from vstore.builder.sources.containers import tar
from vstore.builder.sources.containers import zip as zip_file
from vstore.builder.sources.view import View

SUFFIXES = (".tar", ".zip")


def has_members(view: View) -> bool:
    return not zip_file.packing_of(view) if zip_file.is_zip(view) else tar.is_tar(view)


def entries(view: View) -> Iterator[tar.Entry]:
    return zip_file.entries(view) if zip_file.is_zip(view) else tar.entries(view)
