"""Opening the images at a location as a Source."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hpc.settings.config import RunConfig
from pipelines import formats
from pipelines.choices import NO_CHOICES, Choices
from pipelines.config import Location
from pipelines.formats import Layout, Split
from pipelines.stores import index, indexing, stacks
from pipelines.stores.arrays.opening import open_store
from pipelines.stores.bands import Bands
from pipelines.stores.dataset import open_dataset
from pipelines.stores.files import FileSource
from pipelines.stores.interface import Source
from pipelines.stores.published import open_published
from pipelines.stores.scans.source import Scans
from pipelines.stores.subset import Subset
from pipelines.stores.tiles.source import Tiles


def open_source(
    location: Location,
    split: Split,
    choices: Choices = NO_CHOICES,
    run: RunConfig | None = None,
    *,
    most: int | None = None,
    layout: Layout | None = None,
) -> Source:
    """`run` has the user's code. With `most`, only so many files are listed, which is quick.

    Given the `layout` of an earlier source, a store is read as it was then, wherever it is now.
    """
    layout = layout or formats.resolve(location, split, choices)
    if layout.format == formats.USERS_OWN:
        return open_dataset(location, split, choices, run or RunConfig())
    if layout.format == formats.PUBLISHED or not isinstance(location, Path):
        return open_published(location, split)
    if not formats.lists_files(layout.format):
        return open_store(location, replace(layout, root=choices.root or layout.root))
    if most:
        return of_index(indexing.uncached(location, layout, split, choices, most))
    return of_index(indexing.cached(location, layout, split, choices))


def of_index(listed: index.Index) -> Source:
    """An image may be one of the listed files, a part of one, or several of them."""
    files, layout = FileSource(listed), listed.layout
    if layout and layout.tiling:
        return Tiles(files)
    if not layout or not (layout.bands or layout.image_per == "plane" or len(listed.images)):
        return files

    def band(first: int) -> Source:
        if len(listed.images):
            return Scans(files, first)
        rows = np.arange(first, len(listed), max(1, len(layout.bands)))
        if layout.image_per != "plane":
            return Subset(files, rows)
        own = [stacks.stack_file(listed.base, listed.entry(row)) for row in rows.tolist()]
        source = stacks.open_stacks(own, layout, listed.remarks)
        source.files = files
        return source

    return Bands([*map(band, range(len(layout.bands)))], layout) if layout.bands else band(0)
