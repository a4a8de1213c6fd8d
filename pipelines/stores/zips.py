"""Reading the members of a zip file, from the places that `formats.zip` has listed."""

import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

from pipelines.decoding.images import BadImage
from pipelines.stores.storage import MAX_FILE_BYTES

Read = Callable[[int, int], bytes]
"""It takes an offset and a size."""

_HEADER = struct.Struct("<4s4xH4x4s8xHH")


class Member(NamedTuple):
    start: int
    is_deflated: bool
    checksum: bytes


def member_at(read: Read, offset: int) -> Member:
    mark, method, checksum, *lengths = _HEADER.unpack(read(offset, _HEADER.size))
    if mark != b"PK\3\4":
        raise BadImage("its header in the zip file is damaged")
    return Member(offset + _HEADER.size + sum(lengths), method == zipfile.ZIP_DEFLATED, checksum)


def content_of(read: Read, offset: int, size: int) -> bytes:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"it has over {MAX_FILE_BYTES:,} bytes")
    member = member_at(read, offset)
    stored = read(member.start, size + 8)  # A zip that was streamed has the checksum afterwards.
    content, after = stored[:size], stored[size:]
    try:
        if member.is_deflated:
            content = zlib.decompressobj(-15).decompress(content, MAX_FILE_BYTES + 1)
    except zlib.error as error:
        raise BadImage(f"it is damaged in the zip file: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadImage(f"it has over {MAX_FILE_BYTES:,} bytes")
    if zlib.crc32(content).to_bytes(4, "little") not in (member.checksum, after[:4], after[4:]):
        raise BadImage("it is damaged in the zip file: its checksum is wrong")
    return content


def places_in(path: str) -> set[tuple[int, int]]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {(each.header_offset, each.compress_size) for each in archive.infolist()}
    except zipfile.BadZipFile:
        return set()
