"""Small DICOM, NIfTI and FITS files, written by their own libraries."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from astropy.io import fits
from numpy.testing import assert_allclose
from pydicom import uid
from pydicom.encaps import encapsulate

from pipelines.choices import Choices
from pipelines.decoding import decoders
from pipelines.reading.sources import open_source


def noise(*shape, dtype="u2", seed=0, below=250):
    return np.random.default_rng([seed, *shape]).integers(1, below, shape).astype(dtype)


def new(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def item(**elements):
    (found := pydicom.Dataset()).update(elements)
    return found


def dicom(name, stored=None, photometric="MONOCHROME2", bits=None, packed=None, **elements):
    """`packed` is a transfer syntax and each frame's compressed bytes."""
    about = item(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="2.25.1", PatientID="7")
    about.file_meta = pydicom.dataset.FileMetaDataset()
    about.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if stored is not None:
        about.set_pixel_data(stored, photometric, bits or 8 * stored.itemsize)
    about.update(elements)
    if packed:
        about.file_meta.TransferSyntaxUID = packed[0]
        about.PixelData = encapsulate(packed[1]) if packed[1] else about.PixelData
    about.save_as(new(name), enforce_file_format=True)
    return Path(name)


def nifti(name, stored, affine=None, scale=None, kind=nibabel.Nifti1Image):
    image = kind(stored, affine)
    if scale:
        image.header.set_slope_inter(*scale)
    image.to_filename(new(name))
    return Path(name)


def sky(name, *hdus):
    first = [] if isinstance(hdus[0], fits.PrimaryHDU) else [fits.PrimaryHDU()]
    fits.HDUList([*first, *hdus]).writeto(new(name))
    return Path(name)


def opened(path, split="train", **keys):
    return open_source(Path(path).absolute(), split, Choices(**keys))


def assert_images(source, expected, atol=0):
    """Each is read alone, and then all together."""
    every = range(len(source))
    assert len(source) == len(expected)
    for contents in ([source.fetch([at])[0] for at in every], source.fetch(every)):
        for content, image in zip(contents, expected, strict=True):
            assert not isinstance(content, Exception), content
            found = np.atleast_3d(decoders.decode(content).values)
            assert found.shape == np.atleast_3d(image).shape
            assert_allclose(found, np.atleast_3d(image), rtol=1e-6, atol=atol)


def reasons(source):
    """Return what is wrong with each image, or None."""

    def reason(at):
        try:
            source.read(at)
        except Exception as bad:
            return None if "unlike a photo" in str(bad) else str(bad)

    return [*map(reason, range(len(source)))]


def left_out(source):
    return {reason: found["count"] for reason, found in source.remarks.left_out.items()}
