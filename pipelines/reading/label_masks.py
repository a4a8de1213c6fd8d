"""The label mask of each image of a source, as `data.masks` and `data.ignore_label` say."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.settings.config import RunConfig
from pipelines import formats
from pipelines.choices import Choices
from pipelines.config import Location
from pipelines.decoding import masks
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.decoding.masks import NO_CLASS, Mask
from pipelines.formats import Split
from pipelines.formats.listing import Listing, in_words
from pipelines.formats.names import base, holds_arrays
from pipelines.pixels import Pixels
from pipelines.plan import shuffled
from pipelines.reading.sources import open_source
from pipelines.stores import storage
from pipelines.stores.interface import Source
from pipelines.stores.subset import Subset
from pipelines.stores.tiles import survey
from pipelines.stores.tiles.source import Tiles

SAMPLED, COMPARED = 32, 4
USUALLY_IGNORED = 255


@dataclass(frozen=True)
class Masks:
    present: NDArray[np.bool_]
    """Whether each image has one."""

    fetch: Callable[[int], Content]
    ignored: tuple[int, ...] = ()
    by_palette: bool = True

    def read(self, index: int) -> Mask:
        """Return an image's mask, with NO_CLASS where it is ignored, or raise BadImage."""
        values = masks.decode(self.fetch(index), by_palette=self.by_palette)
        return np.where(np.isin(values, self.ignored), NO_CLASS, values)


def of(source: Source, path: Location, split: Split, choices: Choices, run: RunConfig) -> Masks:
    """`source` has some or all of the images of that split of `path`."""
    if not choices.masks or choices.masks == ("none",):
        raise InputError("train.target is masks, but data.masks does not say where they are.")
    format_ = formats.format_of(path, split, choices)
    if format_ in ("folder", "filelist") or isinstance(source, Tiles):
        return _in_files(source, Path(path), format_, split, choices)
    if format_ in ("zip", "coco", "image", formats.PUBLISHED):
        raise InputError(f"masks are not read from {path}. Use a folder, a list, shards or arrays.")
    return _in_the_same_rows(source, path, split, choices, run)


def settled(
    pairs: Sequence[tuple[Source, Masks]], given: Sequence[str], pixels: Pixels
) -> list[Masks]:
    """Check a sample of the masks, and decide from it how all of them are read."""
    contents = [each for pair in pairs for each in _sample(*pair, pixels)]
    by_palette = _share_a_palette(contents)
    ignored = tuple(masks.value_of(each) for each in given if each != "none")
    if not given:
        found = (np.unique(masks.decode(each, by_palette=by_palette)) for each in contents)
        ignored = _usually_ignored({int(x) for values in found for x in values} - {NO_CLASS})
    return [replace(own, ignored=ignored, by_palette=by_palette) for _, own in pairs]


def _usually_ignored(values: set[int]) -> tuple[int, ...]:
    """255 is ignored among classes that count from 0. Beside 0 alone, it is the foreground."""
    others = values - {USUALLY_IGNORED}
    if len(others) < 2 or max(others) > USUALLY_IGNORED:
        return ()
    if max(others) < 64 or len(others) > 16:
        return (USUALLY_IGNORED,)
    if USUALLY_IGNORED in values:
        raise InputError(
            f"the masks have the values {in_words(map(str, sorted(values)))}, and 255 may be a "
            "class or not.\nSet data.ignore_label to none or to 255."
        )
    return ()


def _share_a_palette(contents: Sequence[Content]) -> bool:
    """A program that saves colours may give each file a palette of its own."""
    meanings: set[tuple[int, int]] = set()
    for content in contents:
        if (indices := masks.palette_indices(content)) is not None:
            used, places = np.unique(indices, return_index=True)
            colors = masks.decode(content, by_palette=False).ravel()[places]
            meanings |= {*zip(used.tolist(), colors.tolist(), strict=True)}
    return len(meanings) == len(dict(meanings))


