"""What a format is told while it lists a data set, and what it reports besides the images."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from pipelines.config import NO_CHOICES, Choices

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "data", "pixels", "pixel_values", "inputs")
LABEL_NAMES = (
    "label", "class", "class_name", "category", "target", "class_id", "labels", "y", "targets",
    "cls", "fine_label",
)  # fmt: skip
"""The usual names of a column or an array, with the likeliest first."""

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}
MOST_REASONS = 20
NAMES_SHOWN = 6


@dataclass
class Remarks:
    """What `scan` and the run's log say about how a data set was read."""

    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each reason, the count and an example."""

    notes: list[str] = field(default_factory=list)

    def leave_out(self, reason: str, example: object, count: int = 1) -> None:
        """`reason` names the things in the plural, as in "rows that name no image"."""
        if reason not in self.left_out and len(self.left_out) >= MOST_REASONS:
            reason = "other things that are not images"
        first = {"count": 0, "example": str(example)[:200]}
        self.left_out.setdefault(reason, first)["count"] += count

    def note(self, sentence: str) -> None:
        if sentence not in self.notes and len(self.notes) < MOST_REASONS:
            self.notes.append(sentence)

    def chose(self, key: str, taken: str, others: Iterable[str] = ()) -> None:
        """Say what was taken for `data.images` or `data.labels`, if there was a choice."""
        if rest := [name for name in others if name != taken]:
            self.note(f"The {key} are from {taken}. data.{key} can choose {in_words(rest)}.")

    def sentences(self) -> Iterator[str]:
        for reason, found in self.left_out.items():
            yield f"Left out {found['count']:,} of the {reason}, such as {found['example']}."
        yield from self.notes


class Listing:
    """A format calls this with each file or folder before it reads it."""

    def __init__(
        self, choices: Choices = NO_CHOICES, watch: Callable[[Path], None] = lambda path: None
    ) -> None:
        self.choices, self._watch = choices, watch
        self.remarks = Remarks()

    def __call__(self, path: Path) -> None:
        self._watch(path)

    @classmethod
    def of(cls, watch: Callable[[Path], None]) -> "Listing":
        return watch if isinstance(watch, cls) else cls(watch=watch)

    def holds_out(self, file: str) -> bool:
        """Whether a file is among the validation images, in which case it is counted."""
        inner = self.choices.held_out
        if is_held_out := bool(inner) and f"{file}/".startswith(f"{inner}/"):
            self.remarks.leave_out("images or files of data.val_path", file)
        return is_held_out

    @property
    def wants_labels(self) -> bool:
        return self.choices.labels != ("none",)


def in_words(names: Iterable[str]) -> str:
    shown, more = (every := list(names))[:NAMES_SHOWN], len(every) - NAMES_SHOWN
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)


def words_of(name: str) -> list[str]:
    """Split x_train, trainX and Xtrain alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\b[XYxy])(?=train|val|test)", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def partner_of(name: str) -> str | None:
    """Return in lower case the name of the images for a file of labels: x.h5 for Y.h5."""
    pairs = {"y": "x", "labels": "images", "label": "image", "targets": "inputs"}
    swapped = re.sub(r"[a-z]+", lambda word: pairs.get(word[0], word[0]), name.lower())
    return swapped if swapped != name.lower() else None


def for_split(name: str, split: str) -> list[str]:
    """Return the names to try. A key that says y_train means y_val or y_test for validation."""
    word = re.compile(r"(?i)(?<![a-z])train(?![a-z])(?!.*(?<![a-z])train(?![a-z]))")
    others = [word.sub(own, name) for own in SPLIT_NAMES["val"]] if split == "val" else []
    return list(dict.fromkeys([*others, name]))


def of_split(names: Iterable[str], split: str) -> list[str]:
    """If some names say that they belong to the split, return those. Otherwise return all."""
    every = list(names)
    for word in SPLIT_NAMES[split]:
        if own := [name for name in every if word in words_of(name)]:
            return own
    return every


def not_found(key: str, given: str, path: object, names: Iterable[str]) -> InputError:
    return InputError(f"data.{key} is {given}, but {path} has {in_words(names) or 'nothing'}.")
