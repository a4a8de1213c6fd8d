"""The chunks of a PNG file, which tell whether all decoders read it alike."""

import struct
from collections.abc import Iterator

START = b"\x89PNG\r\n\x1a\n"
GREY_WITH_ALPHA = 4

_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_CHANGE_THE_PICTURE = (b"tRNS", b"acTL", b"eXIf")
_SMALL = 2**16


def depth_and_color(content: bytes) -> tuple[int, int]:
    return (content[24], content[25]) if len(content) > 25 else (0, 0)


def is_plain(content: bytes) -> bool:
    """Whether it is opaque, still, upright, and of 8 bits."""
    depth, color = depth_and_color(content)
    return (depth, color) in ((8, 0), (8, 2), (8, 3)) and not any(
        kind in _CHANGE_THE_PICTURE or _is_bulky(kind, chunk) or _may_turn(kind, chunk)
        for kind, chunk in _chunks(content)
    )


def without_bulk(content: bytes) -> bytes:
    """Leave out long comments and colour profiles, for which PIL would refuse the file."""
    kept = (chunk for kind, chunk in _chunks(content) if not _is_bulky(kind, chunk))
    return b"".join([START, *kept])


def _is_bulky(kind: bytes, chunk: memoryview) -> bool:
    """A compressed chunk can hold a thousand times its length."""
    limit = _SMALL if kind == b"tEXt" else 1000
    return kind in (*_TEXT, b"iCCP") and len(chunk) > limit and not _may_turn(kind, chunk)


def _may_turn(kind: bytes, chunk: memoryview) -> bool:
    start = bytes(chunk[8:40])
    is_small = kind in _TEXT and len(chunk) < 4 * _SMALL
    if is_small and start.startswith(b"XML:com.adobe.xmp\0\0"):  # XMP, not compressed
        return b"tiff:Orientation" in bytes(chunk)
    return is_small and start.startswith((b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif"))


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at, whole = len(START), memoryview(content)
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        yield kind, whole[at : at + length + 12]
        at += length + 12
