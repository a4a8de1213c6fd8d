"""MATLAB's files, with their axes in the order that MATLAB shows. A struct's field is `a/b`.

Version 7.3 is HDF5, and is read a chunk at a time. Of an older file, scipy reads all at once.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.stores.arrays import choosing, hdf5, named
from pipelines.stores.arrays.part import Part

_VERSION_7_3 = (b"\0\2IM", b"\2\0MI")
"""The text before these bytes may name another version."""

_loading = threading.Lock()


def choose(path: Path, split: Split, listing: Listing, among: choosing.Among) -> Layout:
    return choosing.layout_of(path, arrays(path, ()), split, listing, among)


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    yield named.part_of(path, arrays(path, ()), layout, remarks)


def arrays(path: Path, labels: Sequence[str]) -> named.Arrays:
    with path.open("rb") as file:
        is_hdf5 = file.read(128)[124:] in _VERSION_7_3
    if is_hdf5:
        found = {name: _of_hdf5(x) for name, x in hdf5.datasets(path).items() if name[0] != "#"}
        return {name: array for name, array in found.items() if array is not None}

    def loaded() -> dict[str, Values]:
        with _loading:
            return _loaded(path, path.stat().st_ctime_ns)

    def variable(name: str, values: Values) -> Any:
        own = _Variable(
            values.shape, values.dtype, values.shape, lambda at: loaded()[name][at].copy()
        )
        return values if values.dtype.kind == "U" else own

    return {name: variable(name, values) for name, values in loaded().items()}


@dataclass(frozen=True)
class _Variable:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None
    read: Callable[[tuple[slice, ...]], Values]
    is_matlab = True

    def __getitem__(self, where: slice | tuple[slice, ...]) -> Values:
        given = where if isinstance(where, tuple) else (where,)
        return self.read(given + (slice(None),) * (len(self.shape) - len(given)))


def _of_hdf5(stored: Any) -> Any:
    """HDF5 has the axes in reverse, and each of a cell array's texts in an array of its own."""
    kind = stored.attrs.get("MATLAB_class")
    if kind == b"cell" and stored.dtype.kind == "O":
        cells = [stored.file[each] for each in stored[()].ravel()]
        if all(cell.attrs.get("MATLAB_class") == b"char" for cell in cells):
            return np.array(
                [cell[()].astype("<u2").tobytes().decode("utf-16-le") for cell in cells]
            )
    if kind in (b"cell", b"char") or "MATLAB_empty" in stored.attrs:
        return None
    chunks = stored.chunks and stored.chunks[::-1]
    return _Variable(stored.shape[::-1], stored.dtype, chunks, lambda at: stored[at[::-1]].T)


@lru_cache(1)
def _loaded(path: Path, changed_ns: int) -> dict[str, Values]:
    scipy_io, lossy = extras.need("scipy.io", "MATLAB file"), np.exceptions.ComplexWarning
    found: dict[str, Values] = {}
    for name, *_ in scipy_io.whosmat(path):
        # Complex numbers are passed over, since scipy would drop their imaginary part.
        with contextlib.suppress(lossy), warnings.catch_warnings(action="error", category=lossy):
            value = scipy_io.loadmat(path, variable_names=[name], mat_dtype=True)[name]
            found.update(_flattened(name, value))
    return found


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Values]]:
    """Yield the arrays of numbers or texts."""
    if not (isinstance(value, np.ndarray) and value.size):
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _flattened(f"{name}/{field}", value[field].item())
    elif value.dtype.kind in "buifU":
        yield name, value
    elif value.dtype.kind == "O" and all(np.asarray(x).dtype.kind == "U" for x in value.flat):
        yield name, np.array(["".join(each) for each in value.flat])
