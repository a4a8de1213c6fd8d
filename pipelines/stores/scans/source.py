"""The images of listed scans: each frame, slice or plane, as an array."""

import contextlib
import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines.decoding import scans
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.stores import storage
from pipelines.stores.files import FileSource
from pipelines.stores.interface import Source
from pipelines.stores.scans.opening import damage_as_bad, opened
from pipelines.stores.stacks import stack_file


class Scans(Source):
    def __init__(self, files: FileSource, band: int = 0) -> None:
        """If an image has a file for each band, this is the source of one band."""
        assert files.layout
        self.take_after(files)
        self.files = self._files = files
        self.layout = self._layout = replace(files.layout, channel_axis="last")
        self.encoded = self.sharded = False
        self._band, self._bands = band, max(1, len(files.layout.bands))
        self._counts = files.index.images.reshape(-1, self._bands).max(1)
        self._starts = np.append(0, self._counts.cumsum(dtype=np.int64))
        self.labels = files.labels[band :: self._bands].repeat(self._counts)
        if files.groups is not None:
            self.groups = files.groups[band :: self._bands].repeat(self._counts)

    def name(self, index: int) -> str:
        file, count, number = self._find(index)
        return self._files.name(file) + f"/{number}" * (count > 1)

    def place(self, index: int) -> tuple[str, str]:
        """A scan in an archive is still a file of its own."""
        file, count, number = self._find(index)
        return self._files.name(file), str(number) * (count > 1)

    def fingerprint(self) -> str:
        how = f"{self._files.fingerprint()} {self._band} {self._layout.axes} {self._layout.hdu}"
        return hashlib.sha256(how.encode() + self._starts.tobytes()).hexdigest()[:16]

    def edition(self) -> str:
        return self._files.edition()

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        contents: list[Content] = []
        for (file, count), run in groupby(map(self._find, indices), lambda found: found[:2]):
            numbers = [number for *_, number in run]
            try:
                contents += self._slices(file, count, numbers) or self._whole(file, count, numbers)
            except (BadImage, InputError) as bad:  # The file has changed, or a library is missing.
                contents += [BadImage(str(bad).rstrip("."))] * len(numbers)
        return contents

    def _find(self, index: int) -> tuple[int, int, int]:
        """Return the number of an image's file, how many images that has, and which this is."""
        at = int(np.searchsorted(self._starts, index, "right")) - 1
        return at * self._bands + self._band, int(self._counts[at]), index - int(self._starts[at])

    def _slices(self, at: int, count: int, numbers: list[int]) -> list[Content]:
        """Read a part of a volume. Return nothing if it is no volume, or can't be opened."""
        if count == 1:
            return []
        file = stack_file(self._files.index.base, self._files.index.entry(at))

        def attempt() -> list[Content]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self._files.notice_changes(at, os.stat(file.path))  # noqa: PTH116
                with opened(file, in_zip=self._layout.format == "zip", for_slices=True) as stream:
                    return self._images(stream, count, numbers)
            return []

        return storage.retried(attempt, file.path)

    def _whole(self, at: int, count: int, numbers: list[int]) -> list[Content]:
        """This waits for a file that is only away, as for any other."""
        (content,) = self._files.fetch([at])
        if not (isinstance(content, bytes) and scans.is_a_scan(content)):
            return [content] * len(numbers)
        with damage_as_bad():
            return self._images(io.BytesIO(content), count, numbers)

    def _images(self, stream: Any, count: int, numbers: list[int]) -> list[Content]:
        if not (scan := scans.scan_of(stream, self._layout)):
            raise BadImage("it is not an image")
        if scan.images != count:
            where = "another band has" if self._bands > 1 else "it was listed with"
            raise BadImage(f"it has {scan.images:,} images, and {where} {count:,}")

        def image(number: int) -> Content:
            """A damaged frame spoils only its own image, whichever others are read with it."""
            try:
                with damage_as_bad():
                    values = scan.read(number)
                    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
            except BadImage as bad:
                return bad.with_traceback(None)

        return [*map(image, numbers)]
