"""A TIFF, GeoTIFF or the like that holds one image, read by tifffile."""

import contextlib
import io
import logging
import math
from typing import Any

import numpy as np
from PIL import Image

from pipelines import extras
from pipelines.decoding import tiff_series
from pipelines.decoding.decoded import Decoded, Values, check_bytes
from pipelines.decoding.images import BadImage, check_size
from pipelines.decoding.tiff_series import Declared, Series
from pipelines.formats.conventions.axes import outer
from pipelines.pixels import ChannelAxis, Pixels

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _RGB, _LERC = 0, 2, 34887
_BITS, _PHOTOMETRIC, _SAMPLES, _SAMPLE_FORMAT, _GDAL_METADATA = 258, 262, 277, 339, 42112
_LERC_GAPS = "are compressed with LERC, whose gaps read as 0. data.nodata=0 leaves them out"

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its lines name no file.


def decode(content: bytes, pixels: Pixels) -> Decoded | None:
    """Return None for a file that PIL is to decode."""
    try:
        import tifffile

        with tifffile.TiffFile(io.BytesIO(content)) as file:
            return _as_stored(file) if pixels.as_stored else _only_image(file, pixels.channel_axis)
    except (ValueError, ImportError, NotImplementedError) as error:
        if not isinstance(error, ModuleNotFoundError) and "imagecodecs" not in str(error):
            raise
    _check_that_pil_can(content, as_stored=pixels.as_stored)
    return None


def axes_if_one_image(found: list[Series], channel_axis: ChannelAxis) -> str | None:
    """Return the axes of a file that `decode` can read. PIL reads only a file's first page."""
    series, axes = found[0], found[0].usual_axes(channel_axis)
    if len(found) > 1 or not axes or (series.is_for_pil and series.keyframe.index):
        return None
    return axes if all(series.shape[at] == 1 for at in outer(axes)) else None


def _only_image(file: Any, channel_axis: ChannelAxis) -> Decoded | None:
    found, _ = tiff_series.series_of(file)
    axes = axes_if_one_image(found, channel_axis)
    if not axes or tiff_series.other_files(file)[0]:
        raise BadImage(
            "it holds several images or a part of one, unlike the files that were sampled. "
            "Set data.axes, such as to nyx or nyxc, to have every file's metadata read"
        )
    series, page = found[0], found[0].keyframe
    if series.is_for_pil:
        return None
    check_size(page.imagelength, page.imagewidth)
    check_bytes(len(series.pages) * page.nbytes)
    values = np.stack([series.read(number) for number in range(len(series.pages))])
    values = _bands_last(values.reshape(series.shape), axes)
    return _image(file, values, page, series.declared[0])


def _as_stored(file: Any) -> Decoded | None:
    """Earlier releases took the pages of the largest series, and of all like it, as bands."""
    if not file.series:
        raise BadImage("it is a TIFF with no image")
    first = max(file.series, key=lambda series: series.nbytes)
    page = first.keyframe
    is_inverted_by_pil = page.photometric == _WHITE_IS_ZERO and page.bitspersample <= 8
    if is_inverted_by_pil or tiff_series.is_for_pil(page, is_stack=first.ndim > 2):
        return None
    alike = [each for each in file.series if (each.shape, each.dtype) == (first.shape, first.dtype)]
    check_size(page.imagelength, page.imagewidth)
    check_bytes(len(alike) * math.prod(first.shape) * first.dtype.itemsize)
    if max(np.add(page.dataoffsets, page.databytecounts), default=0) > file.filehandle.size:
        raise BadImage("it is cut short")
    values = np.stack([each.asarray(maxworkers=1) for each in alike])
    values = _bands_last(values, f"n{first.axes.lower()}")
    if page.photometric == _RGB and values.dtype == np.uint8:
        values = values[..., : page.samplesperpixel]
    return _image(file, values, page, tiff_series.as_stored(page))


def _bands_last(values: Values, axes: str) -> Values:
    values = np.moveaxis(values, [axes.index("y"), axes.index("x")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _image(file: Any, values: Values, page: Any, declared: Declared) -> Decoded:
    found = declared.image(values, page)
    masks = [each for each in file.pages[:3] if each.keyframe.is_mask]  # GDAL's, for no data
    if masks and masks[0].shape == values.shape[:2] and values.dtype != np.uint8:
        exact = np.promote_types(values.dtype, np.float32)
        values = np.where(masks[0].asarray()[..., None], values.astype(exact), np.nan)
        return found._replace(values=declared.image(values, page).values, white=None)
    has_lost_gaps = page.compression == _LERC and page.dtype.kind == "f"
    return found._replace(remark=_LERC_GAPS if has_lost_gaps else None)


def _check_that_pil_can(content: bytes, *, as_stored: bool) -> None:
    """Without the extra, allow only the files that PIL is known to read rightly."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(content)) as image:
        tags: Any = image.tag_v2  # type: ignore[attr-defined]
        bits, kind = max(tags.get(_BITS, (1,))), max(tags.get(_SAMPLE_FORMAT, (1,)))
        is_whole = tags.get(_SAMPLES, 1) == len(image.getbands()) and not image.is_animated  # type: ignore[attr-defined]
        is_simple = content.startswith(b"II") and tiff_series.GDAL_NODATA not in tags
        deep = is_simple and (image.mode, bits, kind) in (
            ("I;16", 16, 1),
            ("I", 32, 2),
            ("F", 32, 3),
        )
        is_scaled = 'role="scale"' in tags.get(_GDAL_METADATA, "")
        declares = is_scaled or (deep and tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO)
        if is_whole and (as_stored or not declares) and (deep or (bits <= 8 and kind == 1)):
            return
    raise BadImage(extras.how_to_install("TIFF"))
