"""A set of image files of which some hold several images: TIFF series and .npy stacks."""

import contextlib
import errno
import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from hpc.errors import InputError, MissingPackage, Problem
from hpc.process import heartbeat
from pipelines import extras
from pipelines.decoding import conversion, decoders, tiff, tiff_series
from pipelines.decoding.conversion import Content
from pipelines.decoding.decoded import Values, check_bytes
from pipelines.decoding.images import BadImage, check_size
from pipelines.decoding.tiff_series import Series
from pipelines.formats import Layout
from pipelines.formats.conventions.axes import UnknownAxes, checked, of_one_file, outer
from pipelines.formats.listing import Entry, Remarks
from pipelines.pixels import ChannelAxis
from pipelines.stores import storage
from pipelines.stores.arrays import npy
from pipelines.stores.arrays.part import Part
from pipelines.stores.arrays.planes import planes_of
from pipelines.stores.arrays.source import StoreSource, first_line
from pipelines.stores.labels import Labels

KEPT_HEADERS = 256
"""So many TIFF files stay parsed. None of them stays open."""

_T = TypeVar("_T")
_Finish = Callable[[int, Values], Values]
"""It takes an image's number and its values, and applies what the file declares about them."""

_TIFF_ENDINGS = (".tif", ".tiff")
_ENDS: dict[str | None, ChannelAxis] = {"cyx": "first", "yxc": "last"}


class StackFile(NamedTuple):
    name: str
    """It is for messages, and its ending tells the kind of file."""

    path: str
    offset: int = 0
    size: int | None = None
    """A member of an uncompressed tar has an offset and a size."""

    label: str | None = None


def stack_file(top: str, entry: Entry) -> StackFile:
    path = os.path.join(top, entry.shard or entry.name)  # noqa: PTH118
    name = f"{path}/{entry.name}" if entry.shard else path
    return StackFile(name, path, entry.offset, entry.size if entry.shard else None, entry.label)


def holds_stacks(files: Sequence[StackFile], axes: str | None, channel_axis: ChannelAxis) -> bool:
    """Return whether these files need `open_stacks`, or can each be decoded as one image."""
    if axes not in (None, "yx", *_ENDS):
        return True
    end, depths = _ENDS.get(axes, channel_axis), _Depths()
    for file in _with_heartbeat(files):
        with contextlib.suppress(BadImage, MissingPackage):  # Decoding it will say what is wrong.
            if _is_tiff(file):
                found = _header(_series, file)
                own = [_tiff_axes(file, each, axes, end, depths) for each in found.series]
                if found.is_spread or own != [tiff.axes_if_one_image(found.series, end)]:
                    return True
            elif _is_npy(file):
                shape = _header(_npy, file).shape
                counting = outer(_npy_axes(file, shape, axes, end, depths))
                if any(shape[at] > 1 for at in counting):
                    return True
    return False


def open_stacks(files: Sequence[StackFile], layout: Layout, remarks: Remarks) -> StoreSource:
    """An image that is cut from a stack is an array. A file that is one picture stays its bytes."""
    opener = _Opener(files, layout, remarks)
    parts = [part for file in _with_heartbeat(files) for part in opener.parts(file)]
    paths = [Path(path) for path in dict.fromkeys(file.path for file in files)]
    present = [path for path in paths if path.exists()]
    return StoreSource(present, parts, replace(layout, channel_axis="last"), remarks)


