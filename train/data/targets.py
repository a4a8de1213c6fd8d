"""What is predicted from an image: a class, yes or no, several tags, or numbers.

A source gives every label as text, and a list as JSON. This turns that text into numbers.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.formats.listing import in_words
from pipelines.formats.names import says
from pipelines.reading.outliers import FAR, USUAL_FILLS
from pipelines.stores.interface import Source
from train.settings.config import TargetKind, Targets
from train.settings.recipe import TrainingRecipe

Table = NDArray[np.float64]

FEW_VALUES = 20
"""So few different numbers may well be classes, whichever numbers they are."""

_QUANTITIES = ("count", "counts", "num", "year", "age", "size", "amount", "total", "days")
_BETWEEN_TAGS = r"[;|,]"
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")
"""A cell such as 1,250 is left out, since its comma may stand for thousands."""

_YES = ("1", "true", "yes", "y", "positive", "pos")


def measure(source: Source, recipe: TrainingRecipe) -> Targets:
    config, kept = recipe.train, recipe.train.targets
    counts = np.bincount(source.labels[source.labels >= 0], minlength=len(source.classes))
    targets = kept
    if kept.asked != config.target:
        kind = likely_kind(source, recipe) if config.target == "auto" else config.target
        names = _names(kind, source.classes, counts, recipe)
        targets = Targets(kind=kind, names=names, asked=config.target)
        if kind == "regression":
            values = table(source.classes, targets)
            refuse_strays(source, values)
            mean = counts @ values / counts.sum()
            std = np.sqrt(counts @ (values - mean) ** 2 / counts.sum())
            std[std == 0] = 1
            targets = replace(targets, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    return replace(targets, weights=_weights(config.class_weight, targets, source.classes, counts))


def table(labels: Sequence[str], targets: Targets) -> Table:
    """Return a row for each label, with a column for each of the model's outputs."""
    if targets.kind == "binary":
        return np.array([[_same(label, targets.names[0])] for label in labels], np.float64)
    rows = [_numbers(label) for label in labels]
    if targets.kind == "multilabel" and not _are_flags(rows):
        # An array in which each image has just one tag was read as numbered classes.
        tags = [
            {*_tags(label, spaced=label not in targets.names), f"label {label}"} for label in labels
        ]
        return np.array([[name in own for name in targets.names] for own in tags], np.float64)
    for label, row in zip(labels, rows, strict=True):
        if row is None or len(row) != len(targets.names) or not np.isfinite(row).all():
            count = f"{len(targets.names)} numbers" if targets.names[1:] else "a number"
            raise InputError(
                f'train.target is {targets.kind}, but the label "{label[:100]}" is not {count}.'
            )
    return np.array(rows, np.float64)


def in_a_sentence(targets: Targets) -> str:
    what = {
        "binary": f'whether the label is "{in_words(targets.names)}"',
        "multilabel": f"any of {in_words(targets.names)}",
        "regression": f"the value of {in_words(targets.names)}",
    }
    return f"The model predicts {what[targets.kind]}. train.target changes that."


def refuse_strays(source: Source, values: Table) -> None:
    """One wild label, such as a fill value, would set the scale, or else be most of the error."""
    few = 1 + len(values) // 100
    if len(values) <= 2 * few + 1:
        return
    low, high = np.sort(values, 0)[[few, -1 - few]]
    reach = np.where(np.isin(values, USUAL_FILLS), 1, FAR) * (high - low)
    is_stray = (np.maximum(low - values, values - high) > reach) & (high > low)
    if len(strays := np.flatnonzero(is_stray.any(1)[source.labels] & (source.labels >= 0))):
        name, label = source.name(int(strays[0])), source.classes[source.labels[strays[0]]]
        raise InputError(
            f"{name} has the label {label[:100]}, far beyond all the others.\n"
            "If it is unknown, leave it empty. If it is right, train on the labels' logarithm."
        )


def likely_kind(source: Source, recipe: TrainingRecipe) -> TargetKind:
    labels, rows = source.classes, [_numbers(label) for label in source.classes]
    values = [value for row in rows for value in row or ()] if all(rows) else []
    has_fractions = any(value % 1 for value in values)
    if all(_list(label) is not None for label in labels):
        if not values or _are_flags(rows) or len({len(row or ()) for row in rows}) > 1:
            return "multilabel"
        if has_fractions or recipe.data.labels[1:]:
            return "regression"
        raise _question(labels, "regression", "multilabel")
    if values and any(map(_DECIMAL_COMMA.fullmatch, labels)):  # 1,3 may be two tags.
        raise _question(labels, "regression", "multilabel")
    if has_fractions and len(labels) > FEW_VALUES:
        return "regression"
    if values and len(labels) > 2 and not _are_classes(values, source):
        raise _question(labels, "regression", "class")
    if _are_tags(labels):
        return "multilabel"
    has_one_output = len(labels) == 2 and recipe.views.kind == "none" and recipe.needs_labels
    return "binary" if has_one_output else "class"


