"""The tiles that have content, as a source."""

import copy
import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.plan import Plan
from pipelines.stores.files import FileSource
from pipelines.stores.interface import Source
from pipelines.stores.labels import in_order
from pipelines.stores.subset import Subset
from pipelines.stores.tiles import listed
from pipelines.stores.tiles.files import KEPT_OPEN
from pipelines.stores.tiles.scene import Grid, Scene
from pipelines.stores.tiles.survey import EMPTY, STEPS, Survey

MOST_SAMPLES = 2**22
"""With more tiles, each sample stands for a few neighbours, and is one of them in each epoch. So a
rank's memory does not grow with the set."""

_turns = threading.Semaphore(32)
"""A read holds several of a file's own tiles, and so fewer run at once than there are readers."""


class Cell(NamedTuple):
    file: int
    plane: int
    grid: Grid
    row: int
    column: int
    shifts: int


class Tiles(Source):
    """A sample is a cell of a fixed grid. In training, its tile lies at random around that cell."""

    encoded = False
    files: FileSource

    def __init__(
        self, files: FileSource, chosen: NDArray[np.int64] | None = None, most: float = MOST_SAMPLES
    ) -> None:
        """`chosen` has the numbers of the files to take, among all that are listed."""
        assert files.layout
        self.files, self.remarks, self.is_medical = files, files.remarks, files.is_medical
        self.layout = replace(files.layout, channel_axis="last")
        self._listed = listed.Listed(files.index)
        counts = self._listed.counts
        self.chosen = np.flatnonzero(counts > 0) if chosen is None else chosen
        self._firsts = np.cumsum([0, *counts[self.chosen]])
        self.tiles = int(self._firsts[-1])
        if not self.tiles:
            said = list(self.remarks.sentences())[:2]
            raise InputError("\n".join([f"{files.index.location} has no tiles.", *said]))
        self._samples = int(min(self.tiles, most))
        self._drawn: tuple[Plan, int] | None = None
        self._survey = lru_cache(KEPT_OPEN)(self._with_cells)
        self._label()

    @property
    def whole_files(self) -> Subset:
        """A source with a sample for each of its files, by which it is divided."""
        return Subset(self.files, self.chosen * self._listed.bands)

    @property
    def file_of_each(self) -> NDArray[np.int64]:
        """Each sample's index in `whole_files`."""
        return np.arange(len(self.chosen)).repeat(np.diff(self._first_samples))

    @property
    def _first_samples(self) -> NDArray[np.int64]:
        return np.asarray(-(-self._firsts * self._samples // self.tiles))

    @property
    def unreadable(self) -> float:
        """The share of the listed files that could not be opened."""
        return float((self._listed.counts < 0).mean())

    def of_files(self, some: Subset) -> "Tiles":
        return Tiles(self.files, some.chosen // self._listed.bands)

    def in_full(self, files: slice = slice(None)) -> "Tiles":
        """Return a sample for every tile of some of its files, however many that makes."""
        return Tiles(self.files, self.chosen[files], math.inf)

    def original(self) -> Source:
        return Tiles(self.files)

    def in_training(self, plan: Plan, step: int) -> Self:
        drawn = copy.copy(self)
        drawn._drawn = plan, step
        return drawn

    def cell(self, index: int, among: float = 0.0) -> Cell:
        """`among` is from 0 to 1, and chooses among the cells that a sample stands for."""
        first, end = (int(at) * self.tiles // self._samples for at in (index, index + 1))
        number = first + int(among * (end - first))
        at = int(np.searchsorted(self._firsts, number, "right")) - 1
        survey, cells, starts = self._survey(file := int(self.chosen[at]))
        cell = int(cells[number - self._firsts[at]])
        plane = int(np.searchsorted(starts, cell, "right")) - 1
        row, column = divmod(cell - int(starts[plane]), (grid := survey.grids[plane]).shape()[1])
        return Cell(file, plane, grid, row, column, int(survey.shifts[cell]))

    def scene(self, file: int) -> Scene:
        return self._listed.scene(file)

    def name(self, index: int) -> str:
        return "/".join(self.place(index))

    def place(self, index: int) -> tuple[str, str]:
        cell = self.cell(index)
        x, y = cell.grid.corner(cell.row, cell.column)
        plane = f"plane{cell.plane}_" * bool(cell.plane)
        return self.scene(cell.file).paths[0], f"{plane}x{x}_y{y}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.files.fingerprint().encode() + self.chosen.tobytes())
        return digest.hexdigest()[:16]

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        if not self._drawn:
            return [self._read(self.cell(index)) for index in indices]
        plan, step = self._drawn
        drawn = plan.tile_uniforms(step, np.array(indices, np.int64), 4).tolist()
        return [self._read_near(index, *own) for index, own in zip(indices, drawn, strict=True)]

    def _read_near(self, index: int, among: float, which: float, y: float, x: float) -> Content:
        cell = self.cell(index)
        if self._samples < self.tiles and not self._listed.has_masks:  # The label must hold.
            cell = other if (other := self.cell(index, among)).file == cell.file else cell
        if not (squares := [bit for bit in range(STEPS**2) if cell.shifts >> bit & 1]):
            return self._read(cell)
        down, across = divmod(squares[int(which * len(squares))], STEPS)
        return self._read(cell, (down + y) / STEPS - 0.5, (across + x) / STEPS - 0.5)

    def _read(self, cell: Cell, down: float = 0, across: float = 0) -> Content:
        scene, box = self.scene(cell.file), cell.grid.box(cell.row + down, cell.column + across)
        shape = scene.tiling.size, scene.tiling.size
        try:
            with _turns:
                return scene.tried(lambda: scene.values(cell.plane, box, shape))
        except BadImage as bad:
            return bad.with_traceback(None)

    def _with_cells(self, file: int) -> tuple[Survey, NDArray[np.int32], NDArray[np.int64]]:
        """Return a file's survey, its cells that have content, and where each grid's begin."""
        survey = self._listed.survey(file)
        cells = np.flatnonzero(survey.labels != EMPTY).astype(np.int32)
        return survey, cells, np.cumsum([0, *(math.prod(grid.shape()) for grid in survey.grids)])

    def _label(self) -> None:
        """A sample has the label of the first cell that it stands for."""
        firsts = self._first_samples
        if not self._listed.has_masks:
            whole = self.whole_files
            self.classes, self.labels = whole.classes, whole.labels.repeat(np.diff(firsts))
            return
        texts: dict[str, int] = {}
        numbers = np.empty(self._samples, np.int32)
        for at, file in enumerate(self.chosen.tolist()):
            survey, cells, _ = self._with_cells(file)
            own = np.arange(firsts[at], firsts[at + 1])
            found = survey.labels[cells[own * self.tiles // self._samples - self._firsts[at]]]
            numbers[own] = -1
            for label in np.unique(found[found >= 0]).tolist():
                numbers[own[found == label]] = texts.setdefault(survey.classes[label], len(texts))
        self.classes, places = in_order(texts)
        self.labels = places[numbers]
