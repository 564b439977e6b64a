"""What an ETag says about content.

S3 gives an object the MD5 of its bytes or, if it came in N parts, the MD5 of their MD5s and "-N".
Encrypted objects and other servers have ETags that say nothing, so only a match proves anything.
"""

import hashlib
import re
from typing import Any

from vstore.schema.values import Fingerprint

_FROM_MD5 = re.compile(r'"?([0-9a-f]{32})(?:-([1-9]\d*))?"?')
_USUAL_PART_SIZES = [n << 20 for n in (5, 8, 10, 15, 16, 32, 50, 64, 100, 128, 256, 512, 1024)]


def is_hash(etag: str) -> bool:
    """Whether equal ETags mean equal content, even under different keys."""
    return _FROM_MD5.fullmatch(etag) is not None


def _is_plain(etag: str) -> bool:
    return is_hash(etag) and "-" not in etag


def _part_sizes(file: Fingerprint) -> list[int]:
    """The sizes of parts that may have given the file its ETag."""
    found = _FROM_MD5.fullmatch(file.etag)
    if found is None:
        return []
    count = int(found[2] or 1)
    if count == 1:
        return [max(file.size, 1)]
    return [size for size in _USUAL_PART_SIZES if -(-file.size // size) == count]


def may_match(now: Fingerprint, indexed: Fingerprint) -> bool:
    """Whether it is worth reading a file to compare it with the indexed ETag."""
    return bool(_part_sizes(indexed)) and not (_is_plain(now.etag) and _is_plain(indexed.etag))


def _md5(data: bytes = b"") -> Any:
    return hashlib.md5(data, usedforsecurity=False)


class Check:
    """Takes the bytes of a file in order, and tells whether they give the indexed ETag."""

    def __init__(self, indexed: Fingerprint) -> None:
        self._etag = indexed.etag.strip('"')
        self._parts: dict[int, list[Any]] = {size: [] for size in _part_sizes(indexed)}
        self._position = 0

    def update(self, block: memoryview) -> None:
        for size, parts in self._parts.items():
            at = 0
            while at < len(block):
                filled = (self._position + at) % size
                if not filled:
                    parts.append(_md5())
                parts[-1].update(block[at : at + size - filled])
                at += size - filled
        self._position += len(block)

    def matches(self) -> bool:
        for parts in self._parts.values():
            joined = _md5(b"".join(part.digest() for part in parts))
            if self._etag == f"{joined.hexdigest()}-{len(parts)}":
                return True
            if len(parts) == 1 and self._etag == parts[0].hexdigest():
                return True
        return False
