"""Labels as text, however a store or a Dataset holds them."""

import contextlib
import io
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

    names: Sequence[str] = ()
    """The names of the classes, if the texts are their numbers."""

    def named(self, first: int | None) -> "Labels":
        """`first` is the number of the first class, as `data.first_label`."""
        names = {str(number): name for number, name in enumerate(self.names, first or 0)}
        return Labels([names.get(text, text) for text in self.texts], self.numbers)

    def repeated(self, times: int) -> "Labels":
        return self._replace(numbers=self.numbers.repeat(times))


def joined(parts: Sequence[Labels]) -> Labels:
    firsts = np.cumsum([0, *(len(each.texts) for each in parts)])
    numbers = [
        np.where(x.numbers < 0, -1, x.numbers + at) for x, at in zip(parts, firsts, strict=False)
    ]
    return Labels(
        [x for each in parts for x in each.texts], np.concatenate(numbers), parts[0].names
    )


def first_of(parts: Iterable[Labels]) -> int | None:
    """Return the number of the first class that a set names, or None if it names none.

    It is 0, unless the names fit the labels one for one only when they count from 1.
    """
    seen: set[str] = set()
    names: Sequence[str] = ()
    for texts, _, names in parts:
        seen |= {*texts}
        if not names or "0" in seen:
            break
    if not names:
        return None
    if "0" in seen or str(len(names)) not in seen:
        return 0
    if seen == {str(number + 1) for number in range(len(names))}:
        return 1
    raise InputError(
        f"a label is {len(names)}, but the classes ({in_words(names)}) count from 0 to "
        f"{len(names) - 1}.\n"
        f"If 1 means {names[0]}, set data.first_label=1. If not, set it to 0."
    )


def value_of_array(content: bytes, title: str) -> Any:
    """Return the number, the text or the list that an .npy file holds."""
    try:
        values = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{title} can't be read as an array: {error}") from None
    return text_of(values.item()) if values.size == 1 else values.squeeze().tolist()


def in_order(labels: Iterable[str]) -> tuple[list[str], NDArray[np.int32]]:
    """Return the classes in order, and each label's place among them. -1 stays -1."""
    names = [unicodedata.normalize("NFC", label) for label in labels]  # macOS splits accents off.
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    place = {name: number for number, name in enumerate(classes)}
    return classes, np.array([*(place[name] for name in names), -1], np.int32)


def labels_from(values: Any, remarks: Remarks, names: Sequence[str] = ()) -> Labels:
    """Turn an array into text, as a table would have it. A row of numbers becomes a JSON list."""
    values = np.asarray(values)
    if values.dtype.kind in "OSUT":
        return labels_of_texts([text_of(value) for value in values.reshape(len(values)).tolist()])
    values = values.reshape(len(values), -1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        return labels_from(values.argmax(1), remarks, names).named(0)  # They are one-hot.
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
    return Labels(texts, numbers, names)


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
            own = labels_from(array, remarks, names)
            numbers = np.full(len(known), -1, np.int64)
            numbers[places] = own.numbers
            return own._replace(numbers=numbers)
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
