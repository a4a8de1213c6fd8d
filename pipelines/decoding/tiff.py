"""TIFF, GeoTIFF and the like, read by tifffile. Every page and sample of a file is a band."""

import contextlib
import io
import logging
import math
from typing import Any

import numpy as np
from PIL import Image

from pipelines import extras
from pipelines.decoding.decoded import Decoded, check_bytes, is_a_mask, upright
from pipelines.decoding.images import BadImage, check_size

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_LERC = 34887
_PREMULTIPLIED, _ALPHA = 1, 2
_BITS, _ORIENTATION, _SAMPLES, _SAMPLE_FORMAT, _GDAL_NODATA = 258, 274, 277, 339, 42113

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its lines name no file.


def decode(content: bytes) -> Decoded | None:
    """Return None for a file that PIL is to decode: a palette, ink, or fewer than 8 bits."""
    try:
        import tifffile
    except ModuleNotFoundError:
        _check_that_pil_can(content)
        return None
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.series:
            raise BadImage("it is a TIFF with no image")
        largest = max(file.series, key=lambda series: series.nbytes)  # The rest are previews.
        page = largest.keyframe
        deep = page.bitspersample > 8
        # In a stack or a deep image, a palette only says how a viewer is to colour the values.
        others = [_WHITE_IS_ZERO] * deep + [_PALETTE] * (deep or largest.ndim > 2)
        if page.photometric not in (_BLACK_IS_ZERO, _RGB, *others):
            return None
        if page.bitspersample < 8 or (not deep and page.extrasamples[:1] == (_PREMULTIPLIED,)):
            return None
        try:
            return _decoded(file, largest)
        except (ValueError, ImportError, NotImplementedError) as error:
            if "imagecodecs" not in str(error):
                raise
            _check_that_pil_can(content)
            return None


def _decoded(file: Any, first: Any) -> Decoded:
    page = first.keyframe
    # Pages that were written one at a time are a series each.
    alike = [each for each in file.series if (each.shape, each.dtype) == (first.shape, first.dtype)]
    check_size(page.imagelength, page.imagewidth)
    check_bytes(len(alike) * math.prod(first.shape) * first.dtype.itemsize)
    ends = (sum(pair) for pair in zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends, default=0) > file.filehandle.size:
        raise BadImage("it is cut short")
    values = np.stack([each.asarray(maxworkers=1) for each in alike])
    values = np.moveaxis(values, [1 + first.axes.index(axis) for axis in "YX"], [0, 1])
    values = values.reshape(*values.shape[:2], -1)

    samples, remark = page.samplesperpixel, None
    if values.shape[2] > samples and page.photometric == _RGB and values.dtype == np.uint8:
        values, remark = values[..., :samples], "have several pages, of which the first is taken"
    elif values.shape[2] > samples:
        remark = "have several pages, which are taken as bands"
    has_alpha = tuple(page.extrasamples) == (_ALPHA,) and values.shape[2] == samples
    has_alpha = has_alpha and is_a_mask(values[..., -1])
    nodata = None
    with contextlib.suppress(TypeError, ValueError):
        nodata = float(page.tags.valueof(_GDAL_NODATA))
    masks = [each for each in file.pages[:3] if each.keyframe.is_mask]  # GDAL's, for no data
    if masks and masks[0].shape == values.shape[:2] and values.dtype != np.uint8:
        exact = np.promote_types(values.dtype, np.float32)
        values = np.where(masks[0].asarray()[..., None], values.astype(exact), np.nan)
    elif page.compression == _LERC and values.dtype.kind == "f":
        remark = "are compressed with LERC, whose gaps read as 0. data.nodata=0 leaves them out"
    values = upright(values, int(page.tags.valueof(_ORIENTATION, 1)))
    white = 2**page.bitspersample - 1 if values.dtype.kind == "u" else None
    return Decoded(values, has_alpha=has_alpha, nodata=nodata, white=white, remark=remark)


def _check_that_pil_can(content: bytes) -> None:
    """Without the extra, allow only the files that PIL is known to read rightly."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(content)) as image:
        tags: Any = image.tag_v2  # type: ignore[attr-defined]
        bits, kind = max(tags.get(_BITS, (1,))), max(tags.get(_SAMPLE_FORMAT, (1,)))
        is_whole = tags.get(_SAMPLES, 1) == len(image.getbands()) and not image.is_animated  # type: ignore[attr-defined]
        is_simple = content.startswith(b"II") and _GDAL_NODATA not in tags
        deep = is_simple and (image.mode, bits, kind) in (
            ("I;16", 16, 1),
            ("I", 32, 2),
            ("F", 32, 3),
        )
        if is_whole and (deep or (bits <= 8 and kind == 1)):
            return
    raise BadImage(extras.how_to_install("TIFF"))
