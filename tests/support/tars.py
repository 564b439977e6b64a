"""Tars and zips of given bytes, and the values of their members."""

import io
import tarfile
import zipfile

import numpy as np

from support.oracle import open_file


def tar_bytes(members, **keywords):
    """`members` maps names to bytes or files, or is a list of such pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **keywords) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content if isinstance(content, bytes) else content.read_bytes()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tar(path, members, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, **keywords))
    return path


def by_name(files):
    return {file.name: file for file in files}


def values_of(files, name):
    """One variable of these files, each read directly, in the order given."""
    return np.concatenate([open_file(file)[name].values for file in files])


def write_zip(path, members, compressed=()):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = zipfile.ZIP_DEFLATED if name in compressed else zipfile.ZIP_STORED
            with archive.open(info, "w", force_zip64=len(name) % 2 == 1) as member:
                member.write(content)
    return path.read_bytes()
