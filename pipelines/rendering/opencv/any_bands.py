"""What a worker does to an image that is no 8-bit photo. It stays in float32, unclamped."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from pipelines.decoding import conversion
from pipelines.decoding.images import Sample
from pipelines.pixels import Pixels
from pipelines.rendering.opencv.per_image import Floats
from pipelines.rendering.opencv.resampling import resize_values

_BLURRED_AT_ONCE = 64
"""OpenCV has a limit on the channels of an image."""


def crops(
    sample: Sample, boxes: Floats, colors: Floats, lifts: Floats, sigmas: Floats,
    windows: NDArray[np.int32], flips: NDArray[np.int32], solarized: NDArray[np.int32], *,
    sizes: Sequence[int], pixels: Pixels, out: Floats,
) -> None:  # fmt: skip
    """Render and normalise an image's views. The arguments are its rows of `Views`."""
    rest, scale = out.reshape(-1), partial(conversion.scaled, pixels=pixels)
    for n, (box, size) in enumerate(zip(boxes.tolist(), sizes, strict=True)):
        view = _recolored(resize_values(sample.data, box, size, scale), colors[n], lifts[n])
        if windows[n] > 1:
            kernel = cv2.getGaussianKernel(int(windows[n]), float(sigmas[n]), cv2.CV_32F)
            for first in range(0, view.shape[2], _BLURRED_AT_ONCE):
                part = view[..., first : first + _BLURRED_AT_ONCE]
                part[:] = cv2.sepFilter2D(part, -1, kernel, kernel).reshape(part.shape)
        if solarized[n]:
            view = np.minimum(view, 1 - view)
        rest[: view.size] = conversion.normalized(
            view[:, ::-1] if flips[n] else view, pixels
        ).ravel()
        rest = rest[view.size :]


def _recolored(view: Floats, color: Floats, lift: Floats) -> Floats:
    """Without three channels, the matrix is a gain, and contrast is about each channel's mean."""
    if not lift.any() and (color == np.eye(3)).all():
        return view
    means = view.mean(0).mean(0)
    if view.shape[2] == 3:
        return np.asarray(view @ color.T + lift @ means)
    return np.asarray(view * color[0, 0] + lift.sum() * means)
