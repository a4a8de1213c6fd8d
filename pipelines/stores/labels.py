"""Labels as text, however a store or a Dataset holds them."""

import contextlib
import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.formats.listing import Remarks, in_words


class Labels(NamedTuple):
    texts: Sequence[str]
    numbers: NDArray[Any]
    """Each row's place in `texts`, or -1."""


def in_order(labels: Iterable[str]) -> tuple[list[str], NDArray[np.int32]]:
    """Return the classes in order, and each label's place among them. -1 stays -1."""
    names = [unicodedata.normalize("NFC", label) for label in labels]  # macOS splits accents off.
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    place = {name: number for number, name in enumerate(classes)}
    return classes, np.array([*(place[name] for name in names), -1], np.int32)


def labels_from(
    values: Any, remarks: Remarks, names: Sequence[str] = (), first: int | None = None
) -> Labels:
    """Turn an array into text, as a table would have it. A row of numbers becomes a JSON list.

    `names` are those of the classes, and `first` is the number of the first, as `data.first_label`.
    """
    values = np.asarray(values)
    if values.dtype.kind in "OSUT":
        return labels_of_texts([text_of(value) for value in values.reshape(len(values)).tolist()])
    values = values.reshape(len(values), -1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values, first = values.argmax(1)[:, None], 0  # They are one-hot.
    known = ~np.isnan(values).any(1)
    is_class = values.shape[1] == 1 and (values.dtype.kind == "i" or bool(names))
    is_class = is_class and values[known].min(initial=0) == -1
    if is_class and (names or not np.isin(values, (-1, 1)).all()):
        known = values[:, 0] >= 0
        remarks.note("-1 counts as no label. To keep it, store the labels as floats.")
    numbers = np.full(len(values), -1, np.int64)
    distinct, places = np.unique(values[known], axis=0, return_inverse=True)
    numbers[known] = places.ravel()
    cells = [[str(value).removesuffix(".0") for value in row] for row in distinct]
    texts = [row[0] if len(row) == 1 else f"[{', '.join(row)}]" for row in cells]
    if first is None and names and str(len(names)) in texts and "0" not in texts:
        raise InputError(
            f"a label is {len(names)}, but the classes ({in_words(names)}) count from 0 to "
            f"{len(names) - 1}.\n"
            f"If 1 means {names[0]}, set data.first_label=1. If not, set it to 0."
        )
    named = {str(number): name for number, name in enumerate(names, first or 0)}
    return Labels([named.get(text, text) for text in texts], numbers)


def labels_of_values(
    values: Sequence[Any], remarks: Remarks, names: Sequence[str] = (), first: int | None = None
) -> Labels:
    """Do the same for a list, in which None is no label."""
    known = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    places = [at for at, value in enumerate(known) if value is not None]
    with contextlib.suppress(ValueError):  # They are lists of different lengths.
        if (
            places
            and (array := np.array([known[at] for at in places])).dtype.kind in "buif"
            and array.size
        ):
            texts, own = labels_from(array, remarks, names, first)
            numbers = np.full(len(known), -1, np.int64)
            numbers[places] = own
            return Labels(texts, numbers)
    return labels_of_texts([text_of(value) for value in known])


def labels_of_texts(texts: Sequence[str | None]) -> Labels:
    places: dict[str, int] = {}
    numbers = [places.setdefault(text, len(places)) if text else -1 for text in texts]
    return Labels(list(places), np.array(numbers, np.int64))


def text_of(value: Any) -> str | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, list | tuple):
        return json.dumps(value)
    if value is None or value != value:  # NaN
        return None
    if isinstance(value, bool | float) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()
