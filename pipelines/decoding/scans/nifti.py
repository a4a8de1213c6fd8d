"""NIfTI 1 and 2, read by nibabel. Each slice, at each time, is an image."""

import logging
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.decoding.scans.scan import Scan, count_of, plane_of, scaled
from pipelines.formats import Layout, signatures
from pipelines.formats.conventions import axes

nibabel = extras.need("nibabel", "NIfTI")
logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # Its lines name no file.

_AXES = "xyztccc"
"""The standard gives three axes to space, the fourth to time, and the rest to a voxel's values."""


def scan_of(file: Any, layout: Layout) -> Scan:
    is_second = signatures.start_of(file)[4:7] == b"n+2"
    header = (nibabel.Nifti2Header if is_second else nibabel.Nifti1Header).from_fileobj(file)
    shape = header.get_data_shape()
    if len(shape) < 2 or min(shape) < 1:
        raise BadImage(f"it is shaped {shape}, and is no image")
    letters = _letters(layout.axes, shape)
    slope, intercept = header.get_slope_inter()
    place = shape, header.get_data_dtype(), header.get_data_offset()
    stored = nibabel.arrayproxy.ArrayProxy(file, place, mmap=False)

    def read(number: int) -> Values:
        try:
            values = plane_of(stored, letters, number, "F")
        except (ValueError, OSError) as error:
            if "not enough data" in str(error) or str(error).startswith(("Expected", "Oh dear")):
                raise BadImage("it is cut short") from None
            raise
        if values.dtype.kind == "c":
            raise BadImage("it holds complex numbers")
        return _upright(scaled(values, slope or 1, intercept or 0), header, letters)

    return Scan(count_of(shape, letters), read, is_medical=True)


def _letters(given: str | None, shape: tuple[int, ...]) -> str:
    """`data.axes` may be meant for those files of a set that have more axes, as xyzc is."""
    if given and len(given) < len(shape):
        return axes.checked(given, "it", shape)
    own = (given or _AXES)[: len(shape)]
    return own if {*"xy"} <= {*own} else _AXES[: len(shape)]


def _upright(values: Values, header: Any, letters: str) -> Values:
    """Turn a slice as radiologists view it, and as DICOM stores it.

    Down and to the right, its axes then run towards the patient's feet, back or left.
    """
    down, across = letters.index("y"), letters.index("x")
    if not (header["sform_code"] or header["qform_code"]) or max(down, across) > 2:
        return values
    directions = nibabel.io_orientation(header.get_best_affine())[[down, across]]
    values = np.flip(values, tuple(np.flatnonzero(directions[:, 1] > 0)))
    return values.swapaxes(0, 1) if directions[0, 0] < directions[1, 0] else values
