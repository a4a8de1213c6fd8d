"""One large .npy file, with its labels in a file beside it, or an .npz archive."""

import contextlib
import math
import os
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.decoding.decoded import Values
from pipelines.decoding.decoders import array_header
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.formats.names import LABEL_NAMES, says
from pipelines.stores import storage
from pipelines.stores.arrays import choosing, named
from pipelines.stores.arrays.part import Part

Read = Callable[[int, int], bytes]
"""It takes an offset and a size."""

LEAST_CHUNK_BYTES, MOST_CHUNKS = 2**21, 2048
"""A compressed array is divided into chunks. The place where each begins takes 40 kB to keep."""

_PIECE = 2**18


def choose(path: Path, split: Split, listing: Listing, among: choosing.Among) -> Layout:
    found = arrays(path, [*choosing.label_names(split, listing), listing.choices.split or ""])
    if list(found) == [""]:  # Its labels may be in a file that is named for them.
        with os.scandir(path.parent) as scan:
            beside = sorted({Path(each) for each in islice(scan, 1000)} - {path})
        for file in beside:
            if file.suffix == ".npy" and says(file.stem, LABEL_NAMES):
                with contextlib.suppress(ValueError, OSError, InputError):
                    found[file.name] = array_in(file)
    return choosing.layout_of(path, found, split, listing, among)


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    yield named.part_of(path, arrays(path, layout.labels), layout, remarks)


def arrays(path: Path, labels: Sequence[str]) -> dict[str, "Array"]:
    """An .npy file comes with those files beside it that `labels` names."""
    if zipfile.is_zipfile(path) and path.suffix.lower() != ".npy":
        found = _members(path)
        if len(found) == 1 and (file := _archive_of_labels(path)):
            found.update(("labels", array) for array in _members(file).values())
        return found
    files = {name + end: path.parent / (name + end) for name in labels for end in ("", ".npy")}
    found = {name: array_in(file) for name, file in files.items() if file.is_file()}
    return {"": array_in(path)} | found


class Array:
    def __init__(self, header: IO[bytes], title: str, size: int) -> None:
        """`size` is that of the header and the values together."""
        self.shape, self.is_fortran, self.dtype = array_header(header)
        self.is_fortran &= len(self.shape) > 1
        self.start, self.title = header.tell(), title
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.chunks: tuple[int, ...] | None = None
        self.read: Read
        self._place: tuple[Path, int] | None = None
        needed = self.start + math.prod(self.shape) * self.dtype.itemsize
        if size < needed and not self.dtype.hasobject:
            raise InputError(f"{title} is cut short: it has {size:,} of {needed:,} bytes.")

    def __getitem__(self, where: slice | tuple[slice, ...]) -> Values:
        if self.dtype.hasobject:
            raise InputError(
                f"{self.title} holds pickled objects, which are never loaded.\n"
                "Save it as numbers or as str, or pass data.labels=none."
            )
        if not self.shape:
            return np.frombuffer(self.read(self.start, self.dtype.itemsize), self.dtype)
        if isinstance(where, slice):
            return self._rows(where)
        if self._place and where:  # Only the pages that hold these values are read.
            order: Any = "F" if self.is_fortran else "C"
            return np.array(
                np.memmap(self._place[0], self.dtype, "r", self._place[1], self.shape, order)[where]
            )
        return self._rows(where[0] if where else slice(None))[:, *where[1:]]

    def _rows(self, rows: slice) -> Values:
        first, end, _ = rows.indices(self.shape[0])
        shape, size = (end - first, *self.shape[1:]), self.dtype.itemsize
        if not self.is_fortran:
            content = self.read(self.start + first * self.row_bytes, shape[0] * self.row_bytes)
            return np.frombuffer(content, self.dtype).reshape(shape)
        # Each value of a row lies in a run of its own, beside that value of the other rows.
        runs = (run * self.shape[0] + first for run in range(self.row_bytes // size))
        content = b"".join(self.read(self.start + at * size, shape[0] * size) for at in runs)
        return np.frombuffer(content, self.dtype).reshape(shape, order="F")

    def lies_at(self, path: Path, offset: int) -> "Array":
        read = partial(storage.read_part, str(path), path.stat().st_size)
        self.read = lambda at, size: read(offset + at, size)
        self._place = path, offset + self.start
        if self.is_fortran:
            rows = max(2, 16 * LEAST_CHUNK_BYTES // max(1, self.row_bytes))
            self.chunks = (rows, *[1] * len(self.shape[1:]))
        return self

    def is_deflated(self, compressed_size: int) -> "Array":
        rows = max(-(-LEAST_CHUNK_BYTES // max(1, self.row_bytes)), self.shape[0] // MOST_CHUNKS)
        self.chunks = (max(2, self.shape[0] if self.is_fortran else rows), *self.shape[1:])
        self._place = None
        spacing = max(1, rows * self.row_bytes)
        self.read = _Deflated(self.read, compressed_size, self.start, spacing).read
        return self


class _Deflated:
    """Reads from anywhere in a compressed stream. It keeps the decompressor's state at regular
    places as it first passes them, so that no later read has to start from the beginning."""

    def __init__(self, read: Read, size: int, first: int, spacing: int) -> None:
        self._read, self._size, self._first, self._spacing = read, size, first, spacing
        self._states: list[tuple[Any, int]] = []
        self._finding = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        number, skipped = divmod(offset - self._first, self._spacing)
        with self._finding:
            while len(self._states) <= number:
                heartbeat.beat("looking through a compressed array", alone=True)
                saved, at = self._states[-1] if self._states else (zlib.decompressobj(-15), 0)
                length = self._spacing if self._states else self._first
                self._states.append(self._inflate(saved, at, length)[1])
        content, state = self._inflate(*self._states[number], skipped + size)
        if skipped + size == self._spacing and len(self._states) == number + 1:
            with self._finding:
                self._states[number + 1 : number + 2] = [state]
        return content[skipped:]

    def _inflate(self, saved: Any, at: int, length: int) -> tuple[bytes, tuple[Any, int]]:
        inflater, pieces = saved.copy(), []
        while length:
            packed = self._read(at, min(_PIECE, self._size - at))
            pieces.append(inflater.decompress(packed, length))
            if not pieces[-1] and (not packed or inflater.eof):
                raise zlib.error("the compressed array ends early")
            at += len(packed) - len(inflater.unconsumed_tail)
            length -= len(pieces[-1])
        return b"".join(pieces), (inflater, at)


def array_in(path: Path, offset: int = 0, size: int | None = None) -> Array:
    """Return the array of an .npy file, or of one that lies in a tar file."""
    with path.open("rb") as file:
        file.seek(offset)
        end = path.stat().st_size if size is None else offset + size
        return Array(file, str(path), end).lies_at(path, 0)


def _members(path: Path) -> dict[str, Array]:
    found = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in (each for each in archive.infolist() if each.filename.endswith(".npy")):
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{path} was not compressed by NumPy, and can't be read in place.")
            with archive.open(member) as header:
                array = Array(header, f"{path}/{member.filename}", member.file_size)
            file.seek(member.header_offset + 26)  # the lengths of its name and of its extra field
            array.lies_at(path, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
            if member.compress_type == zipfile.ZIP_DEFLATED and array.shape:
                array.is_deflated(member.compress_size)
            found[member.filename.removesuffix(".npy")] = array
    return found


def _archive_of_labels(path: Path) -> Path | None:
    file = path.with_name(re.sub(r"(?<![a-z])(images|imgs)(?![a-z])", "labels", path.name))
    return file if file != path and file.is_file() else None
