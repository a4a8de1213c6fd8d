"""The libraries that only some kinds of data need."""

import importlib
from typing import Any

from hpc.errors import MissingPackage

PACKAGES = {
    "HDF5": "h5py hdf5plugin",
    "HEIC": "pillow-heif",
    "JPEG 2000": "imagecodecs",
    "Parquet": "pyarrow",
    "TIFF": "tifffile imagecodecs",
    "Zarr": "zarr",
}


def need(module: str, kind: str) -> Any:
    """Import a module that reads a kind of data."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise MissingPackage(f"{how_to_install(kind)}.") from None


def how_to_install(kind: str) -> str:
    packages = PACKAGES[kind]
    options = " ".join(f"--pip {package}" for package in packages.split())
    return f"to read this {kind}, run `pip install {packages}`, or `hpc image` with `{options}`"
