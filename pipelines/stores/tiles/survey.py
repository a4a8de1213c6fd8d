"""Which tiles of a file have content, and their labels. It is found once a file, and cached."""

import json
import math
import os
import random
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.storage import cache, files
from hpc.storage.single_writer import find_or_make
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.stores.tiles import content
from pipelines.stores.tiles.files import forget, opened
from pipelines.stores.tiles.raster import Raster
from pipelines.stores.tiles.scene import Grid, Scene

RULES_VERSION = 1
"""Raise this when the same file would give other tiles, so that cached surveys are not used."""

STEPS = 4
"""Content is measured for a tile at every quarter of a tile's side."""

EMPTY, UNLABELLED = -2, -1
MOST_VALUES, MOST_CLASSES, AT_ONCE = 2**23, 256, 4
BLOCK = 64
"""The small picture is read in squares of so many steps. Damage spoils only one of them."""


@dataclass
class Survey:
    """The arrays have a value for each cell of each grid, in order."""

    grids: list[Grid] = field(default_factory=list)
    labels: NDArray[np.int16] = field(default_factory=lambda: np.empty(0, "<i2"))
    """A number in `classes`, or UNLABELLED, or EMPTY for a cell that is left out."""

    shifts: NDArray[np.uint16] = field(default_factory=lambda: np.empty(0, "<u2"))
    """A training tile may lie up to half a side from its cell. Each bit stands for one of the 4 by
    4 squares of those places, and says whether a tile anywhere in it has content and that label."""

    classes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why the file can't be read."""

    def as_bytes(self) -> bytes:
        heading = json.dumps([self.grids, self.classes, self.remarks, self.problem]).encode()
        return zlib.compress(heading + b"\n" + self.labels.tobytes() + self.shifts.tobytes())

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Survey":
        heading, _, arrays = zlib.decompress(stored).partition(b"\n")
        (grids, *words), half = json.loads(heading), len(arrays) // 2
        labels, shifts = np.frombuffer(arrays[:half], "<i2"), np.frombuffer(arrays[half:], "<u2")
        return cls([Grid(*each) for each in grids], labels, shifts, *words)


def share_the_work(scenes: Sequence[Scene]) -> None:
    """Fill the cache. Processes that do so at once each take other files, in an order by chance."""
    for _ in of_all(random.SystemRandom().sample(scenes, len(scenes))):
        pass


def of_all(scenes: Sequence[Scene]) -> Iterator[bytes]:
    forget()
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        yield from pool.map(_cached, scenes)
    finally:
        pool.shutdown(cancel_futures=True)


def _cached(scene: Scene) -> bytes:
    def find() -> bytes | None:
        return file.read_bytes() if file.exists() else None

    def make() -> bytes:
        with files.replacing(file) as output:
            output.write(made := _made(scene).as_bytes())
        return made

    try:
        stamps = [os.stat(x).st_ctime_ns for x in (*scene.paths, scene.mask) if x]  # noqa: PTH116
        for path in scene.paths:
            if Path(path).is_file():
                Path(path).open("rb").close()
    except (FileNotFoundError, PermissionError) as error:
        return Survey(problem=f"{error.filename}: {error.strerror}").as_bytes()
    file = cache.folder() / "tiles" / cache.key(RULES_VERSION, scene, stamps)
    try:
        return find_or_make(file, find, make)
    except OSError:  # The index says so if the cache can't be written.
        return _made(scene).as_bytes()


def _made(scene: Scene) -> Survey:
    survey = Survey()
    try:
        survey.grids = scene.tried(scene.grids)
        cells = [_cells(scene, plane, survey) for plane in range(len(survey.grids))]
    except BadImage as bad:
        return Survey(problem=str(bad))
    survey.labels = np.concatenate([survey.labels, *(x.ravel() for x, _ in cells)], dtype="<i2")
    survey.shifts = np.concatenate([survey.shifts, *(x.ravel() for _, x in cells)], dtype="<u2")
    survey.remarks = [*dict.fromkeys(survey.remarks)]
    return survey


