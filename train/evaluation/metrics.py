"""Classification metrics: accuracy, loss, precision, recall, F1 and the confusion matrix."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EXAMPLES = 24


class Answers(NamedTuple):
    """All that the metrics need of each image's probabilities."""

    predicted: NDArray[np.int64]
    confidence: NDArray[Any]
    given: NDArray[Any]
    """The probability of the true class."""

    in_top_five: NDArray[np.bool_]

    @classmethod
    def of(cls, probabilities: NDArray[np.floating[Any]], truth: NDArray[np.int64]) -> "Answers":
        predicted, given = probabilities.argmax(1), probabilities[np.arange(len(truth)), truth]
        # A tie counts against the true class: under kNN, most classes get no vote at all.
        in_top_five = ((probabilities >= given[:, None]).sum(1) <= 5) | (predicted == truth)
        return cls(predicted, probabilities.max(1), given, in_top_five)

    @classmethod
    def joined(cls, pieces: Iterable["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


def classification(
    found: Answers, truth: NDArray[np.int64], classes: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the overall metrics, and the metrics of each class.

    Precision, recall and F1 are averaged over the classes that occur, or were predicted.
    """
    images, (predicted, _, given, in_top_five) = len(truth), found
    support, answers, right = (
        np.bincount(each, minlength=classes)
        for each in (truth, predicted, truth[predicted == truth])
    )
    per_class = {
        "precision": right / np.maximum(answers, 1),
        "recall": right / np.maximum(support, 1),
        "f1": 2 * right / np.maximum(support + answers, 1),
    }
    summary = {
        "top1": int(right.sum()) / images,
        "top5": int(in_top_five.sum()) / images,
        "loss": float(-np.log(np.maximum(given, 1e-12, dtype=np.float64)).mean()),
        **{name: float(each[support + answers > 0].mean()) for name, each in per_class.items()},
    }
    pairs, counts = np.unique(np.stack([truth, predicted], 1), axis=0, return_counts=True)
    details = {name: each.tolist() for name, each in (per_class | {"support": support}).items()}
    return summary, details | {"confusion": np.column_stack([pairs, counts]).tolist()}


def examples(
    found: Answers, truth: NDArray[np.int64], indices: NDArray[np.int64]
) -> list[dict[str, Any]]:
    """Return a few predictions, evenly spread over the images, for the report."""
    return [
        {
            "image": int(indices[at]),
            "truth": int(truth[at]),
            "predicted": int(found.predicted[at]),
            "confidence": round(float(found.confidence[at]), 4),
        }
        for at in np.unique(np.linspace(0, len(truth) - 1, EXAMPLES).astype(int))
    ]
