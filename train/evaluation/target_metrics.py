"""Metrics for yes-or-no answers and for numbers. Each array is shaped (images, outputs)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Result = tuple[dict[str, float], dict[str, Any]]
"""The means over the outputs, and the values for each output."""

THRESHOLD = 0.5


def yes_or_no(probabilities: Floats, truth: Floats) -> Result:
    is_true, said = truth > 0, probabilities > THRESHOLD
    support, answers, right = is_true.sum(0), said.sum(0), (is_true & said).sum(0)
    given = np.where(is_true, probabilities, 1 - probabilities)
    each = {
        "precision": right / np.maximum(answers, 1),
        "recall": right / np.maximum(support, 1),
        "f1": 2 * right / np.maximum(support + answers, 1),
        "average_precision": np.array([*map(average_precision, probabilities.T, is_true.T)]),
    }
    summary, details = _summed_up(each)
    summary |= {"val_loss": float(-np.log(np.maximum(given, 1e-12)).mean())}
    return summary, details | {"support": support.tolist()}


def regression(predicted: Floats, truth: Floats) -> Result:
    squared, variance = ((predicted - truth) ** 2).mean(0), truth.var(0)
    unexplained = np.divide(squared, variance, out=(squared > 0) * 1.0, where=variance > 0)
    mae = np.abs(predicted - truth).mean(0)
    return _summed_up({"mae": mae, "rmse": np.sqrt(squared), "r2": 1 - unexplained})


def average_precision(scores: NDArray[Any], is_true: NDArray[np.bool_]) -> float:
    """Return the mean of the precision at each true image's score. Equal scores count together."""
    if not is_true.any():
        return 0.0
    own = np.sort(scores[is_true])
    above, true_above = (len(each) - np.searchsorted(each, own) for each in (np.sort(scores), own))
    return float((true_above / above).mean())


def _summed_up(each: dict[str, Floats]) -> Result:
    means = {name: float(values.mean()) for name, values in each.items()}
    return means, {name: values.tolist() for name, values in each.items()}
