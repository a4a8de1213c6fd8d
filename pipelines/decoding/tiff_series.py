"""What a TIFF's metadata says: which pages are images, along which axes, and what values mean."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from pipelines.decoding.decoded import Decoded, Values, is_a_mask, upright
from pipelines.decoding.images import BadImage
from pipelines.formats.conventions import axes
from pipelines.pixels import ChannelAxis

GDAL_NODATA = 42113

_ORIENTATION, _GDAL_METADATA = 274, 42112
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_PREMULTIPLIED, _ALPHA = 1, 2
_PREVIEWS = ("thumbnail", "label", "macro", "overview", "map", "label image", "macro image")
_LETTERS = {"Y": "y", "X": "x", "C": "c", "S": "c", "E": "c", "I": "?", "Q": "?"}
"""tifffile's E is the wavelength, and I and Q are unknown. Its other letters count images."""


class Declared(NamedTuple):
    """What a page's tags say about its values."""

    orientation: int
    nodata: float | None
    """It is a stored value."""

    black: int | None = None
    """If white is zero, each value is taken from this one."""

    scaling: Values | None = None
    """The scale and the offset of each sample, shaped to go with tifffile's five axes of a page."""

    def true(self, stored: Values, page: Any) -> Values:
        """Return what a page's values mean. If they are changed, gaps become NaN."""
        values = stored = stored.reshape(page.shaped)
        if self.black is not None:
            values = self.black - stored
            if page.extrasamples[:1] == (_ALPHA,):
                alpha = np.s_[-1] if page.shaped[0] > 1 else np.s_[..., -1]
                values[alpha] = stored[alpha]
        if self.scaling is None:
            return values
        values = np.where(stored == self.nodata, np.nan, values * self.scaling[0] + self.scaling[1])
        return values.astype(np.promote_types(stored.dtype, np.float32))

    def image(self, values: Values, page: Any) -> Decoded:
        """Describe true values that are shaped (height, width, bands)."""
        has_alpha = (
            tuple(page.extrasamples) == (_ALPHA,) and values.shape[2] == page.samplesperpixel
        )
        nodata = self.nodata if self.scaling is None else None
        return Decoded(
            upright(values, self.orientation),
            has_alpha=has_alpha and is_a_mask(values[..., -1]),
            nodata=nodata if nodata is None or self.black is None else self.black - nodata,
            white=2**page.bitspersample - 1 if values.dtype.kind == "u" else None,
        )


@dataclass(frozen=True, kw_only=True)
class Series:
    """Pages of one shape and type, as an array."""

    shape: tuple[int, ...]
    letters: str
    """The axes that the file declares, with ? for one that it does not."""

    pages: Sequence[Any]
    """A missing page is None."""

    keyframe: Any
    declared: Sequence[Declared]
    """There is one for each page."""

    is_plain: bool = False
    """Whether no metadata ties the pages together."""

    start: int | None = None
    """Where the values begin, if they lie in one run. Only the first page then needs a header."""

    transform: Callable[[Values], Values] | None = None

    def read(self, number: int) -> Values:
        """Return the true values of a page, whose file must be open."""
        page, key = self.pages[number], self.keyframe
        if page is None:
            raise BadImage("its metadata names a page or a file that is missing")
        handle = page.parent.filehandle
        ends = (sum(pair) for pair in zip(page.dataoffsets, page.databytecounts, strict=False))
        end = max(ends, default=0) if self.start is None else self.start + (number + 1) * key.nbytes
        if end > handle.size:
            raise BadImage("it is cut short")
        if self.start is None:
            stored = page.asarray(maxworkers=1)
        else:
            with handle.lock:
                handle.seek(end - key.nbytes)
                stored = handle.read_array(page.parent.byteorder + key.dtype.char, key.size)
        return self.declared[number].true(self.transform(stored) if self.transform else stored, key)

    @property
    def is_for_pil(self) -> bool:
        return is_for_pil(self.keyframe, is_stack=len(self.pages) > 1 and not self.is_plain)

    def usual_axes(self, channel_axis: ChannelAxis) -> str | None:
        """Return the axes that are declared, or else the only usual ones, if there are such."""
        if self.is_for_pil:  # Each page is a picture.
            return _letters(self.keyframe.axes).rjust(len(self.shape), "n")
        if "?" not in self.letters or "c" in self.letters:
            return self.letters.replace("?", "n")
        own = [at for at, n in enumerate(self.shape) if n > 1 or self.letters[at] in "yx"]
        found = axes.of_one_file([self.shape[at] for at in own], channel_axis)
        if self.is_plain:  # Its pages are known to be whole planes.
            found = "cyx"
        if found is None:
            return None
        # More than a few grey pages are as often the slices of a volume as the bands of an image.
        has_many = "cyx" in found and self.shape[own[-3]] > axes.FEW_BANDS
        if has_many and channel_axis != "first":
            return None
        return "".join(found[own.index(at)] if at in own else "n" for at in range(len(self.shape)))


