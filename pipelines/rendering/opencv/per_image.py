"""What a worker of the opencv backend does to one image. It needs no torch, so workers start fast.

Each function writes into `out`, in uint8. Views are normalised later, on the model's device.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pipelines.decoding import images
from pipelines.decoding.images import BadImage, Sample
from pipelines.rendering.opencv.resampling import BICUBIC, BILINEAR, Pixels, Resize

Floats = NDArray[np.float32]

OVERSAMPLING = 4
"""A JPEG is decoded at a reduced scale only while each pixel of each view still spans so many
decoded pixels. With fewer, the decoder's own filter would show in the views."""

_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
"""These flags hold only the scale. Another flag asks for colour."""

_UNCHANGED_COLOR = np.eye(3).tolist()

cv2.setNumThreads(0)  # There is a worker for each core already.


def crops(
    sample: Sample, boxes: Floats, colors: Floats, lifts: Floats, sigmas: Floats,
    windows: NDArray[np.int32], flips: NDArray[np.int32], solarized: NDArray[np.int32], *,
    sizes: Sequence[int], resize: Resize, out: Pixels,
) -> None:  # fmt: skip
    """Render an image's views. The arguments are its rows of the arrays in `Views`."""
    crops, rest = list(zip(boxes.tolist(), sizes, strict=True)), out.reshape(-1)
    shrinking = min(min(box[2] - box[0], box[3] - box[1]) / size for box, size in crops)
    pixels, reduction = decode(sample, shrinking)
    crops = [([edge / reduction for edge in box], size) for box, size in crops]
    view: NDArray[Any]  # OpenCV does not say that it keeps the type.
    for n, view in enumerate(resize(pixels, crops, BICUBIC)):
        if (color := colors[n].tolist()) != _UNCHANGED_COLOR:
            offset = float(lifts[n] @ cv2.mean(view)[:3])
            view = cv2.transform(view, np.array([[*row, offset] for row in color]))
        if windows[n] > 1:
            # GaussianBlur would round its kernel to 8 bits, and takes twice as long.
            kernel = cv2.getGaussianKernel(int(windows[n]), float(sigmas[n]), cv2.CV_32F)
            view = cv2.sepFilter2D(view, -1, kernel, kernel)
        if solarized[n]:
            view = np.minimum(view, 255 - view)
        rest[: view.size] = (cv2.flip(view, 1) if flips[n] else view).ravel()
        rest = rest[view.size :]


def pyramid(sample: Sample, *, sides: Sequence[int], resize: Resize, out: Pixels) -> None:
    """Write the levels of foveation one after another, since they differ in size."""
    np.concatenate([level.ravel() for level in _levels(sample, sides, resize)], out=out)


def levels_in(packed: Pixels, sides: Sequence[int]) -> list[Pixels]:
    """Return the levels that `pyramid` wrote."""
    ends = np.cumsum([3 * side**2 for side in sides])
    parts = zip(np.split(packed, ends[:-1]), sides, strict=True)
    return [part.reshape(side, side, 3) for part, side in parts]


def fixations(
    sample: Sample, matrices: Floats, *, sides: Sequence[int], resize: Resize, out: Pixels
) -> None:
    """Do both stages of foveation. `matrices` is (fixation, level, 2, 3)."""
    levels = _levels(sample, sides, resize)
    for own, view in zip(matrices, out, strict=True):
        cut_windows(levels, own, out=view)


def cut_windows(levels: Sequence[Pixels], matrices: Floats, *, out: Pixels) -> None:
    """Cut one turned square from each level, and stack them along the channels."""
    # Our pixels have their centres at halves, and OpenCV's at whole numbers.
    shifted = matrices.astype(np.float64)
    shifted[..., 2] += (shifted[..., 0] + shifted[..., 1] - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for n, (level, matrix) in enumerate(zip(levels, shifted, strict=True)):
        out[..., 3 * n : 3 * n + 3] = cv2.warpAffine(level, matrix, out.shape[:2], flags=flags)


def _levels(sample: Sample, sides: Sequence[int], resize: Resize) -> list[Pixels]:
    pixels, reduction = decode(sample, shrinking=min(sample.height, sample.width) / max(sides))
    whole = (0, 0, sample.height / reduction, sample.width / reduction)
    return list(resize(pixels, [(whole, side) for side in sides], BILINEAR))


def decode(sample: Sample, shrinking: float = 1) -> tuple[Pixels, int]:
    """Return upright RGB pixels, and the factor by which they are smaller than the image.

    `shrinking` is the least factor by which the caller will shrink them.
    """
    if sample.data.ndim == 3:
        return sample.data, 1
    if not images.is_jpeg(sample):
        return np.asarray(images.picture(sample)), 1
    reduction = next((n for n in _REDUCED if _may_reduce(sample, n, shrinking)), 1)
    pixels = cv2.imdecode(sample.data, cv2.IMREAD_COLOR_RGB | _REDUCED.get(reduction, 0))
    expected = (-(-sample.height // reduction), -(-sample.width // reduction), 3)
    if pixels is None or pixels.shape != expected:
        raise BadImage("OpenCV can't decode it")
    return np.asarray(pixels, np.uint8), reduction


def _may_reduce(sample: Sample, factor: int, shrinking: float) -> bool:
    if factor * OVERSAMPLING > shrinking:
        return False
    # A side that does not divide is padded at its end, which a rotation could move to its start.
    divides = sample.height % factor == sample.width % factor == 0
    return divides or images.is_plain_jpeg(sample)