def _are_tags(labels: Sequence[str]) -> bool:
    """Whether labels such as `cloud;rain` combine a few tags, which also come in other places."""
    parts = [[tag.strip() for tag in re.split("[;|]", label)] for label in labels]
    return bool({own[0] for own in parts} & {tag for own in parts for tag in own[1:]} - {""})


def _question(labels: Sequence[str], *kinds: TargetKind) -> InputError:
    return InputError(
        f"the labels are numbers such as {in_words(labels)}, which may be amounts or not.\n"
        f"Set train.target to {' or to '.join(kinds)}."
    )


def _are_classes(values: Sequence[float], source: Source) -> bool:
    """Classes are folders, or small whole numbers that come often and leave few gaps."""
    columns = source.layout.labels if source.layout else ()
    if not columns and not (source.layout and source.layout.format == "filelist"):
        return True
    if any(value % 1 for value in values) or any(says(name, _QUANTITIES) for name in columns):
        return False
    are_few, are_dense = len(values) <= FEW_VALUES, max(values) < 2 * len(values)
    if 2 * len(values) > (source.labels >= 0).sum():
        return are_few and are_dense
    return are_dense or (are_few and max(map(abs, values)) < 1000)


def _names(
    kind: TargetKind, labels: Sequence[str], counts: NDArray[np.int64], recipe: TrainingRecipe
) -> tuple[str, ...]:
    columns = recipe.data.labels
    if kind == "class":
        return ()
    if kind == "binary":
        if len(labels) != 2:
            raise InputError(f"train.target is binary, but the labels are {in_words(labels)}.")
        yes = [label for label in labels if label.lower() in _YES]
        return (yes[0] if len(yes) == 1 else labels[1 - int(counts[::-1].argmin())],)
    rows = [_numbers(label) for label in labels]
    if kind == "multilabel" and not _are_flags(rows):
        spaced = _are_spaced(labels) if recipe.train.split_tags is None else recipe.train.split_tags
        return tuple(sorted({tag for label in labels for tag in _tags(label, spaced=spaced)}))
    count = len(rows[0] or [0])
    numbered = [f"label {number}" for number in range(count)] if count > 1 else ["the label"]
    return tuple(columns if len(columns) == count else numbered)


def _weights(
    wanted: str | tuple[float, ...],
    targets: Targets,
    labels: Sequence[str],
    counts: NDArray[np.int64],
) -> tuple[float, ...]:
    names = targets.names or labels
    if wanted and targets.kind == "regression":
        raise InputError("train.class_weight is set, but the targets are numbers and not classes.")
    if wanted == "balanced" and targets.kind == "class":
        return tuple((counts.sum() / len(counts) / np.maximum(counts, 1)).tolist())
    if wanted == "balanced":
        positives = counts @ table(labels, targets)
        return tuple((np.maximum(counts.sum() - positives, 1) / np.maximum(positives, 1)).tolist())
    assert not isinstance(wanted, str)
    if len(wanted) == 1 and targets.kind != "class":
        return wanted * len(names)
    if wanted and len(wanted) != len(names):
        raise InputError(f"train.class_weight needs a value for each of {in_words(names)}.")
    return wanted


def _list(label: str) -> list[object] | None:
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"\[[-+\d.e\s]+\]", label):  # NumPy prints a row with no commas.
            return [*label[1:-1].split()]
        if label.startswith("["):
            return list(json.loads(label.replace("'", '"') if '"' not in label else label))
    return None


def _numbers(label: str) -> list[float] | None:
    words = {"true": 1.0, "false": 0.0}
    with contextlib.suppress(ValueError):
        cells = [label] if (given := _list(label)) is None else map(str, given)
        plain = (x.replace(",", ".") if _DECIMAL_COMMA.fullmatch(x) else x.lower() for x in cells)
        return [words[cell] if cell in words else float(cell) for cell in plain]
    return None


def _are_spaced(labels: Sequence[str]) -> bool:
    """Tags combine, so that their words are fewer than the labels, or are also labels alone."""
    if any(_list(label) is not None or re.search(_BETWEEN_TAGS, label) for label in labels):
        return False
    words = {word for label in labels if " " in label for word in label.split()}
    if all(word.isdecimal() for word in words):
        return True
    if words & {*labels} or len(words) <= sum(" " in label for label in labels):
        example = next(label for label in labels if " " in label)
        raise InputError(
            f'the label "{example[:100]}" may be one tag, or a tag for each word.\n'
            "Set train.split_tags to false or to true."
        )
    return False


def _tags(label: str, *, spaced: bool) -> list[str]:
    if (given := _list(label)) is not None:
        return list(map(str, given))
    if spaced and not re.search(_BETWEEN_TAGS, label):
        return label.split()
    return [tag.strip() for tag in re.split(_BETWEEN_TAGS, label) if tag.strip()]


def _are_flags(rows: Sequence[list[float] | None]) -> bool:
    """Whether each label is a row of 0 and 1, with one for each tag."""
    lengths = {len(row or ()) for row in rows}
    return len(lengths) == 1 and min(lengths) > 1 and all({*(row or ())} <= {0, 1} for row in rows)


def _same(label: str, other: str) -> bool:
    return label == other or (label.lower() in _YES and other.lower() in _YES)
