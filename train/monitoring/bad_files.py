"""Keeping the run's list of bad files. Rank 0 reports each once, whichever rank found it."""

import contextlib
import json
import os

from hpc.errors import Problem
from hpc.storage import files
from hpc.storage.patience import StorageFailed
from hpc.storage.runfolder import RunFolder
from pipelines.decoding.images import warn_of
from train.distributed.world import World

UNOPENED = ("it is missing", "permission denied")
MOST_CHECKED = 1000


class TooManyBad(Problem):
    """Raised on every rank at the same step."""


class BadFiles:
    def __init__(self, folder: RunFolder, world: World, images: int, max_fraction: float) -> None:
        self._file, self._world = folder.bad_files, world
        self._images, self._max_fraction = images, max_fraction
        lines = world.from_rank_zero(files.read_lines(self._file) if world.rank == 0 else [])
        self._named = {line["file"] for line in lines}
        self._counted = {line["file"] for line in lines if line["split"] == "train"}
        # These files ended the last attempt. The user may have repaired them, so count afresh.
        if self._is_over():
            self._counted.clear()
        self._met: dict[str, tuple[str, str]] = {}
        self._missing: list[str] = []
        """The files of this attempt that could not be opened."""

    @property
    def are_mostly_missing(self) -> bool:
        """Whether an outage is the likelier cause. State that it has touched must not be saved."""
        return 2 * len(self._missing) > len(self._counted)

    def check_that_none_is_back(self) -> None:
        """Refuse a save if a file that was replaced turns out to have been only away."""
        back = {name for name in self._missing[-MOST_CHECKED:] if os.access(name, os.R_OK)}
        if back := {name for name in back if os.path.isfile(name)}:  # noqa: PTH113
            with contextlib.suppress(OSError):
                lines = files.read_lines(self._file)
                files.write_lines(self._file, [each for each in lines if each["file"] not in back])
            raise StorageFailed(
                f"the storage failed: {min(back)} was away for a while, and is back.\n"
                "Another image has stood in for it, so the steps since the last save are dropped."
            )

    @property
    def has_news(self) -> bool:
        return bool(self._met)

    def note(self, bad: dict[str, str], split: str = "train") -> None:
        known = self._counted if split == "train" else self._named
        self._met |= {name: (reason, split) for name, reason in bad.items() if name not in known}

    def share(self) -> None:
        """Exchange and record the bad files found since the last call. All ranks must call this."""
        met = {name: why for own in self._world.from_all(self._met) for name, why in own.items()}
        self._met = {}
        for name, (reason, split) in met.items():
            if self._world.rank == 0 and name not in self._named:
                warn_of({name: reason})
                with contextlib.suppress(OSError), self._file.open("a") as file:
                    print(json.dumps({"file": name, "reason": reason, "split": split}), file=file)
        self._named |= met.keys()
        self._counted |= {name for name, (_, split) in met.items() if split == "train"}
        self._missing += [
            name for name, (reason, split) in met.items() if reason in UNOPENED and split == "train"
        ]
        if self._is_over():
            raise TooManyBad(
                f"{len(self._counted):,} of the {self._images:,} images are bad, which is over "
                f"data.max_bad_fraction ({self._max_fraction:g}).\n"
                f"They are listed in {self._file}. Repair them, or raise that limit."
            )

    def _is_over(self) -> bool:
        return len(self._counted) / self._images > self._max_fraction
