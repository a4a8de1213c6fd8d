"""What a format is told while it lists a data set, and what it reports."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hpc.errors import InputError
from pipelines.config import NO_CHOICES, Choices

MOST_REASONS = 20
NAMES_SHOWN = 6


class Entry(NamedTuple):
    name: str
    """The file's path, absolute or from `base`. In a shard, its name there."""

    label: str | None = None
    shard: str | None = None
    """The file that holds the image, in the `size` bytes from `offset`."""

    offset: int = 0
    size: int = 0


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

    def took_no_labels(self, others: Iterable[str]) -> None:
        if choices := in_words(others):
            self.note(f"No labels were taken. data.labels can choose {choices}.")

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

    def note_idle_keys(self, path: Path, heeded: Iterable[str]) -> None:
        given = self.choices._replace(labels=self.choices.labels * self.wants_labels)
        for key, value in given._asdict().items():
            if value and key not in ("format", "held_out", *heeded):
                self.remarks.note(f"data.{key} has no effect on {path}.")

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


def not_found(key: str, given: str, path: object, names: Iterable[str]) -> InputError:
    return InputError(f"data.{key} is {given}, but {path} has {in_words(names) or 'nothing'}.")
