"""What the index of a set of large images holds beside their names: each one's survey."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipelines.choices import Choices, Tiling
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import holds_arrays
from pipelines.stores.tiles import survey
from pipelines.stores.tiles.scene import Scene
from pipelines.stores.tiles.survey import EMPTY, Survey

if TYPE_CHECKING:
    from pipelines.stores.index import Index

UNREADABLE = "files, which are bad"


def scenes_of(top: str, entries: Sequence[Entry], listing: Listing) -> list[Scene]:
    given, bands, scenes = listing.choices, max(1, len(listing.choices.bands)), []
    choices = _for_one_file(given, listing.settled.get("array"))
    for first in range(0, len(entries), bands):
        paths = tuple(_below(top, entry.name) for entry in entries[first : first + bands])
        mask = listing.mask_of.get(entries[first].name)
        if not listing.mask_of and holds_arrays(paths[0]) and given.labels_by_masks:
            mask = paths[0]
        scenes.append(Scene(paths, choices, mask and _below(top, mask)))
    return scenes


def _for_one_file(told: Choices | Layout, array: str | None) -> Choices:
    """Only the choices that change how a file is read are kept, so that runs share its survey."""
    kept = {key: getattr(told, key) for key in ("masks", "axes", "channel_axis")}
    return Choices(images=array, tiling=Tiling(*told.tiling or ()), **kept)


def _below(top: str, name: str) -> str:
    return os.path.normpath(os.path.join(top, name))  # noqa: PTH118 (Path is slow)


def check(top: str, entries: Sequence[Entry], listing: Listing) -> None:
    """Refuse what the files' headers show to be wrong, such as a resolution that is missing."""
    for scene in scenes_of(top, entries, listing):
        if all(map(os.path.exists, scene.paths)):
            with contextlib.suppress(BadImage):
                scene.tried(scene.grids)


def columns(scenes: Sequence[Scene], listing: Listing) -> dict[str, NDArray[Any]]:
    """Return each file's number of tiles, or -1 if it is unreadable, and all their surveys."""
    surveys, remarks = list(survey.of_all(scenes)), listing.remarks
    counts, noted = [], Counter[str]()
    for scene, found in zip(scenes, map(Survey.from_bytes, surveys), strict=True):
        name, count = scene.paths[0], int((found.labels != EMPTY).sum())
        counts.append(-1 if found.problem else count)
        noted.update(found.remarks)
        if found.problem:
            remarks.leave_out(UNREADABLE, f"{name} ({found.problem})")
        elif not found.grids:
            remarks.leave_out("files, which hold a smaller level or the label of a slide", name)
        elif not found.labels.size:
            remarks.leave_out("files, which are smaller than a tile", name)
        elif not count:
            remarks.leave_out("files, which have no tile with data.tile_min_content", name)
        elif count < found.labels.size:
            remarks.leave_out(
                "tiles, which have too little content", f"in {name}", found.labels.size - count
            )
        if listing.choices.labels_by_masks and not scene.mask:
            noted["files have no mask, so their tiles have no label"] += 1
    for remark, count in noted.items():
        remarks.note(f"{count:,} {remark}.")
    return {
        "tiles": np.array(counts, "<i8"),
        "survey_starts": np.cumsum([0, *map(len, surveys)], dtype="<i8"),
        "surveys": np.frombuffer(b"".join(surveys), np.uint8),
    }


class Listed:
    def __init__(self, index: "Index") -> None:
        layout, self._index = index.layout, index
        assert layout
        self.counts, self._starts = index.column("tiles"), index.column("survey_starts")
        self.bands = max(1, len(layout.bands))
        self._choices = _for_one_file(layout, layout.array)
        self.has_masks = self._choices._replace(labels=layout.labels).labels_by_masks

    def scene(self, file: int) -> Scene:
        names = map(self._index.name, range(file * self.bands, (file + 1) * self.bands))
        return Scene(tuple(_below(self._index.base, name) for name in names), self._choices)

    def survey(self, file: int) -> Survey:
        start, end = self._starts[file : file + 2]
        return Survey.from_bytes(self._index.column("surveys")[start:end].tobytes())
