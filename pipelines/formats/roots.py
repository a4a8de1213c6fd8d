"""Finding the folder at which the names in a list or a COCO file start."""

import contextlib
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats.conventions import splits
from pipelines.formats.listing import Listing, in_words
from pipelines.formats.names import Split, is_litter, says, words_of

MOST_FOLDERS = 50
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "data", "jpegimages", "photos", "pictures")


def candidates(file: Path, split: Split, listing: Listing, usual: list[Path]) -> list[list[Path]]:
    """Return groups of folders to try in turn. `usual` are those that the format names itself."""
    given = [[folder] for folder in _given(split, listing)]
    if given and split == "train":
        return given
    words, above = _usual_words(file, split), file.parent.parent
    beside = _folders_in(file.parent)
    deeper = [inner for each in beside for inner in _folders_in(each) if says(inner.name, words)]
    near = [each for each in _folders_in(above) if says(each.name, words)] if above.name else []
    return [*given, *([folder] for folder in usual), beside + deeper, [*near, above]]


def choose(
    file: Path, found: Mapping[Path, int], split: Split, listing: Listing, usual: list[Path]
) -> Path:
    """`found` says how many of the file's first names each folder of a group has.

    Masks often have the names of their images, so a folder is taken only if its name is usual.
    """
    fitting = [folder for folder in found if 2 * found[folder] > max(found.values())]
    if fitting[0] in (*usual, *_given(split, listing)):
        return fitting[0]
    words = _usual_words(file, split)
    likely = [each for each in fitting if {*words_of(os.path.relpath(each, file.parent))} <= words]
    if len(likely) != 1:
        where = "several folders" if fitting[1:] else "a folder that may not hold the images"
        folders = in_words(map(str, likely or fitting))
        raise InputError(f"the names in {file} fit {where}: {folders}. Set data.root.")
    return likely[0]


def _given(split: Split, listing: Listing) -> list[Path]:
    root = listing.choices.root
    return [Path(name) for name in splits.counterparts(str(root), split, listing)] if root else []


def _usual_words(file: Path, split: Split) -> set[str]:
    """A folder of images is named for images, like the file that lists them, or for its split."""
    own = splits.TRAIN if split == "train" else (*splits.VAL, *splits.TEST)
    return {*_IMAGE_FOLDERS, *words_of(file.stem), *(() if splits.named_in(file.stem) else own)}


def _folders_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        inside = (each for each in islice(scan, 2000) if not is_litter(each.name) and each.is_dir())
        return sorted(Path(each) for each in inside)[:MOST_FOLDERS]
    return []
