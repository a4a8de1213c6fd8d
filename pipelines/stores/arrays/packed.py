"""netCDF's conventions, which xarray also follows in Zarr: a fill value, a scale and an offset."""

import base64
import struct
from typing import Any

import numpy as np


def unpacked(array: Any) -> Any:
    """Return an array that gives the true values, with NaN where there is no data."""
    about = dict(getattr(array, "attrs", {}))
    fills = [about[key] for key in ("_FillValue", "missing_value") if key in about]
    if "_ARRAY_DIMENSIONS" in about and array.fill_value is not None:  # xarray in Zarr 2
        fills.append(array.fill_value)
    is_scaled = "scale_factor" in about or "add_offset" in about
    if array.dtype.kind not in "uif" or not (is_scaled or (fills and array.dtype != np.uint8)):
        return array
    return _Unpacked(array, fills, about.get("scale_factor", 1), about.get("add_offset", 0))


class _Unpacked:
    def __init__(self, array: Any, fills: list[Any], scale: Any, offset: Any) -> None:
        self._array, self._scale, self._offset = array, np.ravel(scale)[0], np.ravel(offset)[0]
        self.shape, self.chunks = array.shape, array.chunks
        self.dtype = np.promote_types(array.dtype, np.float32)
        # Zarr 3 has a float as its bytes in base 64.
        numbers = (
            struct.unpack("<d", base64.b64decode(n)) if isinstance(n, str) else n for n in fills
        )
        self._fills = [value for each in numbers for value in np.ravel(each)]

    def __getitem__(self, rows: slice) -> Any:
        stored = self._array[rows]
        values = (stored * np.float64(self._scale) + self._offset).astype(self.dtype)
        values[np.isin(stored, self._fills)] = np.nan
        return values