class _Opener:
    def __init__(self, files: Sequence[StackFile], layout: Layout, remarks: Remarks) -> None:
        self._files, self._remarks, self._depths = files, remarks, _Depths()
        self._key, self._end = layout.axes, _ENDS.get(layout.axes, layout.channel_axis)
        self._listed: dict[str, StackFile] = {}
        self._used: set[StackFile] = set()

    def parts(self, file: StackFile) -> list[Part]:
        if file in self._used:
            return []
        try:
            if _is_tiff(file):
                return list(self._of_a_tiff(file))
            if not _is_npy(file):
                return [_header(_whole, file)]
            array = _header(_npy, file)
            axes = _npy_axes(file, array.shape, self._key, self._end, self._depths)
            planes = planes_of(file.name, array, axes)
            return [_part(file, planes, range(planes.rows), _unchanged)]
        except BadImage as bad:
            return [_single(file, 0, partial(BadImage, str(bad)))]

    def _of_a_tiff(self, file: StackFile) -> Iterator[Part]:
        found = _header(_series, file)
        own = [_tiff_axes(file, each, self._key, self._end, self._depths) for each in found.series]
        if found.previews:
            self._remarks.leave_out("previews and masks in TIFF files", file.name, found.previews)
        is_declared = "?" not in found.series[0].letters and not found.is_spread
        if is_declared and own == [tiff.axes_if_one_image(found.series, "auto")]:
            yield _header(_whole, file)
            return
        for number, (series, axes) in enumerate(zip(found.series, own, strict=True)):
            if self._key and axes != self._key:
                self._remarks.note(
                    "TIFF series that data.axes doesn't fit are read as they declare."
                )
            array = _pages(file, number, series)
            numbers = array.numbers_by_image(axes)
            owners = self._owners(file, series, numbers) if found.is_spread else None
            planes, firsts = planes_of("", array, axes), numbers[:, 0]
            finish: _Finish = partial(_finished, file, number, firsts)
            if series.is_for_pil:
                planes = replace(planes, read=partial(_by_pil, file, number, firsts))
                finish = _unchanged
            for owner, rows in (owners or {file: range(planes.rows)}).items():
                name = f"{owner.name}/{number}" if len(own) > 1 else owner.name
                if rows:
                    yield replace(_part(owner, planes, rows, finish), name=name)

    def _owners(self, file: StackFile, series: Series, numbers: Values) -> dict[StackFile, Any]:
        """Give each image of a series that spans files to the first listed file with a page of it.

        A list may name only some of the files, and leave the others to another split.
        """
        if not self._listed:
            self._listed = {os.path.realpath(f.path): f for f in self._files if f.size is None}
        listed = self._listed | {os.path.realpath(file.path): file}
        homes = [page and listed.get(page.parent.filehandle.path) for page in series.pages]
        self._used.update(home for home in homes if home and home.size is None)
        owners: dict[StackFile, list[int]] = {file: []}
        for row, pages in enumerate(numbers):
            if owner := next((homes[at] for at in pages if homes[at]), None):
                owners.setdefault(owner, []).append(row)
            else:
                self._remarks.leave_out("OME-TIFF images that lie in no file of the set", file.name)
        return owners


class _Depths:
    """An axis that is taken for bands by convention alone must be as long in every file."""

    def __init__(self) -> None:
        self._first: tuple[int, str] | None = None

    def check(self, file: StackFile, shape: Sequence[int], axes: str) -> None:
        bands = math.prod(n for n, letter in zip(shape, axes, strict=True) if letter == "c")
        if bands == 1:
            return
        count, name = self._first = self._first or (bands, file.name)
        if bands != count:
            raise InputError(
                f"{name} has {count} bands or slices, and {file.name}, shaped {tuple(shape)}, has "
                f"{bands}.\nSet data.axes to {axes.replace('c', 'z')} if each slice is an image, "
                f"or to {axes} if they are bands."
            )


def _npy_axes(
    file: StackFile, shape: Sequence[int], key: str | None, end: ChannelAxis, depths: _Depths
) -> str:
    if key and len(key) == len(shape):
        return key
    ones = next(at for at, n in enumerate(shape) if n > 1 or len(shape) - at <= 3)
    if key and len(shape) - ones > 2:
        return "n" * ones + checked(key, file.name, shape[ones:])
    if not (usual := of_one_file(shape[ones:], end)):
        raise UnknownAxes(file.name, shape)
    if end == "auto":
        depths.check(file, shape[ones:], usual)
    return "n" * ones + usual


