"""Large images in each format, written by that format's own library."""

from pathlib import Path

import h5py
import numpy as np
import rasterio
import tifffile
import zarr
from PIL import Image
from pydicom import uid

from tests.driver import photo
from tests.pipelines.stores.scans.writing import dicom, item

GLASS = 243


def tissue(seed, height, width):
    """It is darker than glass everywhere, and has detail at every scale."""
    noise = np.random.default_rng(seed).integers(0, 20, (height, width, 3))
    return (30 + 0.5 * np.asarray(photo(seed, height, width)) + noise).astype(np.uint8)


def halved(values):
    height, width = (length // 2 for length in values.shape[:2])
    blocks = values[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1)
    return blocks.mean((1, 3)).round().astype(values.dtype)


def slide(path, pixels, microns=0.5, levels=3, compression="zlib"):
    """Write Aperio's kind of file, with a thumbnail among its levels."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    about = f"Aperio Image Library\r\n{pixels.shape[1]}x{pixels.shape[0]}|AppMag = 20"
    about += f"|MPP = {microns}" * bool(microns)
    options = {"metadata": None, "description": about, "photometric": "rgb"}
    with tifffile.TiffWriter(path) as file:
        for level in range(levels):
            file.write(pixels, tile=(48, 48), compression=compression, **options)
            if not level:
                file.write(pixels[::8, ::8], **options)
            pixels = halved(pixels)
    return path


def dicom_slide(folder, pixels, patient):
    """Write a file for each of two levels. Each has one frame."""
    series = uid.generate_uid()
    for name, level, kind in (("a", pixels, "NONE"), ("b", halved(pixels), "RESAMPLED")):
        spacing = item(PixelSpacing=[0.0005 * len(pixels) / len(level)] * 2)
        dicom(
            f"{folder}/{name}.dcm", level, "RGB", PatientID=patient, SeriesInstanceUID=series,
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage, SOPInstanceUID=uid.generate_uid(),
            ImageType=["DERIVED", "PRIMARY", "VOLUME", kind], NumberOfFrames=1,
            TotalPixelMatrixRows=len(level), TotalPixelMatrixColumns=level.shape[1],
            DimensionOrganizationType="TILED_FULL",
            SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[spacing])],
        )  # fmt: skip


def on_glass(seed, side=256):
    """The tissue is a square whose edges lie between those of tiles of 32 pixels."""
    pixels = np.full((side, side + 64, 3), GLASS, np.uint8)
    pixels[40 : side - 40, 72:side] = tissue(seed, side - 80, side - 72)
    return pixels


def scene(path, values, metres=10, overviews=(), scales=None, **options):
    height, width, bands = values.shape
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    options |= {"crs": "EPSG:32633", "transform": rasterio.Affine(metres, 0, 5e5, 0, -metres, 5e6)}
    options |= {"tiled": True, "blockxsize": 48, "blockysize": 48, "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", width, height, bands, **options) as file:
        file.write(np.moveaxis(values, -1, 0))
        file.build_overviews(overviews, rasterio.enums.Resampling.average)
        file.scales = scales or file.scales
    return path


def ome_zarr(path, values, microns=0.5, mask=None):
    def pyramid(group, levels):
        axes = [{"name": "c"}, *({"name": each, "unit": "nanometer"} for each in "yx")]
        sets = []
        for number, level in enumerate(levels):
            group.create_array(str(number), data=np.moveaxis(level, -1, 0), chunks=(1, 48, 48))
            scale = {"type": "scale", "scale": [1, *[1000 * microns * 2**number] * 2]}
            sets.append({"path": str(number), "coordinateTransformations": [scale]})
        group.attrs["ome"] = {"multiscales": [{"axes": axes, "datasets": sets}]}

    pyramid(top := zarr.open_group(path, mode="w"), [values, halved(values)])
    if mask is not None:
        pyramid(top.create_group("labels").create_group("cells"), [mask[..., None]])
    return path


def ome_tiff(path, values, microns=0.5):
    about = {"axes": "CYX", "PhysicalSizeX": microns, "PhysicalSizeY": microns}
    options = {"tile": (48, 48), "photometric": "minisblack", "compression": "zlib"}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(np.moveaxis(values, -1, 0), subifds=1, metadata=about, **options)
        file.write(np.moveaxis(halved(values), -1, 0), subfiletype=1, **options)
    return path


def tagged_tiff(path, values, microns=0.5):
    options = {"tile": (48, 48), "resolution": (1e4 / microns,) * 2, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as file:
        file.write(values, subifds=1, **options)
        file.write(halved(values), subfiletype=1, **options)
    return path


def hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("picture", data=values, chunks=(48, 48, 1))
        file["wavelengths"] = np.arange(values.shape[2])


PYRAMIDS = {
    "a.svs": slide,
    "a.ome.tif": ome_tiff,
    "tagged.tif": tagged_tiff,
    "a.zarr": ome_zarr,
    "scene.tif": lambda path, values: scene(path, values, 0.5, [2]),
}
"""Each has pixels of 0.5, and a level of half its size."""

FLAT = {
    "strips.tif": lambda path, x: tifffile.imwrite(path, x, rowsperstrip=7, compression="lzw"),
    "plain.tif": lambda path, x: tifffile.imwrite(path, x, byteorder=">"),
    "planar.tif": lambda path, x: tifffile.imwrite(
        path, np.moveaxis(x, -1, 0), photometric="rgb", planarconfig="separate"
    ),
    "a.npy": lambda path, x: np.save(path, np.moveaxis(x, -1, 0)),
    "plain.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(48, 48, 3)),
    "a.h5": hdf5,
    "a.png": lambda path, x: Image.fromarray(x).save(path),
}
