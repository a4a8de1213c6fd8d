"""What a format is told while it lists a data set, and what it reports."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hpc.errors import InputError
from pipelines.choices import NO_CHOICES, Choices
from pipelines.formats.names import holds_arrays, is_image, is_mask

MOST_REASONS = 20
NAMES_SHOWN = 6
NO_LABELS = "No labels were taken."


class Entry(NamedTuple):
    name: str
    """The file's path, absolute or from `base`. In a shard, its name there."""

    label: str | None = None
    shard: str | None = None
    """The file that holds the image, in the `size` bytes from `offset`."""

    offset: int = 0
    size: int = 0
    split: str = ""
    """The name of the image's split, if the path has several."""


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

    def chose_labels(self, taken: Sequence[str], possible: Iterable[str]) -> None:
        """Say what else `data.labels` could choose."""
        if rest := in_words(name for name in possible if name not in taken):
            start = f"The labels are from {in_words(taken)}." if taken else NO_LABELS
            self.note(f"{start} data.labels can choose {rest}.")

    def why_unlabelled(self, example: str) -> str:
        hints = (note.removeprefix(f"{NO_LABELS} ") for note in self.notes if "labels" in note)
        return f"{example} has no label. {next(hints, 'In a folder, each class is a subfolder.')}"

    def sentences(self) -> Iterator[str]:
        for reason, found in self.left_out.items():
            yield f"Left out {found['count']:,} of the {reason}, such as {found['example']}."
        yield from self.notes


class Listing:
    """A format calls this with each file or folder before it reads it."""

    def __init__(
        self, choices: Choices = NO_CHOICES, watch: Callable[[Path], None] = lambda path: None,
        *, pairs_masks: bool = False,
    ) -> None:  # fmt: skip
        self.choices, self._watch = choices, watch
        self.remarks = Remarks()
        self.settled: dict[str, Any] = {}
        """The fields of the Layout that the listing has decided."""

        self.pairs_masks = pairs_masks or choices.labels_by_masks
        self.mask_of: dict[str, str] = {}
        """With `pairs_masks`, each image's mask, by their names."""

    def __call__(self, path: Path) -> None:
        self._watch(path)

    def takes(self, name: str) -> bool:
        """Whether a file, or a folder such as a Zarr store, is an image."""
        return is_image(name) or bool(self.choices.tiling and holds_arrays(name))

    def is_held_out(self, file: object) -> bool:
        inner = self.choices.held_out
        return bool(inner) and f"{file}/".startswith(f"{inner}/")

    def holds_out(self, file: str) -> bool:
        """Whether a file is among the validation images, in which case it is counted."""
        if is_held_out := self.is_held_out(file):
            self.remarks.leave_out("images or files of data.val_path", file)
        return is_held_out

    @property
    def wants_labels(self) -> bool:
        return self.choices.labels != ("none",)


def in_words(names: Iterable[str]) -> str:
    shown, more = (every := list(names))[:NAMES_SHOWN], len(every) - NAMES_SHOWN
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)


def not_found(key: str, given: str, path: object, names: Iterable[str]) -> InputError:
    return InputError(f"data.{key} is {given}, but {path} has {in_words(names) or 'nothing'}.")


def the_images(possible: Sequence[str], usual: Callable[[str], object], path: object) -> str:
    """Return the only column, array or member that may be the images, or the only usual one."""
    likely = [name for name in possible if not is_mask(name)] or possible
    likely = [name for name in likely if usual(name)] or likely
    if likely[1:]:
        raise InputError(
            f"{path} has several that may be the images: {in_words(likely)}.\n"
            "Set data.images to one of them, or to a list of them if they are an image's bands."
        )
    return likely[0]