def _sample(source: Source, own: Masks, pixels: Pixels) -> list[Content]:
    """Return some masks that can be read. The first few must be shaped as their images are."""
    mixed, good, problem = shuffled(0, 0, len(source)), list[Content](), ""
    for index in mixed[own.present[mixed]][:SAMPLED].tolist():
        try:
            height, width = masks.decode(content := own.fetch(index), by_palette=True).shape
        except BadImage as bad:
            problem = f"the mask of {source.name(index)} is bad: {bad}."
            continue
        good.append(content)
        with contextlib.suppress(BadImage):
            image = source.read(index, pixels) if len(good) <= COMPARED else None
            if image and abs(image.height / image.width * width - height) > 1 + height / 50:
                raise InputError(
                    f"{source.name(index)} is {image.width} by {image.height}, so its mask of "
                    f"{width} by {height} does not cover it."
                )
    if not good:
        raise InputError(
            problem
            or f"data.masks gives no mask for any image, such as {source.name(0)}.\nA mask has its "
            "image's name, and data.path must hold both, or list both."
        )
    return good


def _in_files(source: Source, path: Path, format_: str, split: Split, choices: Choices) -> Masks:
    listing, top = Listing(choices, pairs_masks=True), base(path)
    for _ in formats.entries(path, format_, split, listing):
        pass
    mask_of = {
        os.path.normpath(top / image): os.path.normpath(top / mask)
        for image, mask in listing.mask_of.items()
    }
    images = source.whole_files if isinstance(source, Tiles) else source
    names = [os.path.normpath(images.place(at)[0]) for at in range(len(images))]
    if isinstance(source, Tiles):
        inside = {name: name for name in names if holds_arrays(name) and not mask_of}
        return _of_tiles(source, [(mask_of or inside).get(name) for name in names])
    if len({*names}) < len(names):
        raise InputError(f"the files of {path} are stacks of images, whose masks are not read.")

    def fetch(index: int) -> Content:
        try:
            return storage.read_file(mask_of[names[index]], top.is_dir)
        except BadImage as bad:
            return bad.with_traceback(None)

    return Masks(np.array([name in mask_of for name in names]), fetch)


def _of_tiles(source: Tiles, files: Sequence[str | None]) -> Masks:
    """`files` has the mask of each of the source's files."""
    numbers = source.file_of_each

    def fetch(index: int) -> Content:
        cell = source.cell(index)
        scene = source.scene(cell.file)._replace(mask=files[numbers[index]])
        box, shape = cell.grid.box(cell.row, cell.column), (scene.tiling.size, scene.tiling.size)
        try:
            return scene.tried(
                lambda: survey.mask_of(scene, cell.plane).with_gaps(box, shape, blends=False)
            )
        except BadImage as bad:
            return bad.with_traceback(None)

    return Masks(np.array([*map(bool, files)])[numbers], fetch)


def _in_the_same_rows(
    source: Source, path: Location, split: Split, choices: Choices, run: RunConfig
) -> Masks:
    """A column, an array or a tar member of masks is opened as if it held the images."""
    as_images = choices._replace(
        images=choices.masks[0], bands=(), masks=("none",), labels=("none",), split="none"
    )
    if not (source.layout and source.layout.split):  # The arrays' or files' names give the split.
        as_images = as_images._replace(split=choices.split)
    axes = source.layout.axes if source.layout else None
    try:
        try:
            found = open_source(path, split, as_images._replace(axes=_without_bands(axes)), run)
        except InputError:  # The masks have an axis for colours, or one of length 1.
            found = open_source(path, split, as_images._replace(axes=axes), run)
    except InputError as error:
        raise InputError(str(error).replace("data.images", "data.masks")) from None
    whole = source.whole if isinstance(source, Subset) else source
    if len(found) != len(whole):
        raise InputError(f"{path} has {len(whole):,} images, but {len(found):,} masks.")
    rows = source.chosen if isinstance(source, Subset) else np.arange(len(source))
    return Masks(np.ones(len(source), bool), lambda index: found.fetch([int(rows[index])])[0])


def _without_bands(axes: str | None) -> str | None:
    return axes and axes.replace("c", "")