def series_of(file: Any) -> tuple[list[Series], int]:
    """Return a file's series of images, and how many of its series are previews or masks."""
    every = [level for series in file.series for level in series.levels]
    if not every:
        raise BadImage("it is a TIFF with no image")
    # tifffile takes any page of half the size for a pyramid's level, even if nothing says so.
    tops = [each for each in every if each in file.series or _may_be_a_picture(each)]
    images = [each for each in tops if not is_a_preview(each)] or every[:1]
    found = [described(each) for each in images if not _is_plain(each)]
    alike: dict[object, list[Any]] = {}
    for page in (page.aspage() for each in images if _is_plain(each) for page in each):
        alike.setdefault((page.shaped, page.dtype, page.photometric), []).append(page)
    found += [_piled(pages, "?" if len(alike) == 1 else "n") for pages in alike.values()]
    return found, len(every) - len(images)


def other_files(file: Any) -> tuple[bool, str | None]:
    """Return whether an OME-TIFF refers to other files, and the one with its metadata, if any."""
    with contextlib.suppress(ElementTree.ParseError):  # tifffile then reads plain pages.
        root = ElementTree.fromstring(file.ome_metadata or "<OME/>")
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            return True, pointer.get("MetadataFile")
        return any(each.text != root.get("UUID") for each in root.iterfind(".//{*}UUID")), None
    return False, None


def is_for_pil(page: Any, *, is_stack: bool) -> bool:
    """Whether PIL is to decode a page: a palette, ink, or fewer than 8 bits."""
    deep = page.bitspersample > 8
    # In a stack or a deep image, a palette only says how a viewer is to colour the values.
    others = [_WHITE_IS_ZERO, _PALETTE] * (deep or is_stack)
    if page.photometric not in (_BLACK_IS_ZERO, _RGB, *others):
        return True
    return page.bitspersample < 8 or (not deep and page.extrasamples[:1] == (_PREMULTIPLIED,))


def as_stored(page: Any) -> Declared:
    nodata = None
    with contextlib.suppress(TypeError, ValueError):
        nodata = float(page.tags.valueof(GDAL_NODATA))
    return Declared(int(page.tags.valueof(_ORIENTATION, 1)), nodata)


def _declared(page: Any) -> Declared:
    black = None
    if page.photometric == _WHITE_IS_ZERO:
        black = {"u": 2**page.bitspersample - 1, "i": -1}.get(page.dtype.kind, 1)
    scaling = np.array([[1.0], [0.0]]).repeat(page.samplesperpixel, 1)
    with contextlib.suppress(ElementTree.ParseError):  # GDAL ignores such a tag too.
        for item in ElementTree.fromstring(page.tags.valueof(_GDAL_METADATA) or "<none/>"):
            role, sample = item.get("role"), int(item.get("sample", -1))
            if role in ("scale", "offset") and 0 <= sample < page.samplesperpixel:
                scaling[int(role == "offset"), sample] = float(item.text or "")
    is_scaled = (scaling != [[1], [0]]).any()
    shaped = scaling.reshape(2, page.shaped[0], 1, 1, 1, -1)
    return as_stored(page)._replace(black=black, scaling=shaped if is_scaled else None)


def _letters(own: str) -> str:
    letters = "".join(_LETTERS.get(letter, "n") for letter in own.upper())
    return letters if letters.count("y") == letters.count("x") == 1 else "?" * len(own)


def described(series: Any) -> Series:
    page, start = series.keyframe, None if series.is_multifile else series.dataoffset
    pages = list(series) if start is None else [page] * (math.prod(series.shape) // page.size)
    return Series(
        shape=series.shape,
        letters=_letters(series.axes),
        pages=pages,
        keyframe=page,
        declared=[_declared(page)] * len(pages),
        start=start,
        transform=series.transform,
    )


def _piled(pages: list[Any], letter: str) -> Series:
    first, declared = pages[0], [_declared(page) for page in pages]
    shape, letters = first.shape, _letters(first.axes)
    if len(pages) > 1:
        shape, letters = (len(pages), *shape), letter + letters
    return Series(
        shape=shape, letters=letters, pages=pages, keyframe=first, declared=declared, is_plain=True
    )


def _is_plain(series: Any) -> bool:
    """Pages that tifffile wrote one at a time are a series each, which says nothing."""
    page = series.keyframe
    is_a_page = series.kind == "shaped" and series.shape == page.shape
    return series.kind in ("generic", "uniform") or (is_a_page and '"axes"' not in page.description)


def _may_be_a_picture(level: Any) -> bool:
    return level.kind == "generic" and not (level.keyframe.is_tiled or level.keyframe.is_subifd)


def is_a_preview(series: Any) -> bool:
    page = series.keyframe
    return bool(page.is_mask or page.is_reduced or series.name.lower() in _PREVIEWS)
