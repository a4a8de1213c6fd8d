"""A user's own data: `data.format=module:name` gives a torch Dataset, or a Source."""

import contextlib
import hashlib
import io
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hpc.errors import InputError, Problem
from hpc.process import heartbeat
from hpc.settings.config import RunConfig
from hpc.state import user_code
from pipelines.choices import Choices
from pipelines.config import Location
from pipelines.decoding import decoders
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout, Split
from pipelines.formats.conventions import axes
from pipelines.formats.listing import Remarks, not_found, the_images
from pipelines.formats.names import IMAGE_NAMES, usual_labels
from pipelines.stores import storage
from pipelines.stores.interface import Source
from pipelines.stores.labels import first_of, in_order, labels_of_values, text_of


def open_dataset(location: Location, split: Split, choices: Choices, run: RunConfig) -> Source:
    name = str(choices.format)
    if choices.bands or (choices.axes or "yx") not in axes.PLAIN:
        raise InputError(f"each item of {name} must be one whole image, with axes cyx or yxc.")
    found = user_code.load("data.format", name, run)
    if callable(found):
        taken = user_code.parameters_of(found)
        first = [each for each in taken.values() if each.name != "split"][:1]
        wants_path = first and (isinstance(location, Path) or first[0].default is first[0].empty)
        options = {"split": split} if "split" in taken else {}
        found = found(*[location] * bool(wants_path), **options)
    if isinstance(found, Source):
        return found
    if not (hasattr(found, "__getitem__") and hasattr(found, "__len__") and len(found)):
        raise InputError(
            f"data.format is {name}, which must give a Dataset that has items, a length and "
            "numbered access. An IterableDataset can't be resumed, or shared among ranks."
        )
    return DatasetSource(found, f"{name} {split}", choices)


class DatasetSource(Source):
    """An item is an image, a pair of an image and its label, or a dictionary with both."""

    encoded = False

    def __init__(self, dataset: Any, title: str, choices: Choices) -> None:
        self._dataset, self._title, self._choices = dataset, title, choices
        is_safe = getattr(dataset, "thread_safe", False)
        self._turn = contextlib.nullcontext() if is_safe else threading.Lock()
        self.remarks = Remarks()
        first = self._first_good()
        (image, label), (again, _) = self._item(first), self._item(first)
        if np.asarray(image).tobytes() != np.asarray(again).tobytes():
            self.remarks.note(
                f"{title} gives another item each time, so the run can't be repeated exactly. "
                "Move its random changes to views.transform."
            )
        has_labels = label is not None or isinstance(dataset[first], tuple | list)
        wants_labels = has_labels and choices.labels != ("none",)
        values = self._labels() if wants_labels else [None] * len(dataset)
        classes = getattr(dataset, "classes", None)
        names = [] if classes is None else [*map(str, classes)]
        found = labels_of_values(values, self.remarks, names)
        first_label = first_of([found]) if choices.first_label is None else choices.first_label
        texts, numbers, _ = found.named(first_label)
        self.layout = Layout(
            format=str(choices.format), first_label=first_label, channel_axis=choices.channel_axis
        )
        self.classes, places = in_order(texts)
        self.labels = places[numbers]

    def name(self, index: int) -> str:
        return f"{self._title} {index}"

    def fingerprint(self) -> str:
        return hashlib.sha256(self.labels.tobytes()).hexdigest()[:16]

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return [self._fetch(index) for index in indices]

    def _fetch(self, index: int) -> Content:
        try:
            return storage.retried(lambda: self._item(index)[0], self.name(index), _is_lasting)
        except (Problem, MemoryError):
            raise
        except Exception as error:
            return BadImage(f"the Dataset raised {error!r}")

    def _item(self, index: int) -> tuple[Content, Any]:
        with self._turn:
            item = self._dataset[index]
        if isinstance(item, Mapping):
            key, label_keys = self._keys(item)
            labels = [item[name] for name in label_keys]
            item = item[key], labels if labels[1:] else next(iter(labels), None)
        elif self._choices.labels not in ((), ("none",)):
            raise InputError(f"data.labels is set, but the items of {self._title} have no keys.")
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
        return content_of(image), label

    def _keys(self, item: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Return the keys of an item's image and of its labels."""
        choices, title = self._choices, f"an item of {self._title}"
        given = [name for name in choices.labels if name != "none"]
        for key, name in (("images", choices.images), *(("labels", name) for name in given)):
            if name and name not in item:
                raise not_found(key, name, title, item)
        names = [name for name in item if name not in choices.masks]
        shaped = [name for name in names if not (np.isscalar(item[name]) or item[name] is None)]
        usual = [name for name in names if name in IMAGE_NAMES]
        images = choices.images or the_images(usual or shaped or names[:1], bool, title)
        labels = given or usual_labels(names)
        labels = labels if given or len(labels) == 1 else []
        self.remarks.chose_labels(labels, (name for name in names if name != images))
        return images, labels

    def _first_good(self) -> int:
        """If none is, the error is likely in the user's code, and its traceback helps them."""
        for index in range(min(len(self._dataset), 16)):
            with contextlib.suppress(Exception):
                self._item(index)
                return index
        return 0

    def _labels(self) -> list[Any]:
        count = len(self._dataset)
        given = getattr(self._dataset, "targets", getattr(self._dataset, "labels", ()))
        values = list(given) if hasattr(given, "__len__") else []
        # The items may hold other labels than the list, as they do under a target_transform.
        checked = {0, count // 2, count - 1}
        if len(values) == count and all(
            text_of(values[n]) == text_of(self._label(n)) for n in checked
        ):
            return values
        self.remarks.note("Every item was read for its label. A list `targets` saves that.")
        return [self._label(index) for index in range(count)]

    def _label(self, index: int) -> Any:
        heartbeat.beat(f"{heartbeat.STARTING}: reading the labels", alone=True)
        # Fetching the item will name it as bad.
        with contextlib.suppress(OSError, ValueError, LookupError):
            return storage.retried(lambda: self._item(index)[1], self.name(index), _is_lasting)
        return None


def content_of(image: Any) -> Any:
    """Return a file's bytes or an array, for a path, bytes, a PIL image, an array or a tensor."""
    if isinstance(image, str | Path):
        return Path(image).read_bytes()
    if isinstance(image, Image.Image):
        return decoders.unread_file(image) or _lossless(image)
    if isinstance(image, bytes):
        return image
    if hasattr(image, "detach"):  # NumPy has no bfloat16.
        image = (image.float() if "bfloat" in str(image.dtype) else image).detach().cpu().numpy()
    return np.array(image)


def _lossless(image: Image.Image) -> Any:
    found = decoders.from_pil(image)
    if not found.has_alpha:
        return found.values
    Image.fromarray(found.values).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _is_lasting(error: OSError) -> bool:
    return error.errno is None or isinstance(error, FileNotFoundError)
