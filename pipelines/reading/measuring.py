"""Measuring what a source's images are like, on a sample that depends on nothing but the source."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.config import DataConfig, ViewsConfig, asked_of
from pipelines.decoding import conversion, decoders
from pipelines.decoding.decoded import Decoded, Values
from pipelines.decoding.images import BadImage
from pipelines.formats.conventions import axes
from pipelines.pixels import ChannelAxis, Pixels
from pipelines.plan import shuffled
from pipelines.reading.outliers import USUAL_FILLS, Sampled
from pipelines.stores.interface import Source

IMAGES_FOR_THE_KIND, IMAGES_FOR_STATISTICS = 32, 256
MOST_BYTES, MOST_CHUNKS = 2**30, 32
"""The sample ends early once it has read so much."""

MOST_VALUES = 2**23
FAINT = 0.05
"""An image is faint if it spans less than this share of the range."""

_FAINT = (
    f"span under {FAINT:.0%} of the range, and look blank. If the images are on different scales, "
    "pass data.range=each"
)
_PHOTO = Decoded(np.zeros((1, 1, 3), np.uint8))


class NothingToMeasure(InputError):
    """Every image of the sample is bad."""


class UnknownRange(InputError):
    """Nothing tells whether the images share one scale."""


def needs_values(data: DataConfig) -> bool:
    return bool(data.channels or data.range) or data.nodata is not None


def measure(source: Source, data: DataConfig, views: ViewsConfig) -> Pixels:
    pixels = replace(kind_of(source, data, views), asked=asked_of(data, views))
    if views.kind == "foveated" and not pixels.are_photos:
        if needs_values(data) or pixels.bands not in (1, 3):
            raise InputError(f"views.kind=foveated takes only 8-bit photos, and not {pixels}.")
        pixels = Pixels(asked=pixels.asked)
    if beyond := [band for band in pixels.channels if band >= pixels.bands]:
        raise InputError(
            f"data.channels has {beyond[0]}, but the images have {pixels.bands} bands, which "
            "count from 0."
        )
    count = pixels.count
    given = {key: getattr(views, key) for key in ("mean", "std")}
    automatic = [
        key for key in given if given[key] == "auto" or (pixels.kind == "values" and not given[key])
    ]
    given = {key: _for_each(f"views.{key}", given[key], count) for key in given.keys() - automatic}
    pixels = replace(
        pixels, range=_for_each("data.range", data.pairs, count), clips=bool(data.pairs)
    )
    if pixels.dtype == "uint8" and pixels.bands == 3 and pixels.kind != "rows" and not data.range:
        pixels = replace(pixels, range=((0.0, 255.0),) * count)
    finds_range = data.range == "auto" or (pixels.kind == "values" and not pixels.range)
    is_unbounded = not (pixels.are_photos or pixels.clips)
    needs_sample = finds_range or automatic or (is_unbounded and pixels.kind == "rows")
    sample = _values(source, pixels) if needs_sample else Sampled([], [])
    if sample.values and data.nodata is None and (fill := sample.fill_value()) is not None:
        sample = _values(source, pixels := replace(pixels, nodata=fill))
    images = sample.without_strays() if sample.values else []
    if finds_range and not data.range and _differ_in_scale(images, pixels):
        raise UnknownRange(
            "a few images span so much more than the others that those would look blank.\n"
            "Set data.range to each if the images are on different scales, or to auto if not."
        )
    if data.range == "each":
        pixels = replace(pixels, per_image=True, range=((0.0, 1.0),) * count)
        images = (sample := _values(source, pixels)).values
    elif finds_range:
        pixels = replace(pixels, range=tuple(map(conversion.range_of, np.hstack(images))))
    if is_unbounded:
        limits = sample.limits(pixels.range) if pixels.range else sample.limits_of_rows()
        pixels = replace(pixels, limits=limits)
    if automatic:
        statistics = _statistics(np.hstack(images), pixels)
        pixels = replace(pixels, **{key: statistics[key] for key in automatic})
    return replace(pixels, range=()) if pixels.are_photos else replace(pixels, **given)


def warnings_about(source: Source, pixels: Pixels) -> list[str]:
    """Return what a user should know about how the sample's images are read."""
    remarks: Counter[str | None] = Counter()
    for found in _sample(source, pixels, IMAGES_FOR_THE_KIND, skips_photos=pixels.are_photos):
        try:
            remarks[remark_on(*conversion.converted(found, pixels), pixels)] += 1
        except BadImage:
            remarks[None] += 1
    total = remarks.total()
    if remarks[_FAINT] < total / 4:  # Open sea or an empty well is blank, and rightly so.
        del remarks[_FAINT]
    said = [f"{count} of {total} sampled images {it}." for it, count in remarks.items() if it]
    return said * (pixels.kind != "photos-1") + doubts_about(pixels)


