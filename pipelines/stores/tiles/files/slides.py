"""The scanners' own formats, which OpenSlide reads."""

from functools import cache, partial
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.stores.tiles.raster import Level, Raster

CACHE_BYTES = 2**25
"""All slides share so much for their decoded tiles. Each would otherwise take as much."""

_WHOLE_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"


def is_in_dicom(path: str) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123
        start = file.read(512)
    return start[128:132] == b"DICM" and _WHOLE_SLIDE in start


def rasters(path: str) -> list[Raster]:
    slide = extras.need("openslide", "slide").OpenSlide(path)
    if is_in_dicom(path):  # Each level has a file, and any of them opens the whole slide.
        own = extras.need("pydicom", "DICOM").dcmread(path, stop_before_pixels=True)
        if own.TotalPixelMatrixColumns != slide.dimensions[0] or "VOLUME" not in own.ImageType:
            return []
    slide.set_cache(_shared_cache())
    sizes = enumerate(slide.level_dimensions)
    levels = [Level(height, width, partial(_read, slide, at)) for at, (width, height) in sizes]
    y, x = (float(slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx")
    return [Raster(levels=levels, pixel=(y, x) if y and x else None, has_alpha=True)]


def _read(slide: Any, level: int, rows: slice, columns: slice) -> Values:
    corner = (round(each.start * slide.level_downsamples[level]) for each in (columns, rows))
    size = (each.stop - each.start for each in (columns, rows))
    return np.asarray(slide.read_region(tuple(corner), level, tuple(size)))


@cache
def _shared_cache() -> Any:
    return extras.need("openslide", "slide").OpenSlideCache(CACHE_BYTES)