def _cells(scene: Scene, plane: int, survey: Survey) -> tuple[Values, Values]:
    """Return the labels and the shifts of one grid."""
    grid = survey.grids[plane]
    rows, columns = grid.shape()
    shifts = np.zeros((rows, columns), np.uint16)
    if not shifts.size:
        return shifts.astype(np.int16), shifts
    least = scene.tiling.min_content
    shares = _content(scene, plane, survey) if least else np.ones(grid.shape(STEPS), np.float32)
    found = _labels(scene, plane, survey) if scene.mask else UNLABELLED
    # These are the labels of a tile whose corner is at each step.
    at_steps = np.where(_in_tiles(shares) >= least - 1e-6, found, EMPTY).astype(np.int16)
    around = np.pad(at_steps, STEPS // 2, constant_values=EMPTY)
    labels = at_steps[::STEPS, ::STEPS][:rows, :columns]

    def is_alike(down: int, across: int) -> content.Flags:
        return np.asarray(around[down::STEPS, across::STEPS][:rows, :columns] == labels)

    for bit in range(STEPS**2):
        y, x = divmod(bit, STEPS)
        fits = is_alike(y, x) & is_alike(y, x + 1) & is_alike(y + 1, x) & is_alike(y + 1, x + 1)
        shifts |= (fits & (labels != EMPTY)).astype(np.uint16) << bit
    return labels, shifts


def _in_tiles(steps: Values) -> Values:
    """Return the mean over a tile whose corner is at each step."""
    for _ in range(2):
        steps = np.lib.stride_tricks.sliding_window_view(steps, STEPS, 0).sum(2).T
    return steps / STEPS**2


def _content(scene: Scene, plane: int, survey: Survey) -> Values:
    """Return the share of each step's square that is content."""
    grid, rasters = survey.grids[plane], scene.planes()[plane]
    survey.remarks += filter(None, (each.remark for each in rasters))
    corners = scene.tried(lambda: [x.levels[-1].read(slice(0, 1), slice(0, 1)) for x in rasters])
    bands = sum(each.shape[2] - x.has_alpha for each, x in zip(corners, rasters, strict=True))
    rows, columns = grid.shape(STEPS)
    fine = next((n for n in (4, 2) if rows * columns * bands * n * n <= MOST_VALUES), 1)
    picture = np.full((rows * fine, columns * fine, bands), np.nan, np.float32)

    def block(y: int, x: int, height: int, width: int) -> Values:
        box = grid.box(*(each / STEPS for each in (y, x, height, width)))
        return np.dstack(
            [r.with_gaps(box, (height * fine, width * fine)) for r in scene.planes()[plane]]
        )

    for y in range(0, rows, BLOCK):
        for x in range(0, columns, BLOCK):
            heartbeat.beat(f"{heartbeat.STARTING}: finding the tiles with content", alone=True)
            try:
                read = scene.tried(
                    partial(block, y, x, min(BLOCK, rows - y), min(BLOCK, columns - x))
                )
                picture[y * fine :, x * fine :][: read.shape[0], : read.shape[1]] = read
            except BadImage:
                if max(rows, columns) <= BLOCK:
                    raise
                survey.remarks.append("files have damaged regions, which are left out")
    is_rgb = bands == 3 and corners[0].dtype == np.uint8
    found = content.in_picture(picture, is_scene=rasters[0].is_scene, is_rgb=is_rgb, reach=fine)
    return np.asarray(found.reshape(rows, fine, columns, fine).mean((1, 3), np.float32))


def _labels(scene: Scene, plane: int, survey: Survey) -> Values:
    """Return the mask's most frequent value in a tile whose corner is at each step."""
    grid, name = survey.grids[plane], scene.mask
    mask = scene.tried(partial(mask_of, scene, plane))
    if not math.isclose(mask.size[0] / mask.size[1], grid.height / grid.width, rel_tol=0.02):
        raise InputError(
            f"{name} is {mask.size[1]} by {mask.size[0]}, and so does not cover {scene.paths[0]}, "
            f"which is {grid.width} by {grid.height}."
        )
    rows, columns = grid.shape(STEPS)
    box = grid.box(0, 0, rows / STEPS, columns / STEPS)
    values = scene.tried(lambda: mask.with_gaps(box, (rows, columns), blends=False))
    numbers = values @ np.array([2**16, 2**8, 1.0]) if values.shape[2] == 3 else values[..., 0]
    kinds = np.unique(numbers[~np.isnan(numbers)])
    if len(kinds) > MOST_CLASSES:
        raise InputError(f"{name} has over {MOST_CLASSES} values, so it is no mask of classes.")
    best = _in_tiles(np.isnan(numbers).astype(np.float32))
    found = np.full(best.shape, UNLABELLED, np.int16)
    for kind in kinds.tolist():
        text = f"#{int(kind):06x}" if values.shape[2] == 3 else f"{kind:g}"
        survey.classes += [text] * (text not in survey.classes)
        share = _in_tiles((numbers == kind).astype(np.float32))
        found[share > best], best = survey.classes.index(text), np.maximum(share, best)
    return found


def mask_of(scene: Scene, plane: int) -> Raster:
    """A mask is a file of its own, or an array in the image's file. One serves all planes."""
    assert scene.mask
    inside = scene.choices.masks[0] if scene.mask == scene.paths[0] else None
    tiling = scene.tiling._replace(nodata=None)
    found = opened(scene.mask, scene.choices._replace(images=inside, axes=None, tiling=tiling))
    return found[plane if found[1:] else 0]
