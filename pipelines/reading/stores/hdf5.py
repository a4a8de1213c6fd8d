"""HDF5 files, and so netCDF-4 files too."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipelines import extras
from pipelines.formats import Split
from pipelines.formats.listing import Listing
from pipelines.reading.stores import arrays
from pipelines.reading.stores.part import Part


def parts(path: Path, split: Split, listing: Listing) -> Iterator[Part]:
    h5py = extras.need("h5py", "HDF5")
    # Many parallel file systems have no locks. We keep whole chunks, so HDF5 need not.
    file = h5py.File(path, "r", locking=False, rdcc_nbytes=0)
    found = dict(_datasets(h5py, file, "", set()))
    for dataset in found.values():
        settings = dataset.id.get_create_plist()
        filters = (settings.get_filter(at)[0] for at in range(settings.get_nfilters()))
        if not all(map(h5py.h5z.filter_avail, filters)):
            extras.need("hdf5plugin", "HDF5")
    yield arrays.part_of(path, found, split, listing)


def _datasets(h5py: Any, group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Unlike `visititems`, this follows links."""
    seen.add(group.id)
    for name in sorted(group):
        with contextlib.suppress(KeyError):  # It is a link to nothing.
            if isinstance(child := group[name], h5py.Dataset) and child.shape is not None:
                yield prefix + name, child
            elif isinstance(child, h5py.Group) and child.id not in seen:
                yield from _datasets(h5py, child, f"{prefix}{name}/", seen)
