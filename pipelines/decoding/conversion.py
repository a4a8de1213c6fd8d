"""Bringing any image to the form that a run takes. Every way from a file to pixels comes here."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipelines.decoding import decoders, images
from pipelines.decoding.decoded import Decoded, Values
from pipelines.decoding.images import BadImage, Sample
from pipelines.pixels import PHOTOS, Pixels

Content = bytes | Values | BadImage
"""A file's bytes, or an array, or the reason why there is neither."""

HUGE = 1e30
"""GDAL and netCDF fill a float image with values beyond this where it has no data."""

TAIL_PERCENT = 0.1
"""A measured range leaves this much of the values out at each end, such as hot pixels."""

MOST_CLIPPED = 0.1
"""An image is bad if more than this share of a channel lies beyond the run's limits."""

_TRANSPARENT = "are partly transparent, and are laid on a plain ground"
_AS_A_BAND = "data.channels can take their alpha as a band"
_REDUCED = (
    "have more than 8 bits, and are scaled to 8, to go with the run's photos. "
    "data.range keeps their values"
)
_EIGHT_BITS = "have only 8 bits, unlike the rest, so 0 is their black and 255 their white"


def sample_of(
    content: Content, *, by_pil: bool = False, pixels: Pixels = PHOTOS, encoded: bool | None = None
) -> Sample | BadImage:
    """A backend takes a source's photos either all as files (`encoded`), or all as arrays."""
    if isinstance(content, BadImage):
        return content
    encoded = isinstance(content, bytes) if encoded is None else encoded
    if not (encoded or isinstance(content, bytes)) and pixels.are_photos and _is_rgb(content):
        return Sample(content, *content.shape[:2])
    try:
        if isinstance(content, bytes) and encoded and _is_for_the_backend(content, pixels):
            return images.as_bitmap(content) if by_pil else images.inspect(content)
        values = bounded(converted(decoders.decode(content, pixels), pixels)[0], pixels)
    except BadImage as bad:
        return bad.with_traceback(None)
    return _sample(values, pixels, encoded=encoded)


def blank(pixels: Pixels, *, encoded: bool) -> Sample:
    """Return something to render in place of a bad image."""
    shape = pixels.shape or (8, 8, len(pixels.channels))
    return _sample(np.zeros(shape, np.uint8), pixels, encoded=encoded)


def converted(found: Decoded, pixels: Pixels) -> tuple[Values, str | None]:
    """Return the run's channels of an image, and a remark if a user should know what was done.

    Photos are uint8. Other values are as in the file, with NaN where there is no data.
    """
    if pixels.kind == "rows":
        return _row(found, pixels), found.remark
    values, remark = bands_last(found, pixels), found.remark
    clear = None
    if found.has_alpha and (pixels.are_photos or values.shape[2] != pixels.bands):
        values, alpha = values[..., :-1], values[..., -1:] / np.iinfo(values.dtype).max
        if alpha.min() < 1 and (pixels.are_photos or values.dtype == np.uint8):
            values, remark = _on_a_ground(values, alpha), f"{_TRANSPARENT}. {_AS_A_BAND}"
        elif alpha.min() == 0:
            clear = alpha == 0
    values = _with_bands(values, pixels)
    if pixels.are_photos:
        if values.dtype == np.uint8:
            return values, remark
        return _eight_bits(values, found, pixels), _REDUCED
    values = values[..., pixels.channels]
    if (
        values.dtype == np.uint8
        and pixels.dtype != "uint8"
        and pixels.range
        and not pixels.per_image
    ):
        black, white = np.array(pixels.range).T
        return black + values / 255 * (white - black), _EIGHT_BITS
    nodata = found.nodata if pixels.nodata is None else pixels.nodata
    return _on_its_own_range(_with_gaps(values, nodata, clear), pixels), remark


def as_an_array(found: Decoded) -> Values:
    """Return an image's values with its opacity and its gaps applied, since an array has neither.

    The type depends on what the file declares, and not on whether this image has any gaps.
    """
    values, clear = found.values, None
    if found.has_alpha:
        values, alpha = values[..., :-1], values[..., -1:] / np.iinfo(values.dtype).max
        if values.dtype != np.uint8:
            clear = alpha == 0
        elif alpha.min() < 1:
            values = _on_a_ground(values, alpha)
    is_photo = values.dtype == np.uint8 and values.shape[2] in (1, 3)
    if is_photo or (found.nodata is None and clear is None):
        return values
    exact = np.promote_types(values.dtype, np.float32)
    return _with_gaps(values, found.nodata, clear).astype(exact, copy=False)


