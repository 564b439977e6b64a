"""The shell command that unpacks a file which cannot be read in place."""

import os
import posixpath
import shlex
from collections.abc import Iterable

from msgspec.structs import replace

from vstore.builder.sources.containers import packed
from vstore.builder.sources.containers.tar import is_tar
from vstore.builder.sources.opening import open_view
from vstore.builder.sources.view import View
from vstore.errors import Problem, SourceError
from vstore.storage.files import byte_source
from vstore.storage.files.globs import folders_above
from vstore.storage.location import Location

# Each archive gets a folder, since the members of several often share their names.
_UNTAR = "mkdir -p {folder} && tar -xf {file} -C {folder}"
_ARCHIVERS = {
    b"PK": "unzip {file} -d {folder}",
    b"7z": "7z x {file} -o{folder}",
    b"Rar!": "unrar x {file} {folder}/",
}
_COMPRESSORS = {
    b"\x1f\x8b": ("gzip", ".gz"),
    b"\x1f\x9d": ("gzip", ".Z"),
    b"BZh": ("bzip2", ".bz2"),
    b"\xfd7zXZ": ("xz", ".xz"),
    b"\x28\xb5\x2f\xfd": ("zstd --rm", ".zst"),
}


def _template(view: View, name: str) -> str:
    head = view.read(0, 16)
    compression = packed.compression_of(view)
    content = packed.inflated_head(view, compression) if compression else view
    if ".tar." in name or (content and is_tar(content)):
        return _UNTAR
    for signature, (program, suffix) in _COMPRESSORS.items():
        if head.startswith(signature):
            if name.endswith(suffix):
                return f"{program} -d {{file}}"
            return f"{program.split()[0]} -dc < {{file}} > {{folder}}"
    return next((text for start, text in _ARCHIVERS.items() if head.startswith(start)), _UNTAR)


def command_for(root: Location, path: str) -> str:
    """For a member, it is the command for the archive that holds it."""
    files = byte_source(root)
    path = next((p for p in (path, *folders_above(path)) if p and files.is_file(p)), path)
    try:
        with open_view(root, files.stat(path)) as view:
            template = _template(view, posixpath.basename(path))
    except SourceError:
        return ""
    # With a slash before it, no name is taken for an option or a host.
    file = os.path.abspath(root.child(path)) if root.is_local else f"./{posixpath.basename(path)}"
    stem, suffix = posixpath.splitext(file)
    is_named = suffix.lower() in (".zip", ".7z", ".rar", ".tar", ".tgz") or stem.endswith(".tar")
    folder = stem.removesuffix(".tar") if is_named else f"{file}.unpacked"
    return template.format(file=shlex.quote(file), folder=shlex.quote(folder))


def with_commands(problems: Iterable[Problem], root: Location) -> list[Problem]:
    """Each kind of packed file gets the command for the first of that kind."""
    ways_out, found = dict[str, str](), []
    for problem in problems:
        if problem.way_out != packed.UNPACK:
            found.append(problem)
            continue
        if problem.found not in ways_out:
            command = command_for(root, problem.file)
            verb = "Unpack them first" if root.is_local else "Download and unpack them"
            ways_out[problem.found] = (
                f"{verb}, as with `{command}`. Leave out any packed file that stays with --exclude."
                if command
                else packed.UNPACK
            )
        found.append(replace(problem, way_out=ways_out[problem.found]))
    return found
