"""Choosing each view's crop, colours, blur and flip. The backends only apply these choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipelines.config import Chance, ViewsConfig

Floats = NDArray[np.float64]

CROP_TRIES = 10
CROP_ASPECT = (3 / 4, 4 / 3)
BLUR_SIGMA = (0.1, 2.0)
LUMA = np.array([0.299, 0.587, 0.114])

MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)
"""ImageNet's statistics on a scale of 255, which torchvision's models expect."""

_DRAWS = {"area": CROP_TRIES, "aspect": CROP_TRIES, "place": 2, "amounts": 4, "order": 4}
_DRAWS |= {"flip": 1, "jitter": 1, "gray": 1, "blur": 1, "sigma": 1, "solarize": 1}
"""A number is hashed from its position, so new ones go last. Stored runs then keep their views."""

DRAWS_PER_VIEW = sum(_DRAWS.values())


@dataclass(frozen=True)
class Views:
    """How to render a batch. Each array starts with the axes (image, view)."""

    box: NDArray[np.float32]
    """Top, left, bottom and right of the crop, in pixels."""

    color: NDArray[np.float32]
    """A 3x3 matrix that multiplies each RGB pixel."""

    lift: NDArray[np.float32]
    """Its dot product with the crop's mean colour is then added to every channel."""

    blur_sigma: NDArray[np.float32]
    blur_window: NDArray[np.int32]
    """The blur's width in pixels: odd, and 1 for no blur."""

    flip: NDArray[np.int32]
    solarize: NDArray[np.int32]
    """Whether each value above half the range is inverted, after the blur."""

    def part(self, views: slice) -> "Views":
        return Views(**{name: array[:, views] for name, array in vars(self).items()})

    @staticmethod
    def joined(groups: Sequence["Views"]) -> "Views":
        columns = zip(*(vars(group).values() for group in groups), strict=True)
        return Views(*(np.concatenate(column, axis=1) for column in columns))


