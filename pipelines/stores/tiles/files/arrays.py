"""OME-Zarr's pyramids, and large arrays in Zarr, HDF5 or .npy files."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.choices import Choices
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.formats.conventions import axes
from pipelines.formats.listing import not_found, the_images
from pipelines.formats.names import IMAGE_NAMES, kind_of, says
from pipelines.stores.arrays import hdf5, named, npy, zarr
from pipelines.stores.arrays.packed import unpacked
from pipelines.stores.tiles.raster import Level, Raster

MICRONS = {"angstrom": 1e-4, "nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "meter": 1e6}


def rasters(path: str, choices: Choices) -> list[Raster]:
    """`choices.images` names an array, or a group of OME-Zarr."""
    file, wanted = Path(path), choices.images
    if kind_of(path) == ".npy":
        found: named.Arrays = {"": npy.array_in(file)}
    elif kind_of(path) != ".zarr":
        found = hdf5.arrays(file, ())
    elif pyramids := list(_pyramids(nodes := zarr.nodes_of(file), wanted)):
        return [each for pyramid in pyramids for each in _planes(path, *pyramid, choices.axes)]
    else:
        found = zarr.arrays_among(nodes)
    if wanted and wanted not in found:
        raise not_found("images", wanted, path, found)
    planes = [x for x in named.without_masks(found, choices.masks) if len(found[x].shape) > 1]
    if not (wanted or planes):
        raise BadImage("it has no array with two axes or more")
    array = found[wanted or the_images(planes, lambda name: says(name, IMAGE_NAMES), path)]
    usual = axes.of_one_file(array.shape, choices.channel_axis)
    letters = axes.of_names(named.names_of_axes(array), usual)
    return list(_planes(path, [unpacked(array)], letters, None, choices.axes))


def _pyramids(nodes: dict[str, Any], wanted: str | None) -> Iterator[tuple[list[Any], str, Any]]:
    """Yield the levels, the axes and the size of a pixel for each image of an OME-Zarr."""
    for name, image, letters in zarr.ome_images(nodes):
        is_mask = "labels" in name.split("/")
        if f"/{name}".endswith(f"/{wanted}") if wanted else not is_mask:
            levels = [nodes[f"{name}/{each['path']}".lstrip("/")] for each in image["datasets"]]
            yield levels, letters, _pixel(image, letters)


def _pixel(image: dict[str, Any], letters: str) -> tuple[float, float] | None:
    steps = (each.get("coordinateTransformations", []) for each in (image, image["datasets"][0]))
    if not (scales := [each["scale"] for each in itertools.chain(*steps) if "scale" in each]):
        return None
    y, x = (
        float(np.prod(scales, axis=0)[at]) * MICRONS.get(image["axes"][at].get("unit"), 0)
        for at in map(letters.index, "yx")
    )
    return (y, x) if y and x else None


def _planes(
    path: str, levels: Sequence[Any], declared: str | None, pixel: Any, told: str | None
) -> Iterator[Raster]:
    """Yield an image for each place along the axes that are neither bands nor y and x."""
    shape = levels[0].shape
    if not (letters := axes.checked(told, path, shape) if told else declared):
        raise axes.UnknownAxes(path, shape)
    if levels[0].dtype.kind not in "buif":
        raise BadImage(f"it holds {levels[0].dtype}, and not real numbers")
    counting, y, x = axes.outer(letters), letters.index("y"), letters.index("x")
    # A level that is coarser in depth too has blended the planes.
    alike = [each for each in levels if all(each.shape[at] == shape[at] for at in counting)]
    for place in itertools.product(*(range(shape[at]) for at in counting)):
        fixed = {at: slice(n, n + 1) for at, n in zip(counting, place, strict=True)}
        own = [Level(a.shape[y], a.shape[x], partial(_read, a, fixed, y, x)) for a in alike]
        yield Raster(levels=own, pixel=pixel)


def _read(
    array: Any, fixed: dict[int, slice], y: int, x: int, rows: slice, columns: slice
) -> Values:
    where = fixed | {y: rows, x: columns}
    values = array[tuple(where.get(at, slice(None)) for at in range(len(array.shape)))]
    values = np.moveaxis(values, (y, x), (0, 1))
    return np.reshape(values, (*values.shape[:2], -1))
