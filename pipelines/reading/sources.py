"""Opening the images at a location as a Source."""

from dataclasses import replace
from pathlib import Path

from hpc.settings.config import RunConfig
from pipelines import formats
from pipelines.config import NO_CHOICES, Choices, Location
from pipelines.formats import Layout, Split
from pipelines.stores import index
from pipelines.stores.arrays.opening import open_store
from pipelines.stores.dataset import open_dataset
from pipelines.stores.files import FileSource
from pipelines.stores.interface import Source
from pipelines.stores.published import open_published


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
        return open_store(location, replace(layout, root=choices.root or layout.root), split)
    if most:
        return FileSource(index.uncached(location, layout, split, choices, most))
    return FileSource(index.cached(location, layout, split, choices))
