"""A single image file."""

from collections.abc import Iterator
from pathlib import Path

from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, holds_arrays, is_image
from pipelines.formats.signatures import is_bare_dicom

KEYS = ("axes", "hdu")


def recognises(path: Path) -> bool:
    return path.is_file() and (is_image(path.name) or is_bare_dicom(path))


def folders(path: Path) -> list[Path]:
    return [path.parent]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    listing(path)
    if holds_arrays(path.name):
        listing.settled["array"] = listing.choices.images
    yield Entry("." if path.is_dir() else path.name)  # A Zarr store is a folder.
