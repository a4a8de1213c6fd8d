"""A seeded bootstrap over the scored images, or over their groups where they have any."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpc.process import heartbeat
from hpc.state import intervals, metric_names
from train.evaluation.metrics import Metrics

RESAMPLES, AT_ONCE = 1000, 20
NORMAL_CUT = 1.959964
"""A normal distribution has 95% within so many deviations."""

COMPARED = ("top1", "balanced_accuracy", "auroc", "average_precision", "rmse", "r2", "miou", "dice")
"""A score keeps the resamples of these metrics and of `eval.best`, for comparisons in pairs."""

Units = NDArray[np.int64]
"""The number of each image's group, or of the image if it stands alone."""


def units_of(hashes: NDArray[np.uint64], groups: NDArray[np.uint64] | None) -> tuple[Units, str]:
    """Number the units by their images' hashes, so that neither names nor order matter.

    Also return a hash that is equal only for the same images in the same groups.
    """
    order, units = np.argsort(hashes, kind="stable"), np.empty(len(hashes), np.int64)
    in_order = np.arange(len(order)) if groups is None else groups[order]
    _, firsts, numbers = np.unique(in_order, return_index=True, return_inverse=True)
    units[order] = firsts.argsort().argsort()[numbers]
    content = hashes[order].astype("<u8").tobytes() + units[order].astype("<i8").tobytes()
    return units, hashlib.sha256(content).hexdigest()[:12]


def estimate(
    metrics: Metrics, units: Units, also_kept: str = ""
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each metric with its 95% interval, and what a comparison in pairs needs.

    One group can't tell how much groups differ, and so gives no interval.
    """
    values = {name: float(x[0]) for name, x in metrics(np.ones((1, len(units)))).items()}
    if len(sizes := np.bincount(units)) < 2:
        return values, {}
    random, pieces = np.random.RandomState(0), []  # NumPy will never change this one's numbers.
    for _ in range(RESAMPLES // AT_ONCE):
        heartbeat.beat("resampling the scores", alone=True)
        drawn = random.randint(len(sizes), size=(AT_ONCE, len(sizes)), dtype=np.int64)
        counts = np.array([np.bincount(each, minlength=len(sizes)) for each in drawn], np.float64)
        pieces.append(metrics(counts[:, units]))
    widening = _widening(sizes)
    scores, kept = dict[str, float](), dict[str, Any](widening=widening)
    for name, value in values.items():
        resampled = np.concatenate([each[name] for each in pieces]).astype(np.float32).tolist()
        low, high = _bounded(
            name, value, *intervals.interval(value, resampled, widening), len(units)
        )
        scores |= {name: value, f"{name}_low": low, f"{name}_high": high}
        if name.endswith(COMPARED) or name == also_kept:
            kept[name] = intervals.packed(resampled)
    return scores, kept


def _widening(sizes: Units) -> float:
    """With few groups, the resamples vary too little. This is Student's correction for that.

    Groups of unequal sizes count as fewer.
    """
    count = float(np.clip(float(sizes.sum()) ** 2 / np.square(sizes, dtype=float).sum(), 2, 2000))
    # If t is sqrt(count - 1) * tan(angle), the angle's density is this power of its cosine.
    angles = np.linspace(0, math.pi / 2, 20_000)
    mass = np.cumsum(np.cos(angles) ** (count - 2))
    return round(
        math.sqrt(count) * math.tan(np.interp(0.95 * mass[-1], mass, angles)) / NORMAL_CUT, 4
    )


def _bounded(name: str, value: float, low: float, high: float, images: int) -> tuple[float, float]:
    """No resample shows a kind of mistake that the images happen to lack. So a share of them gets
    at least the exact interval of a perfect score."""
    if not metric_names.is_a_share(name):
        return (low, min(high, 1.0)) if name.endswith("r2") else (max(low, 0.0), high)
    if name not in metric_names.of_task("masks", (), by_its_head=False):
        unseen = 0.025 ** (1 / images)
        low, high = min(low, value * unseen), max(high, 1 - (1 - value) * unseen)
    return max(low, 0.0), min(high, 1.0)
