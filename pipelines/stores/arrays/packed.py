"""netCDF's conventions, which xarray also follows in Zarr: sign, gaps, scale and offset."""

import base64
import struct
from typing import Any

import numpy as np

_LIMITS = ("valid_range", "valid_min", "valid_max")


def unpacked(array: Any, *, as_stored: bool = False) -> Any:
    """Return an array that gives the true values, with NaN where there is no data.

    `as_stored` is for runs that began when only fill values, scales and offsets were honoured.
    """
    if array.dtype.kind not in "uif":
        return array
    about = dict(getattr(array, "attrs", {}))
    is_scaled = "scale_factor" in about or "add_offset" in about
    may_be_photos = array.dtype == np.uint8 and not is_scaled
    if as_stored:
        kept = () if may_be_photos else about.keys() - {"_Unsigned", *_LIMITS}
        about = {key: about[key] for key in kept}
    fills = [about[key] for key in ("_FillValue", "missing_value") if key in about]
    # xarray keeps the fill value here in Zarr 2, where other writers leave a 0 that means black.
    if "_ARRAY_DIMENSIONS" in about and array.fill_value is not None and not may_be_photos:
        fills.append(array.fill_value)
    found = _Unpacked(array, about, fills, is_scaled=is_scaled)
    return found if found.changes_values or found.dtype != array.dtype else array


class _Unpacked:
    def __init__(
        self, array: Any, about: dict[str, Any], fills: list[Any], *, is_scaled: bool
    ) -> None:
        self._array, self.shape, self.chunks = array, array.shape, array.chunks
        self._scale = np.float64(np.ravel(about.get("scale_factor", 1))[0])
        self._offset = np.ravel(about.get("add_offset", 0))[0]
        self._stored = array.dtype
        if "_Unsigned" in about and array.dtype.kind != "f":
            is_unsigned = "true" in str(about["_Unsigned"]).lower()
            self._stored = np.dtype(f"{'u' if is_unsigned else 'i'}{array.dtype.itemsize}")
        # Zarr 3 has a float as its bytes in base 64.
        numbers = (
            struct.unpack("<d", base64.b64decode(n)) if isinstance(n, str) else n for n in fills
        )
        self._fills = [value for each in numbers for value in self._with_its_sign(each)]

        # netCDF's own library also ignores a limit that is not a number.
        given = {key: np.ravel(about[key]) for key in _LIMITS if key in about}
        given = {key: self._with_its_sign(n) for key, n in given.items() if n.dtype.kind in "uif"}
        self._least = given.get("valid_range", given.get("valid_min", [-np.inf]))[0]
        self._most = given.get("valid_range", given.get("valid_max", [np.inf]))[-1]
        # Limits are stored values, unless they have the type of the unpacked ones.
        is_packed = is_scaled and array.dtype.kind != "f"
        self._limits_are_true = is_packed and any(each.dtype.kind == "f" for each in given.values())
        allows_any_byte = self._stored == np.uint8 and self._least <= 0 and self._most >= 255
        self.changes_values = bool(is_scaled or fills or (given and not allows_any_byte))
        exact = np.promote_types(self._stored, np.float32)
        self.dtype = exact if self.changes_values else self._stored

    def __getitem__(self, where: slice | tuple[slice, ...]) -> Any:
        stored = self._array[where].astype(self._stored, copy=False)
        if not self.changes_values:
            return stored
        values = (stored * self._scale + self._offset).astype(self.dtype)
        limited = values if self._limits_are_true else stored
        gaps = np.isin(stored, self._fills) | (limited < self._least) | (limited > self._most)
        values[gaps] = np.nan
        return values

    def _with_its_sign(self, numbers: Any) -> Any:
        """Under `_Unsigned`, the attributes are written with the wrong sign too."""
        numbers = np.ravel(numbers)
        is_recast = self._stored != self._array.dtype and numbers.dtype.kind in "ui"
        return numbers.astype(self._stored) if is_recast else numbers
