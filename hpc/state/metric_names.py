"""The names of the scores, and how each is shown.

A name begins with what predicts, as in `knn_top1`. A supervised run's own last layer has no prefix.
In a record of several sets, a named set's scores are `NAME/knn_top1` and so on.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_OF_ANSWERS = ("precision", "recall", "f1", "auroc", "loss")
_BY_TASK = {
    "class": ("top1", "top5", "balanced_accuracy", *_OF_ANSWERS),
    "binary": ("average_precision", *_OF_ANSWERS),
    "multilabel": ("average_precision", *_OF_ANSWERS),
    "regression": ("mae", "rmse", "r2"),
    "masks": ("miou", "dice", "pixel_accuracy"),
}
TASKS = tuple(_BY_TASK)
_ERRORS = ("loss", "mae", "rmse")

ACCURACIES = {"top1": "classifier", "knn_top1": "kNN", "linear_top1": "linear"}
TITLES = ACCURACIES | {
    "average_precision": "average precision",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "knn_average_precision": "kNN AP",
    "linear_average_precision": "linear AP",
    "mae": "mean absolute error",
    "rmse": "RMSE",
    "r2": "R2",
    "knn_rmse": "kNN RMSE",
    "linear_rmse": "linear RMSE",
    "linear_r2": "linear R2",
    "miou": "mIoU",
}
"""These are the headline scores."""

MAIN = (
    "top1", "linear_top1", "knn_top1", "average_precision", "linear_average_precision",
    "knn_average_precision", "rmse", "linear_rmse", "knn_rmse", "miou",
)  # fmt: skip
"""Models are ranked by the first of these that a score has."""


def key_of(predictor: str, metric: str) -> str:
    if predictor != "classifier":
        return f"{predictor}_{metric}"
    return "val_loss" if metric == "loss" else metric  # "loss" marks a line of training.


def of_task(task: str, shots: Sequence[int], *, by_its_head: bool) -> list[str]:
    """Return the scores that a run gets during training."""
    if task == "masks":
        return list(_BY_TASK[task])
    if by_its_head:
        more = ["average_precision"] * (task == "class")
        return [key_of("classifier", metric) for metric in (*_BY_TASK[task], *more)]
    keys = [key_of(each, metric) for each in ("knn", "linear") for metric in _BY_TASK[task]]
    keys += [f"{count}shot_top1" for count in shots if task == "class"]
    return [key for key in keys if key != "knn_loss"]


def main_key(score: Mapping[str, Any]) -> str | None:
    return next((key for key in MAIN if key in score), None)


def headline_keys(score: Mapping[str, Any]) -> list[str]:
    titles = ACCURACIES if ACCURACIES.keys() & score.keys() else TITLES
    return [key for key in titles if key in score]


def headline_scores(score: Mapping[str, Any]) -> dict[str, str]:
    """Return the headline scores as text, by their titles."""
    return {TITLES[key]: as_text(key, score[key]) for key in headline_keys(score)}


def sign(key: str) -> int:
    """Return 1 if a higher score is better, and -1 if a lower one is."""
    return -1 if key.endswith(_ERRORS) else 1


def is_a_share(key: str) -> bool:
    """Whether it lies between 0 and 1, and is shown in percent."""
    return not key.endswith((*_ERRORS, "r2"))


def as_text(key: str, value: float) -> str:
    return f"{value:.1%}" if is_a_share(key) else f"{value:.4g}"


def as_number(key: str, value: float, plus: str = "") -> str:
    """A share is given in points. With `plus`, a positive number has its sign too."""
    return f"{100 * value:{plus}.1f}" if is_a_share(key) else f"{value:{plus}.4g}"
