"""Zarr arrays and groups. In OME-Zarr, each plane of the full resolution is an image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout, Split
from pipelines.formats.conventions import axes
from pipelines.formats.listing import Listing, Remarks, in_words
from pipelines.stores.arrays import choosing, named
from pipelines.stores.arrays.part import Part
from pipelines.stores.arrays.planes import planes_of

MOST_CHUNKS_COUNTED = 20_000

_ABSENT = "it is blank, and its chunk has no file. The store may have been only partly copied"


class _Level(NamedTuple):
    """One resolution of an OME image."""

    axes: str
    is_full: bool


def choose(path: Path, split: Split, listing: Listing, among: choosing.Among) -> Layout:
    nodes, given = nodes_of(path), listing.choices.images
    levels = dict(_ome_levels(nodes))
    if not (planes := _levels_to_read(levels, given)):
        return choosing.layout_of(path, arrays_among(nodes), split, listing, among)
    if rest := in_words(name for name in levels if name not in planes):
        taken = given or "the full resolution"
        listing.remarks.note(f"The images are from {taken}. data.images can choose {rest}.")
    letters = listing.choices.axes or levels[planes[0]].axes
    return Layout(format="", images=given, image_per="plane", axes=letters, channel_axis="last")


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    nodes = nodes_of(path)
    if layout.image_per == "plane":
        levels = dict(_ome_levels(nodes))
        if not (planes := _levels_to_read(levels, layout.images)):
            raise InputError(f"{path} has no OME image {layout.images or 'at all'}.")
        for name in planes:
            is_told = layout.axes not in (None, levels[planes[0]].axes)
            letters = str(layout.axes) if is_told else levels[name].axes
            array = nodes[name]
            yield planes_of(str(path / name), array, axes.checked(letters, path, array.shape))
        return
    part = named.part_of(path, arrays_among(nodes), layout, remarks)
    if layout.image_per != "array":
        array = nodes[part.name.removeprefix(str(path)).lstrip("/")]
        _count_missing(array, remarks)
        part = _with_absent_rows_as_bad(part, array, layout.axes or "n")
    yield part


def arrays(path: Path, labels: Sequence[str]) -> named.Arrays:
    return arrays_among(nodes_of(path))


def nodes_of(path: Path) -> dict[str, Any]:
    """Return the store's groups and arrays, with its top under the name ""."""
    zarr = extras.need("zarr", "Zarr")
    top = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
    members = [] if isinstance(top, zarr.Array) else sorted(top.members(max_depth=None))
    nodes = {"": top, **dict(members)}
    for name, array in arrays_among(nodes).items():
        if "'pickle'" in str(array.metadata.to_dict() | {"attributes": None}):
            raise InputError(f"{path / name} holds pickled objects, which are never loaded.")
    return nodes


def arrays_among(nodes: dict[str, Any]) -> named.Arrays:
    return {name: node for name, node in nodes.items() if hasattr(node, "shape")}


def _levels_to_read(levels: dict[str, _Level], given: str | None) -> list[str]:
    return [name for name, level in levels.items() if (name == given if given else level.is_full)]


def _count_missing(array: Any, remarks: Remarks) -> None:
    if array.shards or array.nchunks > MOST_CHUNKS_COUNTED:
        return
    if missing := array.nchunks - array.nchunks_initialized:
        remarks.note(
            f"{missing:,} of the {array.nchunks:,} chunks have no file, and are read as "
            f"{array.fill_value}. An image that has nothing else is bad."
        )


def _with_absent_rows_as_bad(part: Part, array: Any, letters: str) -> Part:
    """Zarr reads a chunk that has no file as blank, so a store that was partly copied looks whole.

    It also writes no file for a blank chunk, so an image that is only partly blank is taken.
    """
    from zarr.core.sync import sync

    def is_absent(number: int, row: Any) -> bool:
        if not isinstance(row, np.ndarray) or row.min() < row.max():
            return False
        corner, counting = np.zeros(array.ndim, int), axes.outer(letters)
        if counting:
            corner[counting] = np.unravel_index(number, [array.shape[at] for at in counting])
        chunk = tuple((corner // (array.shards or array.chunks)).tolist())
        return not sync((array.store_path / array.metadata.encode_chunk_key(chunk)).exists())

    def read(start: int, end: int) -> Any:
        rows = enumerate(part.read(start, end), start)
        return [BadImage(_ABSENT) if is_absent(number, row) else row for number, row in rows]

    return replace(part, read=read)


def ome_images(nodes: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the group, the description and the axes of each OME image."""
    for name, node in nodes.items():
        for image in node.attrs.get("ome", node.attrs).get("multiscales", [])[:1]:
            named_axes = image.get("axes", "tczyx")
            names = (each["name"] if isinstance(each, dict) else each for each in named_axes)
            yield (
                name,
                image,
                "".join(x if x in (*"tczyx",) else "n" for x in map(str.lower, names)),
            )


def _ome_levels(nodes: dict[str, Any]) -> Iterator[tuple[str, _Level]]:
    for name, image, letters in ome_images(nodes):
        for number, level in enumerate(image["datasets"]):
            own = _Level(letters, is_full=not (number or "labels" in name.split("/")))
            yield f"{name}/{level['path']}".lstrip("/"), own
