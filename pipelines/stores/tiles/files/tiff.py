"""Pyramidal TIFF, Aperio's SVS and OME-TIFF. tifffile parses and decodes them.

Only the tiles or strips that a region touches are read, with no lock and no file held open.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from pipelines import extras
from pipelines.choices import Choices
from pipelines.decoding import tiff_series
from pipelines.decoding.decoded import Values, check_bytes
from pipelines.decoding.images import BadImage, first_rows_of
from pipelines.formats.conventions import axes
from pipelines.stores import storage
from pipelines.stores.tiles.files import scenes, slides
from pipelines.stores.tiles.raster import Level, Raster

ENDINGS = (".tif", ".tiff", ".svs", ".qptiff", ".btf")

MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "micron": 1, "mm": 1e3, "cm": 1e4, "inch": 25400}
COARSEST_TAG_UM = 20
"""A TIFF's own resolution tags are for a printer if they give larger pixels, as 600 dpi do."""

_BLACK_IS_ZERO, _RGB, _YCBCR = 1, 2, 6
_JPEG, _APERIO_YCBCR = (6, 7), 33003
_OF_A_MAP = (33550, 34264, 34735, 42112, tiff_series.GDAL_NODATA)


def rasters(path: str, choices: Choices) -> list[Raster] | None:
    """Return None for a picture that only PIL can decode."""
    with extras.need("tifffile", "TIFF").TiffFile(path) as file:
        first = file.pages.first
        if file.is_philips or file.is_scn or file.is_bif or file.is_ndpi:
            return slides.rasters(path)  # Their tiles overlap, or lie apart from one another.
        if any(tag in first.tags for tag in _OF_A_MAP):
            return scenes.rasters(path)
        is_jpeg = first.photometric == _YCBCR and first.compression in _JPEG
        if not (is_jpeg or first.photometric in (_BLACK_IS_ZERO, _RGB)) or (
            first.tags.valueof("Orientation", 1) != 1
        ):
            return None
        if tiff_series.other_files(file)[0]:
            raise BadImage("it is a part of an OME-TIFF in several files, which can't be tiled")
        every = [each for each in file.series if not tiff_series.is_a_preview(each)]
        found = [raster for each in every or file.series[:1] for raster in _of(file, each, choices)]
    # Its decoders keep the parsed file alive, and with it 80 bytes for each of the file's tiles.
    for page in (page for each in file.series for level in each.levels for page in level if page):
        page.dataoffsets = page.databytecounts = ()
        page.keyframe.tags = type(first.tags)()
    return found


def _of(file: Any, series: Any, choices: Choices) -> Iterator[Raster]:
    """Yield an image for each place along the axes that are neither bands nor y and x."""
    key, shape = series.keyframe, series.shape
    letters = choices.axes and axes.checked(choices.axes, file.filename, shape)
    if not (letters := letters or tiff_series.described(series).usual_axes(choices.channel_axis)):
        raise axes.UnknownAxes(file.filehandle.path, shape)
    depth = len(shape) - len(key.shape)
    if "n" in letters[depth:] or {*letters[:depth]} & {"y", "x"}:
        raise BadImage(f"its pages, shaped {key.shape}, are no planes of the axes {letters}")
    counting = axes.outer(letters)
    numbers = np.arange(len(series)).reshape(shape[:depth])
    by_image = np.moveaxis(numbers, counting, range(len(counting)))
    has_alpha = key.photometric == _RGB and key.samplesperpixel == 4 and any(key.extrasamples)
    for own in by_image.reshape(np.prod(by_image.shape[: len(counting)], dtype=int), -1).tolist():
        pages = ([_Page(level[at]) for at in own] for level in series.levels)
        levels = [Level(*each[0].size, partial(_stacked, each)) for each in pages]
        yield Raster(levels=levels, pixel=_pixel(file, series), has_alpha=has_alpha and not depth)


def _stacked(pages: list["_Page"], rows: slice, columns: slice) -> Values:
    bands = [page.read(rows, columns) for page in pages]
    return np.dstack(bands) if bands[1:] else bands[0]