def bounded(values: Values, pixels: Pixels) -> Values:
    """Clip converted values to the run's limits. One wild value would swamp a batch's norm."""
    if not pixels.limits:
        return values
    least, most = along_channels(np.array(pixels.limits).T, values, pixels)
    extremes = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    if least.max() <= float(extremes[0]) and float(extremes[1]) <= most.min():
        return values
    is_wild = (values < least) | (values > most)
    if not is_wild.any():
        return values
    if pixels.kind == "rows" or is_wild.mean((0, 1)).max() > MOST_CLIPPED:
        raise BadImage(
            f"it has values such as {values[is_wild][0]:g}, far beyond those of the other images. "
            "If that means no data, pass data.nodata. If not, pass data.range"
        )
    return np.asarray(values.clip(least, most), np.promote_types(values.dtype, np.float32))


def range_of(channel: Values) -> tuple[float, float]:
    """Return black and white for these values."""
    known = channel[~np.isnan(channel)].astype(np.float64)
    if not known.size:
        return 0.0, 1.0
    for tail in (TAIL_PERCENT, 0):
        black, white = np.percentile(known, [tail, 100 - tail], method="nearest").tolist()
        if black < white:
            return black, white
    return black, black + max(1.0, abs(black))


def scaled(values: Values, pixels: Pixels) -> NDArray[np.float32]:
    """Bring black to 0 and white to 1, and fill the gaps with each channel's mean."""
    black, white = along_channels(np.array(pixels.range or [(0, 1)]).T, values, pixels)
    exact = np.promote_types(values.dtype, np.float32)
    result = (values - black.astype(exact)) / (white - black).astype(exact)
    if pixels.clips:
        np.clip(result, 0, 1, out=result)
    if values.dtype.kind == "f":
        (mean,) = along_channels([pixels.mean or (0,)], values, pixels)
        np.copyto(result, mean, where=np.isnan(result))
    return np.asarray(result, np.float32)


def normalized(values: NDArray[np.float32], pixels: Pixels) -> NDArray[np.float32]:
    (mean,), (std,) = (
        along_channels([each], values, pixels) for each in (pixels.mean or (0,), pixels.std or (1,))
    )
    return np.asarray((values - mean.astype(np.float32)) / std.astype(np.float32))


def channel_axis(pixels: Pixels) -> int:
    """Return where converted values have their channels."""
    return 0 if pixels.kind == "rows" and pixels.channel_axis != "last" else -1


def along_channels(table: object, values: Values, pixels: Pixels) -> Values:
    """Shape each line of a table, which has a value for each channel, to go with `values`."""
    lines = np.asarray(table, np.float64)
    return lines.reshape(*lines.shape, *[1] * (values.ndim - 1) * (channel_axis(pixels) == 0))


def bands_last(found: Decoded, pixels: Pixels) -> Values:
    """Return (height, width, bands)."""
    values = found.values
    if not found.is_array:
        return values
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.ndim not in (2, 3):
        raise BadImage(f"it is shaped {values.shape}, which needs data.axes or views.kind=none")
    if values.ndim == 3 and _has_bands_first(values.shape, pixels):
        values = np.moveaxis(values, 0, -1)
    images.check_size(*values.shape[:2])
    return np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)


def _has_bands_first(shape: tuple[int, ...], pixels: Pixels) -> bool:
    """The run's number of bands tells, in an array that has it at only one end."""
    first, _, last = shape
    if (first == pixels.bands) != (last == pixels.bands):
        return first == pixels.bands
    # What is left for `auto` is grey among colour, which has its one band at either end.
    return first < last if pixels.channel_axis == "auto" else pixels.channel_axis == "first"


def _is_rgb(values: Values) -> bool:
    is_shaped = values.ndim == 3 and values.shape[2] == 3 < min(values.shape[:2])
    return is_shaped and values.dtype == np.uint8 and values.flags.c_contiguous


