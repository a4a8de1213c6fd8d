"""GeoTIFF, COG and JPEG 2000, which rasterio reads.

A file is opened for each read. So threads share nothing, and GDAL's cache of its blocks is freed.
"""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.stores.tiles.raster import Level, Raster

warnings.filterwarnings("ignore", "Dataset has no geotransform")


def rasters(path: str) -> list[Raster]:
    levels = []
    with _opened(path) as file:
        for overview in (None, *range(len(file.overviews(1)))):
            with _opened(path, overview) as level:
                levels.append(Level(level.height, level.width, partial(_read, path, overview)))
        is_on_a_map, is_photo = not file.transform.is_identity, file.dtypes[0] == "uint8"
        has_alpha = file.colorinterp[-1].name == "alpha" or (_has_a_mask(file) and is_photo)
        raster = Raster(
            levels=sorted(levels, key=lambda level: -level.width),
            pixel=file.res[::-1] if is_on_a_map else None,
            is_scene=is_on_a_map,
            has_alpha=has_alpha and not _is_scaled(file),
            nodata=None if _is_scaled(file) else file.nodata,
        )
    return [raster]


def _read(path: str, overview: int | None, rows: slice, columns: slice) -> Values:
    window = (rows.start, rows.stop), (columns.start, columns.stop)
    with _opened(path, overview) as file:
        values: Values = np.moveaxis(file.read(window=window), 0, -1)
        if not (_has_a_mask(file) or _is_scaled(file)):
            return values
        known = np.moveaxis(file.read_masks(window=window), 0, -1)
        if values.dtype == np.uint8 and not _is_scaled(file):
            return np.dstack([values, known[..., 0]])
        true = np.where(known, values * np.array(file.scales) + file.offsets, np.nan)
        return np.asarray(true, np.promote_types(values.dtype, np.float32))


def _has_a_mask(file: Any) -> bool:
    return [flag.name for flag in file.mask_flag_enums[0]] == ["per_dataset"]


def _is_scaled(file: Any) -> bool:
    return {*file.scales} != {1} or any(file.offsets)


@contextlib.contextmanager
def _opened(path: str, overview: int | None = None) -> Iterator[Any]:
    """Naming the driver keeps a file from sending GDAL to other files or to a server."""
    rasterio = extras.need("rasterio", "scene")
    driver = "JP2OpenJPEG" if path.lower().endswith(".jp2") else "GTiff"
    level = {} if overview is None else {"overview_level": overview}
    with (
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True),
        rasterio.open(Path(path), driver=driver, **level) as file,
    ):
        yield file
