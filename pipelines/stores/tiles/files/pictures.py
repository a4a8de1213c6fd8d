"""Any other file, such as a PNG or a JPEG. No region of it can be decoded alone."""

import threading
from functools import lru_cache, partial

from pipelines.decoding import conversion, decoders
from pipelines.decoding.decoded import Decoded, Values
from pipelines.pixels import Pixels
from pipelines.stores import storage
from pipelines.stores.tiles.raster import Level, Raster

AT_ONCE = 4
"""So many are decoded at a time, and as many are kept."""

_SLOW = "files are decoded whole for each tile, which is slow. As tiled TIFFs they would not be"
_turns = threading.Semaphore(AT_ONCE)


def rasters(path: str) -> list[Raster]:
    found = decoded(path)
    height, width, _ = found.values.shape
    level = Level(height, width, partial(_read, path))
    return [Raster(levels=[level], has_alpha=found.has_alpha, nodata=found.nodata, remark=_SLOW)]


def _read(path: str, rows: slice, columns: slice) -> Values:
    return decoded(path).values[rows, columns].copy()


@lru_cache(AT_ONCE)
def decoded(path: str) -> Decoded:
    with _turns:
        found = decoders.decode(storage.read_file(path, is_mounted=lambda: False))
        return found._replace(values=conversion.bands_last(found, Pixels(bands=0)))