def _is_for_the_backend(content: bytes, pixels: Pixels) -> bool:
    if pixels.kind == "photos-1":
        return not decoders.is_array_or_heic(content)
    return pixels.are_photos and decoders.is_plain(content)


def _sample(values: Values, pixels: Pixels, *, encoded: bool) -> Sample:
    if pixels.are_photos and encoded:
        return images.bitmap_of(Image.fromarray(values))
    height, width, *_ = *values.shape, 1
    return Sample(np.ascontiguousarray(values), height, width)


def _with_bands(values: Values, pixels: Pixels) -> Values:
    """Grey goes with colour. Any other number of bands is a mistake."""
    bands = values.shape[2]
    if (bands, pixels.bands) == (1, 3):
        return values.repeat(3, axis=2)
    if (bands, pixels.bands) == (3, 1) and (values == values[..., :1]).all():
        return values[..., :1]
    if bands != pixels.bands:
        raise BadImage(f"it has {bands} band{'s' * (bands > 1)}, and the run takes {pixels}")
    return values


def _with_gaps(values: Values, nodata: float | None, clear: Values | None = None) -> Values:
    gaps = np.zeros((), bool) if clear is None else clear
    if values.dtype.kind == "f":
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        gaps = gaps | (np.abs(values) > HUGE)
    if nodata is not None and abs(nodata) <= HUGE:
        gaps = gaps | (values == nodata)
    if not gaps.any():
        return values
    return np.where(gaps, np.nan, values.astype(np.promote_types(values.dtype, np.float32)))


def _on_a_ground(values: Values, alpha: Values) -> Values:
    """The ground is white, or black for a drawing that would not show on white."""
    white = np.iinfo(values.dtype).max
    shown = values * alpha + white * (1 - alpha)
    if shown.min() > 0.9 * white and alpha.max() > 0:
        shown = values * alpha
    return np.asarray(shown.round(), values.dtype)


def _eight_bits(values: Values, found: Decoded, pixels: Pixels) -> NDArray[np.uint8]:
    """White is at the depth that the file declares, or else at 65,535, or at 1 for floats."""
    usual = 1.0 if values.dtype.kind == "f" else float(np.iinfo(np.uint16).max)
    values = _with_gaps(values, found.nodata).astype(np.float64)
    if pixels.kind == "photos":
        black, white = _earlier_range(values[~np.isnan(values)], usual)
    else:
        black, white = 0, found.white or usual
        if ((values < black) | (values > white)).mean() > MOST_CLIPPED:
            raise BadImage(f"it has values beyond 0 to {white:g}, unlike a photo. Pass data.range")
    shown = np.nan_to_num((values - black) / ((white - black) or 1)).clip(0, 1)
    return np.asarray((255 * shown).round(), np.uint8)


def _earlier_range(known: Values, usual: float) -> tuple[float, float]:
    """An earlier release gave an image its own range, unless it spanned a quarter of the usual."""
    black, white = (known.min(), known.max()) if known.size else (0, 0)
    is_usual = black >= 0 and white <= usual and (white == black or white - black >= usual / 4)
    return (0, usual) if is_usual else (black, white)


def _row(found: Decoded, pixels: Pixels) -> Values:
    values = found.values
    if not found.is_array and pixels.channel_axis != "last":
        values = np.moveaxis(values, -1, 0)
    values, axis = np.atleast_1d(values), channel_axis(pixels)
    stored = values.shape
    if pixels.channels and stored[axis] == pixels.bands:
        values = values.take(pixels.channels, axis)
    if pixels.shape and (values.shape != pixels.shape or stored[axis] != pixels.bands):
        raise BadImage(f"it is shaped {stored}, and the run takes {pixels}")
    nodata = found.nodata if pixels.nodata is None else pixels.nodata
    return _on_its_own_range(_with_gaps(values, nodata), pixels)


def _on_its_own_range(values: Values, pixels: Pixels) -> Values:
    if not pixels.per_image:
        return values
    channels = np.moveaxis(values, channel_axis(pixels), 0).reshape(pixels.count, -1)
    black, white = along_channels(np.array([*map(range_of, channels)]).T, values, pixels)
    return np.asarray((values - black) / (white - black), np.float32)
