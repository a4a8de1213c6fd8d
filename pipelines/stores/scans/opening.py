"""Opening a file, or a member of an archive, so that a library can read only a part of it."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from hpc.errors import Problem
from hpc.storage import cache, files
from pipelines import extras
from pipelines.decoding.images import BadImage
from pipelines.formats import signatures
from pipelines.stores import zips
from pipelines.stores.arrays.source import first_line
from pipelines.stores.stacks import StackFile

LEAST_SPACING, SPACINGS = 2**18, 8
"""Seek points lie an eighth of a file's compressed size apart in its content. Each takes 32 kB."""

_PIECE = 2**16
_GZIP_HEADER = signatures.GZIP + bytes(7)


@contextlib.contextmanager
def opened(file: StackFile, *, in_zip: bool, for_slices: bool) -> Iterator[Any]:
    """With `for_slices`, a compressed file gets seek points, so that any slice is quick to read."""
    # Without O_NONBLOCK, a pipe with an image's name would block for ever.
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        found = os.fstat(descriptor)
        window = _Window(descriptor, file.offset, found.st_size if file.size is None else file.size)
        key = cache.key(file.path, file.offset, found.st_ctime_ns, found.st_size)
        try:
            with damage_as_bad():
                stream: Any = io.BufferedReader(window)
                if in_zip and window.enter_member():
                    stream = _inflated(stream, f"{key}-zip" * for_slices, is_checked=False)
                if for_slices and signatures.start_of(stream).startswith(signatures.GZIP):
                    stream = _inflated(stream, key, is_checked=True)
                yield stream
        finally:
            if window.failure:  # A library may have taken it for damage.
                raise window.failure
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def damage_as_bad() -> Iterator[None]:
    try:
        yield
    except (BadImage, Problem, MemoryError):
        raise
    except EOFError:
        raise BadImage("it is cut short") from None
    except Exception as error:  # Each library's decoders raise all kinds.
        raise BadImage(f"it can't be decoded: {first_line(error)}") from None


class _Window(io.RawIOBase):
    """A run of another file's bytes."""

    name = ""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size = descriptor, start, size
        self._at, self._prefix = 0, b""
        self.failure: OSError | None = None

    def enter_member(self) -> bool:
        """Pass a zip member's header. A deflated member is made to look like a gzip file."""
        member = zips.member_at(self._read, self._start)
        self._prefix = _GZIP_HEADER * member.is_deflated
        self._start = member.start - len(self._prefix)
        self._size += (len(_GZIP_HEADER) + 8) * member.is_deflated  # gzip ends with a checksum.
        return member.is_deflated

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._read(
            self._start + self._at, max(0, min(len(buffer), self._size - self._at))
        )
        buffer[: len(content)] = content
        prefix = self._prefix[self._at : self._at + len(content)]
        buffer[: len(prefix)] = prefix
        self._at += len(content)
        return len(content)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset) if size else b""
        except OSError as error:
            self.failure = error if error.errno not in (errno.EINVAL, errno.EISDIR) else None
            raise


def _inflated(stream: Any, key: str, *, is_checked: bool) -> Any:
    """A file is inflated once to find its seek points. All ranks then share them, by the cache."""
    library = extras.need("indexed_gzip", "compressed volume")
    spacing = max(LEAST_SPACING, stream.seek(0, os.SEEK_END) // SPACINGS)
    stream.seek(0)
    inflated = _inflater(library)(
        fileobj=stream, spacing=spacing, readbuf_size=_PIECE, buffer_size=_PIECE,
        skip_crc_check=not is_checked,
    )  # fmt: skip
    if not key:
        return inflated
    kept, path = _kept(key), cache.folder() / "seek-points" / key
    with contextlib.suppress(OSError):
        kept[:] = kept or [path.read_bytes()]
    if kept:
        inflated.import_index(fileobj=io.BytesIO(kept[0]))
        return inflated
    try:
        inflated.build_full_index()
    except library.ZranError:
        raise BadImage("its compressed data is damaged or cut short") from None
    inflated.export_index(fileobj=(points := io.BytesIO()))
    kept[:] = [points.getvalue()]
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path, private=True) as output:  # They hold pieces of the volume.
            output.write(kept[0])
    return inflated


@lru_cache(1)
def _inflater(library: Any) -> Any:
    class Inflater(library.IndexedGzipFile):  # type: ignore[misc]
        """pydicom asks a file for its name, and astropy for its size."""

        name = ""

        def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
            if whence == os.SEEK_END:
                super().seek(2**62)  # It stops at the end.
            return int(super().seek(offset, min(whence, os.SEEK_CUR)))

    return Inflater


@lru_cache(32)
def _kept(key: str) -> list[bytes]:
    """The seek points of the last few files also stay in memory."""
    return []
