"""Pictures for people: of a source's images, and of the views that a model sees."""

import math

import numpy as np
import torch
from PIL import Image, ImageOps

from pipelines.config import ViewsConfig
from pipelines.loader import Loader
from pipelines.plan import Plan
from pipelines.reading import images
from pipelines.reading.images import BadImage
from pipelines.reading.sources import Source
from pipelines.rendering import views

TILE, GAP, TILES_ACROSS = 112, 4, 12
MOST_VIEWS = 2


def thumbnail(source: Source, index: int, side: int = TILE) -> Image.Image:
    """Return the whole image in a square. A bad one is grey."""
    try:
        image = images.picture(source.read(index))
    except BadImage:
        return Image.new("RGB", (side, side), "gray")
    return ImageOps.pad(image, (side, side), _resampling(max(image.size), side), color="white")


def sheet(loader: Loader, plan: Plan, count: int) -> Image.Image:
    """Show the first images of the first batch, each followed by views of each group."""
    batch = next(loader.training(plan, [0], 0, max(1, plan.batch_size // count)))
    groups = [[thumbnail(loader.source, index)] for index in batch.indices[:count].tolist()]
    for rows in (batch.views, *batch.groups.values()):
        of_images = rows.cpu().unflatten(0, (len(batch.indices), -1))[:, :MOST_VIEWS]
        for tiles, own in zip(groups, of_images, strict=False):
            tiles += [
                _tile(view, loader.config) for view in own.unflatten(1, (-1, 3)).flatten(0, 1)
            ]
    across = min(len(groups), max(1, TILES_ACROSS // len(groups[0])))
    width, height = len(groups[0]) * (TILE + GAP) + 4 * GAP, TILE + 3 * GAP
    size = (across * width - 5 * GAP, math.ceil(len(groups) / across) * height - 3 * GAP)
    page = Image.new("RGB", size, "white")
    for number, group in enumerate(groups):
        row, column = divmod(number, across)
        for place, tile in enumerate(group):
            page.paste(tile, (column * width + place * (TILE + GAP), row * height))
    return page


def _tile(view: torch.Tensor, config: ViewsConfig) -> Image.Image:
    mean, std = views.statistics(config)
    pixels = view.permute(1, 2, 0).numpy() * std + mean
    image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    return image.resize((TILE, TILE), _resampling(image.width, TILE))


def _resampling(before: int, after: int) -> Image.Resampling:
    """A small image keeps its pixels, so that it does not look blurred."""
    return Image.Resampling.NEAREST if 2 * before <= after else Image.Resampling.BICUBIC
