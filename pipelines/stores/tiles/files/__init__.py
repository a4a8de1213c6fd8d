"""Opening a large image with the library that knows its kind. Each module has `rasters`."""

import os
from dataclasses import replace
from functools import lru_cache

from pipelines.choices import Choices
from pipelines.decoding.decoded import is_a_mask
from pipelines.formats.names import ARRAY_FILES, SLIDES, kind_of
from pipelines.stores import storage
from pipelines.stores.tiles.files import arrays, pictures, scenes, slides, tiff
from pipelines.stores.tiles.raster import Raster

KEPT_OPEN = min(128, storage.KEPT_OPEN)


@lru_cache(KEPT_OPEN)
def opened(path: str, choices: Choices) -> list[Raster]:
    """Return a file's images. It has several if it has several series, depths or times."""
    os.stat(path)  # noqa: PTH116 (each library would hide the cause in an error of its own)
    found = _rasters(path, choices)
    nodata = choices.tiling and choices.tiling.nodata
    is_alpha = bool(found) and found[0].has_alpha and _has_true_alpha(found[0])
    return [
        replace(each, has_alpha=is_alpha, nodata=each.nodata if nodata is None else nodata)
        for each in found
    ]


def forget() -> None:
    """Have each file opened anew, since it may have been written, or its handle have gone bad."""
    opened.cache_clear()
    pictures.decoded.cache_clear()


def _rasters(path: str, choices: Choices) -> list[Raster]:
    kind = kind_of(path)
    if kind in (*ARRAY_FILES, ".npy"):
        return arrays.rasters(path, choices)
    if kind in tiff.ENDINGS:
        found = tiff.rasters(path, choices)
    elif kind in SLIDES or slides.is_in_dicom(path):
        found = slides.rasters(path)
    else:
        found = scenes.rasters(path) if kind == ".jp2" else None
    return pictures.rasters(path) if found is None else found


def _has_true_alpha(raster: Raster) -> bool:
    """Libraries mark any fourth band as alpha, and it is as often infrared."""
    height, width, read = raster.levels[-1]
    middle = (slice(max(0, n // 2 - 256), min(n, n // 2 + 256)) for n in (height, width))
    last = read(*middle)[..., -1]
    return is_a_mask(last) or not last.any()