def _tiff_axes(
    file: StackFile, series: Series, key: str | None, end: ChannelAxis, depths: _Depths
) -> str:
    is_a_picture = len(series.shape) == 3 and series.keyframe.samplesperpixel > 1
    # A key that is meant for the stacks must not cut a colour picture into rows.
    would_cut = is_a_picture and key and key.find("yx") != series.letters.find("yx")
    if key and len(key) == len(series.shape) and not (would_cut or series.is_for_pil):
        return key
    usual = series.usual_axes(end)
    is_by_convention = not series.is_for_pil and usual != series.letters.replace("?", "n")
    if key and is_by_convention and len(series.shape) > 2:
        return checked(key, file.name, series.shape)
    if not usual:
        raise UnknownAxes(file.name, series.shape)
    if is_by_convention and end == "auto":
        depths.check(file, series.shape, usual)
    return usual


@dataclass(frozen=True)
class _Paged:
    """An array that is read a page at a time. Its first `depth` axes count the pages."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    depth: int
    read: Callable[[int], Values]

    @property
    def chunks(self) -> tuple[int, ...]:
        return (1,) * self.depth + self.shape[self.depth :]

    def __getitem__(self, where: tuple[slice, ...]) -> Values:
        lead, rest = self.shape[: self.depth], self.shape[self.depth :]
        places = [range(n)[part] for n, part in zip(lead, where, strict=False)]
        numbers = np.ravel_multi_index(np.ix_(*places), lead) if lead else np.array(0)
        check_bytes(numbers.size * math.prod(rest) * self.dtype.itemsize)
        pages = np.stack([self.read(number) for number in numbers.ravel().tolist()])
        within = (slice(None),) * self.depth + where[self.depth :]
        return pages.reshape(*numbers.shape, *rest)[within]

    def numbers_by_image(self, axes: str) -> Values:
        """Return a row for each image, with the numbers of its pages."""
        lead, counting = self.shape[: self.depth], outer(axes)
        numbers = np.arange(math.prod(lead)).reshape(*lead, *[1] * (len(axes) - self.depth))
        shape = [n if at < self.depth or at in counting else 1 for at, n in enumerate(self.shape)]
        numbers = np.moveaxis(np.broadcast_to(numbers, shape), counting, range(len(counting)))
        return numbers.reshape(math.prod(self.shape[at] for at in counting), -1)


def _npy(file: StackFile) -> npy.Array:
    try:
        array = npy.array_in(Path(file.path), file.offset, file.size)
    except InputError:
        raise BadImage("it is cut short") from None
    if len(array.shape) < 2 or array.dtype.kind not in "buif" or not math.prod(array.shape):
        raise BadImage(f"it holds {array.dtype}, shaped {array.shape}, and no image")
    return array


class _Tiff(NamedTuple):
    series: list[Series]
    previews: int
    is_spread: bool


def _series(file: StackFile) -> _Tiff:
    return _parsed(file, Path(file.path).stat().st_ctime_ns)


@lru_cache(KEPT_HEADERS)
def _parsed(file: StackFile, changed_ns: int) -> _Tiff:
    opened = extras.need("tifffile", "TIFF").TiffFile
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(opened(file.path, offset=file.offset, size=file.size))
        is_spread, metadata = tiff_series.other_files(own)
        if metadata and (beside := Path(file.path).parent / metadata).suffix in _TIFF_ENDINGS:
            own = stack.enter_context(opened(beside))
        elif metadata:
            own = stack.enter_context(opened(file.path, omexml=beside.read_text("utf-8")))
        series, previews = tiff_series.series_of(own)
    for handle in {page.parent.filehandle for each in series for page in each.pages if page}:
        handle.set_lock(True)
    return _Tiff(series, previews, is_spread)


@cache
def _handles() -> Any:
    """It opens a file for the threads that read it, and closes it after the last of them."""
    return extras.need("tifffile", "TIFF").FileCache(0, lock=RLock())


def _pages(file: StackFile, number: int, series: Series) -> _Paged:
    def read(at: int) -> Values:
        own = _series(file).series[number]
        handle = (own.pages[at] or own.keyframe).parent.filehandle
        handles.open(handle)
        try:
            return own.read(at)
        finally:
            handles.close(handle)

    shape, page, handles = series.shape, series.keyframe, _handles()
    depth = max(at for at in range(len(shape)) if math.prod(shape[at:]) >= page.size)
    return _Paged(shape, page.dtype, depth, read)


def _unchanged(row: int, values: Values) -> Values:
    return values


def _finished(file: StackFile, number: int, firsts: Values, row: int, values: Values) -> Values:
    series = _series(file).series[number]
    return conversion.as_an_array(series.declared[firsts[row]].image(values, series.keyframe))


def _by_pil(file: StackFile, number: int, firsts: Values, start: int, end: int) -> list[Values]:
    """Each page is an image, so `_part` asks for one at a time."""
    series = _series(file).series[number]
    page = series.pages[firsts[start]]
    check_size(series.keyframe.imagelength, series.keyframe.imagewidth)
    member = file.size and io.BytesIO(_reader(file)[0](0, file.size))
    with Image.open(member or page.parent.filehandle.path) as image:
        image.seek(page.index if series.start is None else page.index + firsts[start])
        return [conversion.as_an_array(decoders.from_pil(image))]


def _part(file: StackFile, planes: Part, rows: Sequence[int], finish: _Finish) -> Part:
    """Return some of an array's images, with their file's label."""
    is_chunked = bool(planes.chunk_starts) and len(rows) == planes.rows

    def together(first: int, count: int) -> list[Content]:
        try:
            with _damage_as_bad():
                found = planes.read(first, first + count)
                return [finish(row, np.atleast_3d(each)) for row, each in enumerate(found, first)]
        except BadImage as bad:
            return [bad.with_traceback(None)] * count

    def read(start: int, end: int) -> list[Content]:
        """A damaged page spoils only its own image, whichever others are read with it."""
        if is_chunked:
            return together(start, end - start)
        return [together(row, 1)[0] for row in rows[start:end]]

    starts, labels = planes.chunk_starts if is_chunked else (), _labels(file, len(rows))
    own = replace(planes, file=file.name, rows=len(rows), read=read)
    return replace(own, chunk_starts=starts, labels=labels)


def _whole(file: StackFile) -> Part:
    read, size = _reader(file)
    check_bytes(size)
    return _single(file, size, partial(read, 0, size))


def _single(file: StackFile, size: int, content: Callable[[], Content]) -> Part:
    part = Part(name=file.name, rows=1, row_bytes=size, read=lambda *_: [content()])
    return replace(part, file=file.name, labels=_labels(file, 1))


def _labels(file: StackFile, rows: int) -> Labels | None:
    return None if file.label is None else Labels([file.label], np.zeros(rows, np.int64))


def _reader(file: StackFile) -> tuple[Callable[[int, int], bytes], int]:
    """Return a function that takes an offset and a size within the file, and the file's size."""
    whole = Path(file.path).stat().st_size
    size = whole if file.size is None else file.size
    return lambda at, count: storage.read_part(file.path, whole, file.offset + at, count), size


def _header(read: Callable[[StackFile], _T], file: StackFile) -> _T:
    def attempt() -> _T:
        try:
            with _damage_as_bad():
                return read(file)
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise BadImage(f"{error.filename} can't be opened: {error.strerror}") from None

    return storage.retried(attempt, file.path)


@contextlib.contextmanager
def _damage_as_bad() -> Iterator[None]:
    try:
        yield
    except (BadImage, Problem, MemoryError):
        raise
    except Exception as error:  # Each library's decoders raise all kinds.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise BadImage(f"it can't be decoded: {first_line(error)}") from None


def _with_heartbeat(files: Sequence[StackFile]) -> Iterator[StackFile]:
    for file in files:
        heartbeat.beat(f"{heartbeat.STARTING}: reading the files' headers", alone=True)
        yield file


def _is_tiff(file: StackFile) -> bool:
    return file.name.lower().endswith(_TIFF_ENDINGS)


def _is_npy(file: StackFile) -> bool:
    return file.name.lower().endswith(".npy")
