"""One array or table of a store, and its labels."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.formats.listing import Remarks


class Labels(NamedTuple):
    texts: Sequence[str]
    numbers: NDArray[Any]
    """Each row's place in `texts`, or -1."""


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str
    rows: int
    row_bytes: float
    read: Callable[[int, int], Any]
    """It returns the rows from a start to an end, each an array or a file's bytes."""

    chunk_starts: Sequence[int] = ()
    """Without chunks, any row can be read alone at no loss."""

    shape: tuple[int, ...] = ()
    """The shape of the array that the rows are cut from, if there is one."""

    encoded: bool = False
    labels: Labels | None = None


def labels_from(values: Any, remarks: Remarks, names: Sequence[str] = ()) -> Labels:
    """Turn an array into text, as a table would have it. A row of numbers becomes a JSON list."""
    values = np.asarray(values)
    if values.dtype.kind in "OSUT":
        return labels_of_texts([text_of(value) for value in values.reshape(len(values)).tolist()])
    values = values.reshape(len(values), -1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)[:, None]  # They are one-hot.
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
    first = int(str(len(names)) in texts and "0" not in texts)  # Some count their classes from 1.
    named = {str(number): name for number, name in enumerate(names, first)}
    return Labels([named.get(text, text) for text in texts], numbers)


def labels_of_values(values: Sequence[Any], remarks: Remarks, names: Sequence[str] = ()) -> Labels:
    """Do the same for a list, in which None is no label."""
    known = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    places = [at for at, value in enumerate(known) if value is not None]
    with contextlib.suppress(ValueError):  # They are lists of different lengths.
        if (
            places
            and (array := np.array([known[at] for at in places])).dtype.kind in "buif"
            and array.size
        ):
            texts, own = labels_from(array, remarks, names)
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
