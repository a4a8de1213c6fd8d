"""HDF5 files, and so netCDF-4 files too."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from pipelines import extras
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.formats.names import partners_of
from pipelines.stores.arrays import choosing, named
from pipelines.stores.arrays.part import Part


def choose(path: Path, split: Split, listing: Listing, among: choosing.Among) -> Layout:
    found = arrays(path, choosing.label_names(split, listing))
    return choosing.layout_of(path, found, split, listing, among)


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    yield named.part_of(path, arrays(path, layout.labels), layout, remarks)


def arrays(path: Path, labels: Sequence[str]) -> named.Arrays:
    """A file with only one array may have its labels in a file beside it."""
    h5py = extras.need("h5py", "HDF5")
    found = datasets(path)
    if len(found) == 1:
        for file in sorted(path.parent.glob(f"*{path.suffix}")):
            if file.name in labels or path.name.lower() in partners_of(file.name):
                name = file.name if file.name in labels else "labels"
                found.update((name, array) for array in datasets(file).values())
    for dataset in found.values():
        settings = dataset.id.get_create_plist()
        filters = (settings.get_filter(at)[0] for at in range(settings.get_nfilters()))
        if not all(map(h5py.h5z.filter_avail, filters)):
            extras.need("hdf5plugin", "HDF5")
    return found


def datasets(path: Path) -> dict[str, Any]:
    h5py = extras.need("h5py", "HDF5")
    with path.open("rb") as start:
        if start.read(3) == b"CDF":
            raise InputError(f"{path} is netCDF-3. Convert it, such as by `nccopy -k nc4`.")
    # Many parallel file systems have no locks. We keep whole chunks, so HDF5 need not.
    return dict(_datasets(h5py, h5py.File(path, "r", locking=False, rdcc_nbytes=0), "", set()))


def _datasets(h5py: Any, group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Unlike `visititems`, this follows links."""
    seen.add(group.id)
    for name in sorted(group):
        with contextlib.suppress(KeyError):  # It is a link to nothing.
            if isinstance(child := group[name], h5py.Dataset) and child.shape is not None:
                yield prefix + name, child
            elif isinstance(child, h5py.Group) and child.id not in seen:
                yield from _datasets(h5py, child, f"{prefix}{name}/", seen)