class _Page:
    """A page's segments are its tiles or its strips."""

    def __init__(self, page: Any) -> None:
        key, handle = page.keyframe, page.parent.filehandle
        self.size = key.imagelength, key.imagewidth
        self._read = partial(storage.read_part, handle.path, handle.size)
        self._decode = partial(key.decode, jpegtables=page.jpegtables)
        self._decode_jpeg = _jpeg_decoder(page)
        self._dtype, self._planes, self._samples = key.dtype, key.shaped[0], key.shaped[-1]
        self._is_ycbcr = key.compression == _APERIO_YCBCR
        offsets, counts = (
            np.array(page.dataoffsets, np.int64),
            np.array(page.databytecounts, np.int64),
        )
        self._step = (
            (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        )
        self._plain = None
        if key.is_final and not key.is_tiled:  # One strip may be the whole image.
            self._plain = int(offsets[0]), np.dtype(page.parent.byteorder + key.dtype.char)
        grid = (
            self._planes,
            *(-(-n // step) for n, step in zip(self.size, self._step, strict=True)),
        )
        self._offsets, self._counts = offsets.reshape(grid), counts.reshape(grid)

    def read(self, rows: slice, columns: slice) -> Values:
        shape = (rows.stop - rows.start, columns.stop - columns.start, self._planes, self._samples)
        out = np.zeros(shape, self._dtype)
        (down, across), top, left = self._step, rows.start, columns.start
        if self._plain:
            for plane, row in itertools.product(range(self._planes), range(top, rows.stop)):
                out[row - top, :, plane] = self._run(plane, row, columns)
            return out.reshape(*shape[:2], -1)
        check_bytes(down * across * self._samples * self._dtype.itemsize)
        ys, xs = (
            range(top - top % down, rows.stop, down),
            range(left - left % across, columns.stop, across),
        )
        for plane, y, x in itertools.product(range(self._planes), ys, xs):
            segment = self._segment((plane, y // down, x // across), rows.stop - y)
            if segment is not None:
                part = segment[max(0, top - y) : rows.stop - y, max(0, left - x) : columns.stop - x]
                y, x = max(0, y - top), max(0, x - left)
                out[y : y + part.shape[0], x : x + part.shape[1], plane] = part
        return out.reshape(*shape[:2], -1)

    def _segment(self, place: tuple[int, int, int], rows: int) -> Values | None:
        """Return at least the first rows, or None for a tile that the scanner has left out."""
        if not (count := int(self._counts[place])):
            return None
        content = self._whole(int(self._offsets[place]), count)
        if self._decode_jpeg and rows < self._step[0] and (top := first_rows_of(content, rows)):
            return self._decode_jpeg(top)
        number = int(np.ravel_multi_index(place, self._counts.shape))
        values: Values = self._decode(content, number)[0][0]
        if self._is_ycbcr:
            return np.asarray(
                Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes()).convert("RGB")
            )
        return values

    def _run(self, plane: int, row: int, columns: slice) -> Values:
        assert self._plain
        (start, dtype), (height, width) = self._plain, self.size
        first, size = (plane * height + row) * width + columns.start, self._samples * dtype.itemsize
        content = self._whole(start + first * size, (columns.stop - columns.start) * size)
        return np.frombuffer(content, dtype).reshape(-1, self._samples)

    def _whole(self, offset: int, count: int) -> bytes:
        if len(content := self._read(offset, count)) < count:
            raise BadImage("it is cut short")
        return content


def _jpeg_decoder(page: Any) -> Callable[[bytes], Values] | None:
    """tifffile's own decoder takes only whole segments. Aperio stores RGB, with no JFIF marker."""
    key = page.keyframe
    if not (
        key.compression == _JPEG[1] and key.shaped[-1] == 3 and key.photometric != _BLACK_IS_ZERO
    ):
        return None
    stored = "RGB" if key.photometric == _RGB and not key.is_jfif else None
    decode = extras.need("imagecodecs", "TIFF").jpeg8_decode
    return partial(decode, tables=page.jpegtables, colorspace=stored, outcolorspace="RGB")


def _pixel(file: Any, series: Any) -> tuple[float, float] | None:
    page = series.keyframe
    if file.is_ome:
        images = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")
        about = images[file.series.index(series)]
        units = (MICRONS.get(about.get(f"PhysicalSize{x}Unit", "um"), 0) for x in "YX")
        y, x = (
            float(about.get(f"PhysicalSize{x}", 0)) * n for x, n in zip("YX", units, strict=True)
        )
    elif found := re.search(r"\|\s*MPP\s*=\s*([\d.]+)", page.description):
        y = x = float(found[1])
    else:
        named = (file.imagej_metadata or {}).get("unit", "").replace("\\u00B5", "u")
        unit = MICRONS.get(named or {2: "inch", 3: "cm"}.get(page.resolutionunit, ""), 0)
        x, y = (unit / each if each else 0 for each in page.resolution)
        if x > COARSEST_TAG_UM and not named:
            return None
    return (y, x) if y > 0 and x > 0 else None
