"""The libraries that only some kinds of data need."""

import importlib
from typing import Any

from hpc.errors import MissingPackage

PACKAGES = {
    "AVIF": "imagecodecs",
    "HDF5": "h5py hdf5plugin",
    "HEIC": "pillow-heif",
    "JPEG 2000": "imagecodecs",
    "Parquet": "pyarrow",
    "scene": "rasterio",
    "slide": "openslide-python openslide-bin",
    "TIFF": "tifffile imagecodecs",
    "Zarr": "zarr",
}

READERS = {
    "hdf5": ("h5py",),
    "parquet": ("pyarrow",),
    "zarr": ("zarr",),
    **dict.fromkeys((".heic", ".heif"), ("pillow_heif",)),
    ".jp2": ("imagecodecs",),
    **dict.fromkeys((".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu"), ("openslide",)),
    **dict.fromkeys((".tif", ".tiff", ".svs"), ("tifffile", "imagecodecs")),
}
"""The modules that an image needs for each kind of store, and for each ending of a file's name."""


def need(module: str, kind: str) -> Any:
    """Import a module that reads a kind of data."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise MissingPackage(f"{how_to_install(kind)}.") from None


def how_to_install(kind: str) -> str:
    install = f"pip install {PACKAGES[kind]}"
    return f"to read this {kind}, run `{install}`, or build a new image with `hpc image`"
