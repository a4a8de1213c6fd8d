"""Pictures for people: of a source's images, and of the views that a model sees."""

import contextlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from pipelines.config import ViewsConfig
from pipelines.decoding import conversion, images
from pipelines.decoding.decoded import Decoded
from pipelines.decoding.images import BadImage
from pipelines.loader import Loader
from pipelines.pixels import Pixels
from pipelines.plan import Plan
from pipelines.rendering import views
from pipelines.stores.interface import Source
from pipelines.stores.tiles.raster import Box
from pipelines.stores.tiles.source import Tiles

TILE, GAP, TILES_ACROSS = 112, 4, 12
MOST_VIEWS, MOST_MAPS, LEAST_OUTLINED = 2, 4, 5
MOST_TILES = 5
"""How many tiles one view may take. Each shows three channels, as red, green and blue."""


def thumbnail(source: Source, index: int, side: int, pixels: Pixels) -> Image.Image:
    """Return the whole image in a square, with its first three channels. A bad one is grey."""
    try:
        sample = source.read(index, pixels)
        if pixels.are_photos:
            image = images.picture(sample)
        else:
            image = _pictures(conversion.scaled(sample.data, pixels), pixels)[0]
    except BadImage:
        return Image.new("RGB", (side, side), "gray")
    return ImageOps.pad(image, (side, side), _resampling(max(image.size), side), color="white")


def sheet(loader: Loader, plan: Plan, count: int) -> Image.Image:
    """Show the first images of the first batch, each followed by views of each group."""
    batch = next(loader.training(plan, [0], 0, max(1, plan.batch_size // count)))
    shown, pixels = batch.indices[:count].tolist(), loader.config.pixels
    source = loader.source.in_training(plan, 0)
    groups = [[thumbnail(source, index, TILE, pixels)] for index in shown]
    for rows in (batch.views, *batch.groups.values()):
        of_images = rows.detach().cpu().unflatten(0, (len(batch.indices), -1))[:, :MOST_VIEWS]
        for tiles, own in zip(groups, of_images, strict=False):
            tiles += [tile for view in own for tile in _tiles(view, loader.config)]
    across = min(len(groups), max(1, TILES_ACROSS // len(groups[0])))
    width, height = len(groups[0]) * (TILE + GAP) + 4 * GAP, TILE + 3 * GAP
    size = (across * width - 5 * GAP, math.ceil(len(groups) / across) * height - 3 * GAP)
    page = Image.new("RGB", size, "white")
    for number, group in enumerate(groups):
        row, column = divmod(number, across)
        for place, tile in enumerate(group):
            page.paste(tile, (column * width + place * (TILE + GAP), row * height))
    return page


def with_tile_maps(page: Image.Image, source: Tiles, pixels: Pixels) -> Image.Image:
    """Draw a few of the files above a sheet, two in a row."""
    width, maps = (page.width - GAP) // 2, []
    for number in np.unique(np.linspace(0, len(source.chosen) - 1, MOST_MAPS, dtype=int)).tolist():
        with contextlib.suppress(BadImage):
            maps.append(_tile_map(source.in_full(slice(number, number + 1)), pixels, width))
    height = max((each.height for each in maps), default=0) + GAP
    whole = Image.new("RGB", (page.width, page.height + math.ceil(len(maps) / 2) * height), "white")
    for number, each in enumerate(maps):
        whole.paste(each, (number % 2 * (width + GAP), number // 2 * height))
    whole.paste(page, (0, whole.height - page.height))
    return whole


def _tile_map(one: Tiles, pixels: Pixels, side: int) -> Image.Image:
    """Draw one file, with its tiles outlined and all the rest dimmed."""
    first = one.cell(0)
    scene, grid = one.scene(first.file), first.grid
    height, width = (max(1, round(side * n / max(grid[:2]))) for n in grid[:2])
    small = scene.tried(partial(scene.values, first.plane, Box(0, 0, 1, 1), (height, width)))
    values, _ = conversion.converted(Decoded(small), pixels)
    scaled = values / 255 if pixels.are_photos else conversion.scaled(values, pixels)
    picture = _pictures(scaled, pixels)[0]
    drawn = Image.blend(picture, Image.new("RGB", picture.size, "gray"), 0.6)
    pen = ImageDraw.Draw(drawn)
    for cell in (x for x in map(one.cell, range(len(one))) if x.plane == first.plane):
        top, left, bottom, right = grid.box(cell.row, cell.column)
        edges = (
            round(left * width),
            round(top * height),
            round(right * width),
            round(bottom * height),
        )
        drawn.paste(picture.crop(edges), edges[:2])
        if edges[2] - edges[0] >= LEAST_OUTLINED:
            pen.rectangle(edges, outline="green")
    pen.text((4, 2), Path(scene.paths[0]).name, "white", stroke_width=2, stroke_fill="black")
    return drawn


def legend(pixels: Pixels) -> str:
    """Say what the tiles of a view show, unless that is plain."""
    if pixels.kind == "rows":
        return "A row is drawn as its first planes, each from its lowest value to its highest."
    if pixels.count in (1, 3):
        return ""
    tiles = (", ".join(str(pixels.channels[at]) for at in own) for own in _triples(pixels.count))
    return f"A view's tiles show these bands as red, green and blue: {'; '.join(tiles)}."


def _tiles(view: torch.Tensor, config: ViewsConfig) -> list[Image.Image]:
    if config.kind == "none":
        found = _pictures(view.numpy(), config.pixels)
    else:
        mean, std = (np.resize(each, len(view)) / 255 for each in views.statistics(config))
        values = view.permute(1, 2, 0).numpy() * std + mean
        most = len(config.windows) if config.kind == "foveated" else MOST_TILES
        found = _pictures(values, config.pixels, most)
    return [image.resize((TILE, TILE), _resampling(image.width, TILE)) for image in found]


def _pictures(values: NDArray[Any], pixels: Pixels, most: int = MOST_TILES) -> list[Image.Image]:
    """`values` is a row, or else (height, width, channels) with black at 0 and white at 1."""
    if pixels.kind == "rows":
        if values.ndim > 2:
            values = np.moveaxis(values, conversion.channel_axis(pixels), 0)
        planes = np.atleast_2d(values).reshape(-1, *np.atleast_2d(values).shape[-2:])
        parts = [(each - each.min()) / (np.ptp(each) or 1) for each in planes[:most]]
    elif values.shape[2] == 1:
        parts = [values[..., 0]]
    else:
        parts = [values[..., own] for own in _triples(values.shape[2], most)]
    eight_bits = ((255 * part).round().clip(0, 255).astype(np.uint8) for part in parts)
    return [Image.fromarray(part).convert("RGB") for part in eight_bits]


def _triples(channels: int, most: int = MOST_TILES) -> list[list[int]]:
    """Spread the tiles over the channels. The last is repeated to fill its tile."""
    chosen = np.linspace(0, channels - 1, min(channels, 3 * most)).round().astype(int).tolist()
    chosen += chosen[-1:] * (-len(chosen) % 3)
    return [chosen[at : at + 3] for at in range(0, len(chosen), 3)]


def _resampling(before: int, after: int) -> Image.Resampling:
    """A small image keeps its pixels, so that it does not look blurred."""
    return Image.Resampling.NEAREST if 2 * before <= after else Image.Resampling.BICUBIC
