"""Each task's metrics, as functions of how often each image counts.

With counts of 1 they give the scores, and with those of a bootstrap resample they give its scores.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc.process import heartbeat

Floats = NDArray[Any]
Classes = NDArray[np.int64]

Metrics = Callable[[Floats], dict[str, Floats]]
"""It takes counts, shaped (resamples, images), and gives each metric for each resample."""

Measured = tuple[Metrics, dict[str, Any]]
"""The second part has the values for each class or output."""

THRESHOLD = 0.5


class Answers(NamedTuple):
    """All that most metrics of classes need of each image's probabilities."""

    predicted: Classes
    confidence: Floats
    given: Floats
    """The probability of the true class."""

    in_top_five: NDArray[np.bool_]

    @classmethod
    def of(cls, probabilities: Floats, truth: Classes) -> "Answers":
        predicted, given = probabilities.argmax(1), probabilities[np.arange(len(truth)), truth]
        # A tie counts against the true class: under kNN, most classes get no vote at all.
        in_top_five = ((probabilities >= given[:, None]).sum(1) <= 5) | (predicted == truth)
        return cls(predicted, probabilities.max(1), given, in_top_five)

    @classmethod
    def joined(cls, pieces: Iterable["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


def means(**of_each_image: Floats) -> Metrics:
    return lambda counts: {name: counts @ x / counts.sum(1) for name, x in of_each_image.items()}


def together(*parts: Metrics) -> Metrics:
    return lambda counts: {name: x for part in parts for name, x in part(counts).items()}


def classification(found: Answers, truth: Classes, classes: int) -> Measured:
    """Precision, recall and F1 are means over the classes that occur or were predicted, and
    balanced accuracy is the mean recall of those that occur."""
    is_right = found.predicted == truth

    def tallies(counts: Floats) -> list[Floats]:
        columns = ((counts * is_right, truth), (counts, truth), (counts, found.predicted))
        return [np.array([np.bincount(x, row, classes) for row in own]) for own, x in columns]

    def by_class(counts: Floats) -> dict[str, Floats]:
        right, support, answers = tallies(counts)
        each = _precision_and_recall(right, support, answers)
        averaged = {name: x.mean(1, where=support + answers > 0) for name, x in each.items()}
        return {"balanced_accuracy": each["recall"].mean(1, where=support > 0), **averaged}

    plain = means(top1=is_right, top5=found.in_top_five, loss=_log_losses(found.given))
    right, support, answers = (each[0] for each in tallies(np.ones((1, len(truth)))))
    each = _precision_and_recall(right, support, answers) | {"support": support.astype(int)}
    pairs, counts = np.unique(np.stack([truth, found.predicted], 1), axis=0, return_counts=True)
    return together(plain, by_class), _listed(
        each | {"confusion": np.column_stack([pairs, counts])}
    )


def yes_or_no(probabilities: Floats, is_true: NDArray[np.bool_]) -> Measured:
    """Both are shaped (images, tags). Each metric is a mean over the tags."""
    said = probabilities > THRESHOLD
    tallies = [each.astype(np.float64) for each in (is_true & said, is_true, said)]

    def by_tag(counts: Floats) -> dict[str, Floats]:
        each = _precision_and_recall(*(counts @ x for x in tallies))
        return {name: values.mean(1) for name, values in each.items()}

    losses = _log_losses(np.where(is_true, probabilities, 1 - probabilities)).mean(1)
    ranked, each = ranking(
        zip(probabilities.T, is_true.T, strict=True), "average_precision", "auroc"
    )
    each = _precision_and_recall(*(x.sum(0) for x in tallies)) | each | {"support": is_true.sum(0)}
    return together(ranked, by_tag, means(loss=losses)), _listed(each)


def regression(predicted: Floats, truth: Floats) -> Measured:
    """Both are shaped (images, outputs). Each metric is a mean over the outputs."""
    errors, centred = predicted - truth, truth - truth.mean(0)
    columns = np.abs(errors), errors**2, centred, centred**2

    def by_output(counts: Floats) -> dict[str, Floats]:
        mae, squared, mean, square = (counts @ x / counts.sum(1)[:, None] for x in columns)
        variance = square - mean**2
        varies = variance > 1e-12 * square
        unexplained = np.divide(squared, variance, out=(squared > 0) * 1.0, where=varies)
        return {"mae": mae, "rmse": np.sqrt(squared), "r2": 1 - unexplained}

    each = {name: x[0] for name, x in by_output(np.ones((1, len(truth)))).items()}
    return lambda counts: {name: x.mean(1) for name, x in by_output(counts).items()}, _listed(each)


def segmentation(right: Floats, true: Floats, predicted: Floats) -> Measured:
    """Each has an image's pixels of each class. They are summed over the set before any ratio is
    taken, and the means are over the classes that occur or were predicted."""

    def overall(counts: Floats) -> dict[str, Floats]:
        both, either = counts @ right, counts @ (true + predicted)
        each = {"miou": _share(both, either - both), "dice": _share(2 * both, either)}
        averaged = {name: _share(x.sum(1), (either > 0).sum(1)) for name, x in each.items()}
        return averaged | {"pixel_accuracy": _share(both.sum(1), either.sum(1) / 2)}

    iou = _share(right.sum(0), (true + predicted - right).sum(0))
    return overall, _listed({"iou": iou, "pixels": true.sum(0)})


def ranking(
    columns: Iterable[tuple[Floats, NDArray[np.bool_]]], *names: str
) -> tuple[Metrics, dict[str, Floats]]:
    """Return `auroc` or `average_precision` as means over some outputs, and each output's value.

    To rank every output again in every resample would take hours with many classes. So a resample
    moves a metric by its derivative by each image's count.
    """
    values: dict[str, list[float]] = {name: [] for name in names}
    slopes: dict[str, Any] = dict.fromkeys(names, 0.0)
    for scores, is_true in columns:
        heartbeat.beat("ranking the scored images", alone=True)
        for name in names:
            value, slope = (_auroc if name == "auroc" else _average_precision)(scores, is_true)
            values[name].append(value)
            slopes[name] += slope
    defined = {name: [x for x in own if not np.isnan(x)] for name, own in values.items()}

    def linearised(counts: Floats) -> dict[str, Floats]:
        return {
            name: (sum(own) + (counts - 1) @ slopes[name]) / len(own)
            for name, own in defined.items()
            if own
        }

    return linearised, {name: np.array(own) for name, own in values.items()}


def _auroc(scores: Floats, is_true: NDArray[np.bool_]) -> tuple[float, Floats]:
    """It is the share of the pairs of a true and a false image that are in the right order."""
    true, false = np.sort(scores[is_true]), np.sort(scores[~is_true])
    if not (len(true) and len(false)):
        return np.nan, np.zeros(len(scores))

    def share_below(others: Floats, own: Floats) -> Floats:
        return (others.searchsorted(own) + others.searchsorted(own, "right")) / (2 * len(others))

    ordered = np.empty(len(scores))
    ordered[is_true] = share_below(false, scores[is_true])
    ordered[~is_true] = 1 - share_below(true, scores[~is_true])
    value = float(ordered[is_true].mean())
    return value, (ordered - value) / np.where(is_true, len(true), len(false))


def _average_precision(scores: Floats, is_true: NDArray[np.bool_]) -> tuple[float, Floats]:
    """It is the mean of the precision at each true image's score. Equal scores count together."""
    if not len(true := np.sort(scores[is_true])):
        return 0.0, np.zeros(len(scores))
    above, true_above = (len(each) - each.searchsorted(true) for each in (np.sort(scores), true))
    value = float((precisions := true_above / above).mean())
    # An image is among those above each true one whose score is no higher than its own.
    reached = true.searchsorted(scores, "right")
    gained, lost = (np.append(0, x.cumsum())[reached] for x in (1 / above, precisions / above))
    return value, (is_true * (precisions[reached - 1] - value + gained) - lost) / len(true)


def _precision_and_recall(right: Floats, support: Floats, answers: Floats) -> dict[str, Floats]:
    return {
        "precision": _share(right, answers),
        "recall": _share(right, support),
        "f1": _share(2 * right, support + answers),
    }


def _share(part: Floats, whole: Floats) -> Floats:
    return np.asarray(part / np.maximum(whole, 1))


def _log_losses(given: Floats) -> Floats:
    return np.asarray(-np.log(np.maximum(given, 1e-12, dtype=np.float64)))


def _listed(each: dict[str, Floats]) -> dict[str, Any]:
    """JSON has no NaN, so a value that is not defined becomes null."""
    return {name: np.where(np.isnan(x), np.array(None), x).tolist() for name, x in each.items()}
