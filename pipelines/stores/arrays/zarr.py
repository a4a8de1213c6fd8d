"""Zarr arrays and groups. In OME-Zarr, each plane of the full resolution is an image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.stores.arrays import choosing, named
from pipelines.stores.arrays.part import Part

MOST_CHUNKS_COUNTED = 20_000

_ABSENT = "it is blank, and its chunk has no file. The store may have been only partly copied"


class _Level(NamedTuple):
    """One resolution of an OME image."""

    axes: list[str]
    is_full: bool


def choose(path: Path, split: Split, listing: Listing) -> Layout:
    nodes, given = _nodes(path), listing.choices.images
    levels = dict(_ome_levels(nodes))
    if not (planes := _levels_to_read(levels, given)):
        return choosing.layout_of(path, "zarr", _arrays_among(nodes), split, listing)
    others = (name for name in levels if name not in planes)
    listing.remarks.chose("images", given or "the full resolution", others)
    return Layout(format="zarr", images=given, image_per="plane", channel_axis="last")


def parts(path: Path, layout: Layout, split: Split, remarks: Remarks) -> Iterator[Part]:
    nodes = _nodes(path)
    if layout.image_per == "plane":
        levels = dict(_ome_levels(nodes))
        if not (planes := _levels_to_read(levels, layout.images)):
            raise InputError(f"{path} has no OME image {layout.images or 'at all'}.")
        yield from (_planes(path / name, nodes[name], levels[name].axes) for name in planes)
        return
    part = named.part_of(path, _arrays_among(nodes), layout, split, remarks)
    if layout.image_per == "array":
        yield part
        return
    array = nodes[part.name.removeprefix(str(path)).lstrip("/")]
    _count_missing(array, remarks)
    yield _with_absent_rows_as_bad(part, array)


def arrays(path: Path, labels: Sequence[str]) -> named.Arrays:
    return _arrays_among(_nodes(path))


def _nodes(path: Path) -> dict[str, Any]:
    """Return the store's groups and arrays, with its top under the name ""."""
    zarr = extras.need("zarr", "Zarr")
    top = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
    members = [] if isinstance(top, zarr.Array) else sorted(top.members(max_depth=None))
    nodes = {"": top, **dict(members)}
    for name, array in _arrays_among(nodes).items():
        if "'pickle'" in str(array.metadata.to_dict() | {"attributes": None}):
            raise InputError(f"{path / name} holds pickled objects, which are never loaded.")
    return nodes


def _arrays_among(nodes: dict[str, Any]) -> named.Arrays:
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


def _with_absent_rows_as_bad(part: Part, array: Any) -> Part:
    """Zarr reads a chunk that has no file as blank, so a store that was partly copied looks whole.

    It also writes no file for a blank chunk, so an image that is only partly blank is taken.
    """
    from zarr.core.sync import sync

    def is_absent(number: int, row: Any) -> bool:
        if not isinstance(row, np.ndarray) or row.min() < row.max():
            return False
        chunk = (number // (array.shards or array.chunks)[0], *[0] * (array.ndim - 1))
        return not sync((array.store_path / array.metadata.encode_chunk_key(chunk)).exists())

    def read(start: int, end: int) -> Any:
        rows = enumerate(part.read(start, end), start)
        return [BadImage(_ABSENT) if is_absent(number, row) else row for number, row in rows]

    return replace(part, read=read)


def _ome_levels(nodes: dict[str, Any]) -> Iterator[tuple[str, _Level]]:
    for name, node in nodes.items():
        is_mask = "labels" in name.split("/")
        for image in node.attrs.get("ome", node.attrs).get("multiscales", [])[:1]:
            axes = [
                each["name"] if isinstance(each, dict) else each
                for each in image.get("axes", "tczyx")
            ]
            for number, level in enumerate(image["datasets"]):
                yield f"{name}/{level['path']}".lstrip("/"), _Level(axes, not (number or is_mask))


def _planes(name: Path, array: Any, axes: list[str]) -> Part:
    """Each time and depth gives an image, which has all the channels."""
    outer = [at for at, axis in enumerate(axes) if axis not in ("c", "y", "x")]
    counts = [array.shape[at] for at in outer]
    rows, length = math.prod(counts), array.chunks[outer[-1]] if outer else 1

    def read(start: int, end: int) -> Any:
        """A chunk's planes differ only along the last of the outer axes."""
        found = []
        while start < end:
            where: list[Any] = [slice(None)] * len(axes)
            for at, place in zip(outer, np.unravel_index(start, counts), strict=True):
                more = end - start if at == outer[-1] else 1
                where[at] = slice(int(place), int(place) + more)
            block = np.moveaxis(array[tuple(where)], outer, range(len(outer)))
            planes = block.reshape(-1, *block.shape[len(outer) :])
            found += list(np.moveaxis(planes, 1, -1) if "c" in axes else planes)
            start += len(planes)
        return found

    starts = [row for row in range(rows) if row % counts[-1] % length == 0] if length > 1 else []
    return Part(
        name=str(name), rows=rows, row_bytes=array.nbytes / rows, read=read, chunk_starts=starts
    )