def statistics(config: ViewsConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and standard deviation, on a scale of 255."""
    mean, std = (
        tuple(round(255 * value, 6) for value in (measured or (_numbers(given) * 3)[:3]))
        for measured, given in ((config.pixels.mean, config.mean), (config.pixels.std, config.std))
    )
    return mean or MEAN, std or STD


def _numbers(given: str | tuple[float, ...]) -> tuple[float, ...]:
    return () if isinstance(given, str) else given


def random_views(config: ViewsConfig, sizes: NDArray[np.int64], uniforms: Floats) -> Views:
    """`sizes` holds each image's height and width, and `uniforms` is (images, views, draws)."""
    parts = np.split(uniforms, np.cumsum(list(_DRAWS.values()))[:-1], axis=-1)
    draw = dict(zip(_DRAWS, parts, strict=True))

    def happens(name: str, probability: Chance) -> NDArray[np.bool_]:
        return draw[name][..., 0] < np.array(probability)

    strength = config.color_strength * happens("jitter", config.color_probability)[..., None]
    change, turn = np.split(np.array(config.color_jitter) * strength, [3], axis=-1)
    factors = _between(np.maximum(0, 1 - change), 1 + change, draw["amounts"][..., :3])
    hue = _between(-turn, turn, draw["amounts"][..., 3:])
    color, lift = jitter(np.concatenate([factors, hue], -1), np.argsort(draw["order"], -1))
    gray = happens("gray", config.gray_probability)[..., None, None]

    # The reference's kernel is a tenth of the side. Beyond three sigmas it only costs time.
    sigma = _between(*BLUR_SIGMA, draw["sigma"][..., 0])
    radius = np.minimum(np.ceil(3 * sigma), max(1, config.size // 20))
    radius *= happens("blur", config.blur_probability)

    area = _between(*config.crop_area, draw["area"])
    narrowest, widest = np.log(CROP_ASPECT)
    aspect = np.exp(_between(narrowest, widest, draw["aspect"]))
    return Views(
        box=_crop(sizes, area, aspect, draw["place"]).astype(np.float32),
        color=np.where(gray, _TO_GRAY @ color, color).astype(np.float32),
        lift=lift.astype(np.float32),
        blur_sigma=sigma.astype(np.float32),
        blur_window=(2 * radius + 1).astype(np.int32),
        flip=happens("flip", config.flip_probability).astype(np.int32),
        solarize=happens("solarize", config.solarize_probability).astype(np.int32),
    )


def center_views(config: ViewsConfig, sizes: NDArray[np.int64]) -> Views:
    """One plain centre crop of each image, for scoring."""
    crop = config.scored.eval_crop
    side = (
        sizes if crop == "whole" else np.maximum(1, np.round(sizes.min(-1, keepdims=True) * crop))
    )
    corner = np.round((sizes - side) / 2)  # as torchvision does
    shape = (len(sizes), 1)
    return Views(
        box=np.concatenate([corner, corner + side], -1)[:, None].astype(np.float32),
        color=np.tile(np.eye(3, dtype=np.float32), (*shape, 1, 1)),
        lift=np.zeros((*shape, 3), np.float32),
        blur_sigma=np.ones(shape, np.float32),
        blur_window=np.ones(shape, np.int32),
        flip=np.zeros(shape, np.int32),
        solarize=np.zeros(shape, np.int32),
    )


def _between(low: float | Floats, high: float | Floats, uniform: Floats) -> Floats:
    return low + (high - low) * uniform


def _crop(sizes: NDArray[np.int64], area: Floats, aspect: Floats, place: Floats) -> Floats:
    """Return the first candidate crop that fits. If none does, return the largest centre crop with
    an allowed aspect ratio."""
    height, width = sizes[:, 0, None, None], sizes[:, 1, None, None]
    pixels = area * height * width
    tries = np.stack([np.sqrt(pixels / aspect), np.sqrt(pixels * aspect)], -1).round()
    fits = ((tries >= 1) & (tries <= sizes[:, None, None])).all(-1)
    first = np.take_along_axis(tries, fits.argmax(-1)[..., None, None], axis=2)[:, :, 0]

    whole = sizes[:, None]
    in_shape = np.concatenate([width / CROP_ASPECT[0], height * CROP_ASPECT[1]], -1).round()
    found = fits.any(-1, keepdims=True)
    extent = np.where(found, first, np.minimum(whole, in_shape))
    corner = np.where(found, np.floor(place * (whole - extent + 1)), (whole - extent) // 2)
    return np.concatenate([corner, corner + extent], -1)


_IDENTITY = np.eye(3)
_TO_GRAY = np.tile(LUMA, (3, 1))
_ONTO_AXIS = np.full((3, 3), 1 / 3)
_AROUND_AXIS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
_CONTRAST = 1


def jitter(amounts: Floats, order: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Fuse brightness, contrast, saturation and hue, applied in `order`, into (color, lift).

    One pass over the pixels then does all four. It differs from doing them in turn in that it
    clamps once, and that hue turns colours about the grey axis. Hue is in turns.
    """
    brightness, contrast, saturation, hue = np.moveaxis(amounts, -1, 0)[..., None, None]
    cos, sin = np.cos(2 * np.pi * hue), np.sin(2 * np.pi * hue)
    matrices = np.stack(
        [
            brightness * _IDENTITY,
            contrast * _IDENTITY,
            saturation * _IDENTITY + (1 - saturation) * _TO_GRAY,
            cos * _IDENTITY + (1 - cos) * _ONTO_AXIS + sin * _AROUND_AXIS,
        ],
        axis=-3,
    )
    # So far a pixel is color @ pixel + of_mean @ (the crop's mean colour).
    color = np.broadcast_to(_IDENTITY, (*amounts.shape[:-1], 3, 3))
    of_mean = np.zeros_like(color)
    for turn in np.moveaxis(order, -1, 0)[..., None, None]:
        matrix = np.take_along_axis(matrices, turn[..., None], axis=-3)[..., 0, :, :]
        pivot = (turn == _CONTRAST) * (1 - contrast) * (_TO_GRAY @ (color + of_mean))
        color, of_mean = matrix @ color, matrix @ of_mean + pivot
    # Every matrix keeps grey grey, so the three rows of `of_mean` are the same.
    return color, of_mean[..., 0, :]
