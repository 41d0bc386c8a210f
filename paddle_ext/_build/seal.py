"""A checksum at the end of the library, where the loader ignores it. Loading a damaged one would kill the process."""

from __future__ import annotations

import zlib
from pathlib import Path

_BYTES = 4


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_BYTES, "little")


def append(path: Path) -> None:
    content = path.read_bytes()
    path.write_bytes(content + _checksum(content))


def read(path: Path) -> bytes:
    with path.open("rb") as library:
        library.seek(-_BYTES, 2)
        return library.read()


def is_intact(path: Path) -> bool:
    content = path.read_bytes()
    return content[-_BYTES:] == _checksum(content[:-_BYTES])
