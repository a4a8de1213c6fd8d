"""DICOM, read by pydicom. Each frame is an image."""

import io
import logging
import warnings
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.decoded import Values, check_bytes
from pipelines.decoding.images import BadImage, check_size
from pipelines.decoding.scans import dicom_codecs
from pipelines.decoding.scans.scan import Scan, scaled
from pipelines.formats import A_SLIDE, Layout

pydicom = extras.need("pydicom", "DICOM")
dicom_codecs.register(pydicom)

# Its lines name no file, and may quote a patient's name.
logging.getLogger("pydicom").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module="pydicom")

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def scan_of(file: Any, layout: Layout) -> Scan:
    header = _dataset(file, with_pixels=isinstance(file, io.BytesIO))
    syntax = header.file_meta.TransferSyntaxUID
    is_in_place = syntax != pydicom.uid.DeflatedExplicitVRLittleEndian
    if not is_in_place:
        header = _dataset(file, with_pixels=True)
    is_loaded = any(name in header for name in _PIXELS)
    has_pixels = is_loaded or bool(file.read(1))  # pydicom stops before the pixels, or at the end.
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")

    def read(frame: int) -> Values:
        if not (has_pixels and len(header)):  # pydicom drops all it has read if the end is missing.
            raise BadImage("it is cut short, or its pixels have been removed")
        if not (header.get("Rows") and header.get("Columns")):
            raise BadImage("its header does not give its size")
        check_size(header.Rows, header.Columns)
        check_bytes(4 * header.Rows * header.Columns * header.get("SamplesPerPixel", 1))
        source = header if is_loaded else file if header.preamble else _dataset(file, True)
        file.seek(0)
        return _true(dicom_codecs.frame_of(pydicom, source, syntax, frame), header, frame)

    if kind and not (has_pixels or "Image" in kind.name or "BitsAllocated" in header):
        return Scan(0, read, ["DICOM files that have no pixels"], is_medical=True)
    if kind == pydicom.uid.SegmentationStorage and layout.masks != ("none",):
        return Scan(0, read, ["DICOM segmentations (data.masks=none reads them)"], is_medical=True)
    if kind == pydicom.uid.VLWholeSlideMicroscopyImageStorage and not layout.tiling:
        raise InputError(f"it is {A_SLIDE}")
    frames = max(1, int(header.get("NumberOfFrames") or 1))
    patient = str(header.get("PatientID") or "").strip() if has_pixels else None
    return Scan(frames, read, is_medical=True, patient=patient)


def _dataset(file: Any, with_pixels: bool) -> Any:
    """An old file may have no meta information. pydicom then finds out how it is encoded."""
    file.seek(0)
    found = pydicom.dcmread(file, force=True, stop_before_pixels=not with_pixels)
    if not found.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little = found.original_encoding
        uid = pydicom.uid
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        found.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return found


def _true(stored: Values, header: Any, frame: int) -> Values:
    """Return colours as RGB, and grey values in the modality's own unit, with white highest."""
    photometric = header.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        return np.asarray(pydicom.pixels.apply_color_lut(stored, header)[..., :3])
    if stored.ndim == 3:
        return stored
    about, is_inverted = _transformation(header, frame), photometric == "MONOCHROME1"
    if tables := about.get("ModalityLUTSequence"):
        # pydicom subtracts in the type that it is given, which a 16-bit one would overflow.
        values = pydicom.pixels.apply_modality_lut(stored.astype(np.int64), about)
        values = 2 ** tables[0].LUTDescriptor[2] - 1 - values if is_inverted else values
        return np.atleast_3d(values)
    if is_inverted:
        black = 2**header.BitsStored - 1 if stored.dtype.kind == "u" else -1
        stored = -stored if stored.dtype.kind == "f" else black - stored
    slope, intercept = about.get("RescaleSlope") or 1, about.get("RescaleIntercept") or 0
    return np.atleast_3d(scaled(stored, float(slope), float(intercept)))


def _transformation(header: Any, frame: int) -> Any:
    """An enhanced file declares its scale for each frame, or once for all of them."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = [*own, *header.get("SharedFunctionalGroupsSequence", [])]
    found = (each for group in groups for each in group.get("PixelValueTransformationSequence", []))
    return next(found, header)
