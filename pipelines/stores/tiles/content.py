"""Telling content from background and from no-data, in a small picture of a whole image."""

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.decoded import Values

Flags = NDArray[np.bool_]

GLASS, STAIN, UNLIT = 200, 20, 16
"""In 8-bit RGB, glass is at least so bright in each colour. Tissue is so much darker than the glass
in some colour, and what a scanner has filled in is darker than the last in all."""

DARK, FAINTEST, NOISES = 0.25, 0.05, 6
"""A background is dark if it has under this share of the brightest signal. A signal has at least
the second share of that, and lies so many deviations of the noise above the background."""


def in_picture(values: Values, *, is_scene: bool, is_rgb: bool, reach: int) -> Flags:
    """`values` has NaN for no data. A fluorescent signal counts for `reach` pixels around it, since
    the cell about a nucleus is dark too."""
    import cv2

    known: Flags = np.asarray(~np.isnan(values).all(2))
    values = np.nan_to_num(values)
    filled: Flags = known & values.any(2)  # Zeros pad a scene, whether or not it says so.
    if is_scene or not filled.any():
        return filled
    if is_rgb and np.median(values[filled].max(1)) > 4 * UNLIT:
        glass = np.percentile(values[filled], 95, axis=0)
        is_stained = (values < glass - STAIN).any(2) | (glass.min() < GLASS)
        return np.asarray(filled & is_stained & (values.max(2) > UNLIT))
    ground, peak = np.percentile(values[known], [5, 99.9], axis=0)
    if (ground >= DARK * peak).all():
        return filled
    darker = values[known][(values[known] <= np.median(values[known], axis=0)).all(1)]
    noise = np.median(np.abs(np.diff(darker, axis=0)), axis=0) if len(darker) > 1 else 0
    is_lit = (values > ground + np.maximum(NOISES * noise, FAINTEST * (peak - ground))).any(2)
    near = cv2.dilate(is_lit.astype(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))
    return np.asarray(known & near.astype(bool))