def remark_on(values: Values, remark: str | None, pixels: Pixels) -> str | None:
    """Return the conversion's remark, or else one on an image that the range leaves faint."""
    if remark or pixels.kind != "values":
        return remark
    step = max(1, min(values.shape[:2]) // 128)
    shown = conversion.scaled(values[::step, ::step], pixels)
    return _FAINT if np.ptp(shown, (0, 1)).max() < FAINT else None


def doubts_about(pixels: Pixels) -> list[str]:
    if pixels.nodata is not None and '"nodata"' not in str(pixels.asked):
        return [f"{pixels.nodata:g} lies far from all other values, and counts as no data."]
    blacks = {black for black, _ in pixels.range}
    return [
        f"{value} counts as a value. If it means no data, pass data.nodata={value}."
        for value in USUAL_FILLS
        if value in blacks and not pixels.clips
    ]


def kind_of(source: Source, data: DataConfig, views: ViewsConfig) -> Pixels:
    """Most of the sample decides."""
    rows = views.kind == "none"
    plain = Pixels(kind="rows", channels=(), channel_axis=data.channel_axis, nodata=data.nodata)
    seen: Counter[Pixels] = Counter()
    declared = source.layout.channel_axis if source.layout else "auto"
    axis = data.choices.channel_axis if declared == "auto" else declared
    problem, questions = None, []
    # A deep photo keeps its bits only if its values are asked for.
    wanted = Pixels(dtype="uint16" if data.range else "uint8", channel_axis=axis)
    for found in _sample(source, wanted, IMAGES_FOR_THE_KIND, skips_photos=not rows):
        try:
            seen[_of_a_row(found, plain) if rows else _of_an_image(found, data, axis)] += 1
        except BadImage as bad:
            problem = bad
        except axes.UnknownAxes as question:
            questions.append(question)
    if len(questions) > seen.total():
        raise questions[0]
    if not seen:
        raise NothingToMeasure(f"nearly all the images are bad, such as the first: {problem}.")
    by_bands = Counter((each.kind, each.bands) for each in seen.elements())
    pixels = max(seen, key=lambda each: (by_bands[each.kind, each.bands], seen[each]))
    if rows and data.channels:
        shape = list(pixels.shape)
        shape[conversion.channel_axis(pixels)] = len(data.channels)
        return replace(pixels, channels=data.channels, shape=tuple(shape))
    return pixels


def _of_a_row(found: Decoded, plain: Pixels) -> Pixels:
    shape = conversion.converted(found, plain)[0].shape
    bands = shape[conversion.channel_axis(plain)]
    return replace(plain, dtype=found.values.dtype.name, shape=shape, bands=bands)


def _axis_of(found: Decoded, axis: ChannelAxis) -> ChannelAxis:
    """Return where an image has its bands. `axis` is what the key or the layout says."""
    shape = found.values.shape
    if axis != "auto" or not found.is_array or len(shape) < 3 or math.prod(shape[:-3]) > 1:
        return axis
    if not (letters := axes.of_one_image(shape[-3:])):
        raise axes.UnknownAxes("an image", shape)
    return "first" if letters == "cyx" else "last"


def _of_an_image(found: Decoded, data: DataConfig, given: ChannelAxis) -> Pixels:
    axis = _axis_of(found, given)
    values = conversion.bands_last(found, Pixels(bands=0, channel_axis=axis))
    bands = values.shape[2]
    bands -= found.has_alpha and bands - 1 not in data.channels
    if values.dtype == np.uint8 and bands in (1, 3):
        bands = 3
        if not needs_values(data):
            return Pixels(channel_axis=given)
    return Pixels(
        kind="values",
        dtype=values.dtype.name,
        bands=bands,
        channel_axis=axis,
        channels=data.channels or tuple(range(bands)),
        nodata=data.nodata,
    )


def _sample(
    source: Source, pixels: Pixels, count: int, *, skips_photos: bool = False
) -> Iterator[Decoded]:
    """With `skips_photos`, a plain photo is not decoded, and a stand-in shows its kind."""
    order = shuffled(0, 0, len(source))
    if source.chunks and source.chunks.lanes:
        chunks = np.searchsorted(source.chunks.starts, order, "right")
        order = order[np.isin(chunks, chunks[: min(MOST_CHUNKS, 2 * source.chunks.lanes)])]
    good, size, first_bad = 0, 0, ""
    for index in order[:IMAGES_FOR_STATISTICS].tolist():
        heartbeat.beat(f"{heartbeat.STARTING}: measuring the images", alone=True)
        (content,) = source.fetch([index])
        try:
            if isinstance(content, BadImage):
                raise content
            is_skipped = skips_photos and isinstance(content, bytes) and decoders.is_plain(content)
            found = _PHOTO if is_skipped else decoders.decode(content, pixels)
        except BadImage as bad:
            first_bad = first_bad or f"{source.name(index)}: {bad}"
            continue
        yield found
        good, size = good + 1, size + (len(content) if is_skipped else found.values.nbytes)
        if good == count or size > MOST_BYTES:
            return
    if not good:
        raise NothingToMeasure(f"nearly all the images are bad, such as {first_bad}.")


def _values(source: Source, pixels: Pixels) -> Sampled:
    channels = pixels.count
    count = int(np.clip(MOST_VALUES // (IMAGES_FOR_STATISTICS * channels), 16, 4096))
    # Steps of the golden ratio cover an image evenly, and fall in with no pattern that it has.
    spread = np.arange(count) * (5**0.5 - 1) / 2 % 1
    sample = Sampled([], [])
    for found in _sample(source, pixels, IMAGES_FOR_STATISTICS):
        if found.values.dtype == np.uint8 and pixels.dtype != "uint8" and pixels.kind == "values":
            continue  # Its values are on another scale.
        try:
            values, _ = conversion.converted(found, pixels)
        except BadImage:
            continue
        flat = np.moveaxis(values, conversion.channel_axis(pixels), 0).reshape(channels, -1)
        chosen = (spread * flat.shape[1]).astype(int) if flat.shape[1] > count else slice(None)
        sample.values.append(flat[:, chosen].astype(np.float64))
        sample.extremes.append(np.array([np.fmin.reduce(flat, 1), np.fmax.reduce(flat, 1)], float))
    return sample


def _differ_in_scale(images: list[Values], pixels: Pixels) -> bool:
    """Whether a few images span so much more than the rest that those would be faint.

    With several bands, a range for each image would lose how they compare, so that is not offered.
    """
    if pixels.kind != "values" or pixels.count > 1:
        return False
    spans = [np.ptp(conversion.range_of(image[0])) for image in images]
    whole = np.ptp(conversion.range_of(np.hstack(images)[0]))
    return bool(np.median(spans) < FAINT * min(whole, max(spans)))


def _statistics(values: Values, pixels: Pixels) -> dict[str, Any]:
    means, stds = [], []
    values = values.clip(*np.array(pixels.limits).T[..., None]) if pixels.limits else values
    for channel, (black, white) in zip(values, pixels.range or [(0, 1)] * len(values), strict=True):
        known = (channel[~np.isnan(channel)] - black) / (white - black)
        known = known.clip(0, 1) if pixels.clips else known
        means.append(float(known.mean()) if known.size else 0.0)
        stds.append(float(known.std()) if known.size and np.ptp(known) else 1.0)
    return {"mean": tuple(means), "std": tuple(stds)}


def _for_each(key: str, given: tuple[Any, ...], channels: int) -> tuple[Any, ...]:
    if len(given) not in (0, 1, channels):
        raise InputError(
            f"{key} has {len(given)} values, but must have one, or one for each of the "
            f"{channels} channels."
        )
    return given * channels if len(given) == 1 else given
