"""The files of one large image, and the grid of tiles that lies over it."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from hpc.errors import InputError, Problem
from pipelines.choices import Choices, Tiling
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.stores import storage
from pipelines.stores.arrays.source import first_line
from pipelines.stores.tiles import files
from pipelines.stores.tiles.raster import Box, Raster

MOST_CELLS, MOST_ENLARGED = 2**20, 16

_T = TypeVar("_T")


class Grid(NamedTuple):
    """Sizes are in the image's finest pixels. A strip that is narrower than a tile is left over."""

    height: int
    width: int
    tile_height: float
    tile_width: float

    @classmethod
    def over(cls, raster: Raster, tiling: Tiling, name: str) -> "Grid":
        scales = [1.0, 1.0]
        if tiling.resolution and not raster.pixel:
            raise InputError(
                f"data.tile_resolution is {tiling.resolution:g}, but {name} declares no "
                "resolution.\nLeave that file out, or pass data.tile_resolution=null to take "
                "each file's own pixels."
            )
        if tiling.resolution and raster.pixel:
            scales = [tiling.resolution / each for each in raster.pixel]
            if min(scales) * MOST_ENLARGED < 1:
                raise InputError(
                    f"data.tile_resolution is {tiling.resolution:g}, but a pixel of {name} is "
                    f"{raster.pixel[1]:g}.\nThe unit is microns for a slide, or else the map's."
                )
        grid = cls(*raster.size, *(tiling.size * each for each in scales))
        if math.prod(grid.shape()) > MOST_CELLS:
            raise InputError(
                f"{name} would have {math.prod(grid.shape()):,} tiles, and {MOST_CELLS:,} is the "
                "most.\nRaise data.tile_size or data.tile_resolution."
            )
        return grid

    def shape(self, parts: int = 1) -> tuple[int, int]:
        """Return how many tiles fit down and across, or how many such parts of a tile's side."""
        sides = (self.height / self.tile_height, self.width / self.tile_width)
        rows, columns = (math.floor(parts * each + 1e-9) for each in sides)
        return rows, columns

    def box(self, row: float, column: float, rows: float = 1, columns: float = 1) -> Box:
        down, across = self.tile_height / self.height, self.tile_width / self.width
        return Box(row * down, column * across, (row + rows) * down, (column + columns) * across)

    def corner(self, row: int, column: int) -> tuple[int, int]:
        """Return x and y."""
        return round(column * self.tile_width), round(row * self.tile_height)


class Scene(NamedTuple):
    paths: tuple[str, ...]
    """There are several if each band has a file. They cover the same ground, at any resolution."""

    choices: Choices
    mask: str | None = None

    @property
    def tiling(self) -> Tiling:
        assert self.choices.tiling
        return self.choices.tiling

    def planes(self) -> list[tuple[Raster, ...]]:
        """Return each image of the files, with a raster from each file."""
        return list(zip(*(files.opened(path, self.choices) for path in self.paths), strict=True))

    def grids(self) -> list[Grid]:
        finest = (max(plane, key=lambda raster: raster.size) for plane in self.planes())
        return [Grid.over(raster, self.tiling, self.paths[0]) for raster in finest]

    def values(self, plane: int, box: Box, shape: tuple[int, int]) -> Values:
        bands = [files.opened(x, self.choices)[plane].values(box, shape) for x in self.paths]
        return np.dstack(bands) if bands[1:] else bands[0]

    def tried(self, action: Callable[[], _T]) -> _T:
        """Return what an action on the files gives, or raise BadImage if they are damaged.

        A library's error does not tell damage from failing storage. So after one, this waits until
        the files can be read, and tries once more on new handles.
        """
        try:
            return action()
        except (Problem, MemoryError):
            raise
        except Exception:
            for path in self.paths:
                storage.retried(partial(_read_a_byte, path), path)
            files.forget()
        try:
            return storage.retried(action, self.paths[0])
        except (BadImage, Problem, MemoryError):
            raise
        except Exception as error:  # Each library raises its own kinds.
            raise BadImage(f"it can't be decoded: {first_line(error)}") from None


def _read_a_byte(path: str) -> None:
    with contextlib.suppress(IsADirectoryError), open(path, "rb") as file:  # noqa: PTH123
        file.read(1)
