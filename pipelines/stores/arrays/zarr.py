"""Zarr arrays and groups. In OME-Zarr, each plane of the full resolution is an image."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.images import BadImage
from pipelines.formats import Split
from pipelines.formats.listing import Listing
from pipelines.stores.arrays import named
from pipelines.stores.arrays.part import Part

MOST_CHUNKS_COUNTED = 20_000

_ABSENT = "it is blank, and its chunk has no file. The store may have been only partly copied"


class _Level(NamedTuple):
    """One resolution of an OME image."""

    axes: list[str]
    is_full: bool


def parts(path: Path, split: Split, listing: Listing) -> Iterator[Part]:
    zarr = extras.need("zarr", "Zarr")
    top = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
    is_array = isinstance(top, zarr.Array)
    nodes = {path.name: top} if is_array else {"": top, **dict(sorted(top.members(max_depth=None)))}
    found = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    for name, array in found.items():
        if "'pickle'" in str(array.metadata.to_dict() | {"attributes": None}):
            raise InputError(f"{path}: {name} holds pickled objects, which are never loaded.")

    levels, given = dict(_ome_levels(nodes)), listing.choices.images
    planes = [name for name, level in levels.items() if (name == given if given else level.is_full)]
    for name in planes:
        others = (other for other in levels if other not in planes)
        listing.remarks.chose("images", given or "the full resolution", others)
        yield _planes(path / name, found[name], levels[name].axes)
    if not planes:
        part = named.part_of(path, found, split, listing, images=path.name if is_array else None)
        array = found.get(part.name.removeprefix(f"{path}/"), found.get(path.name))
        if array is not None:
            _count_missing(array, listing)
        yield part if array is None else _with_absent_rows_as_bad(part, array)


def _count_missing(array: Any, listing: Listing) -> None:
    if array.shards or array.nchunks > MOST_CHUNKS_COUNTED:
        return
    if missing := array.nchunks - array.nchunks_initialized:
        listing.remarks.note(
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
