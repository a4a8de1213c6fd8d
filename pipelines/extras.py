"""The libraries that only some kinds of data need."""

import importlib
from typing import Any

from hpc.errors import MissingPackage

PACKAGES = {
    "Arrow file": "pyarrow",
    "AVIF": "imagecodecs",
    "compressed volume": "indexed-gzip",
    "DICOM": "pydicom imagecodecs",
    "FITS": "astropy indexed-gzip",
    "HDF5": "h5py hdf5plugin",
    "HEIC": "pillow-heif",
    "JPEG 2000": "imagecodecs",
    "MATLAB file": "scipy h5py",
    "NIfTI": "nibabel indexed-gzip",
    "Parquet": "pyarrow",
    "scene": "rasterio",
    "slide": "openslide-python openslide-bin",
    "TIFF": "tifffile imagecodecs",
    "Zarr": "zarr",
}

READERS = {
    "hdf5": ("h5py",),
    "matlab": ("scipy", "h5py"),
    **dict.fromkeys(("parquet", "arrow"), ("pyarrow",)),
    "zarr": ("zarr",),
    **dict.fromkeys((".heic", ".heif"), ("pillow_heif",)),
    ".jp2": ("imagecodecs",),
    **dict.fromkeys((".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu"), ("openslide",)),
    **dict.fromkeys((".tif", ".tiff", ".svs"), ("tifffile", "imagecodecs")),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), ("pydicom", "imagecodecs")),
    ".nii": ("nibabel",),
    ".nii.gz": ("nibabel", "indexed_gzip"),
    **dict.fromkeys((".fits", ".fit", ".fts", ".fz", ".fits.fz"), ("astropy",)),
    **dict.fromkeys((".fits.gz", ".fit.gz", ".fts.gz"), ("astropy", "indexed_gzip")),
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
