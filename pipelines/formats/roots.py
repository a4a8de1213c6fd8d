"""Finding the folder at which the names in a list or a COCO file start."""

import contextlib
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats.listing import Listing, in_words
from pipelines.formats.names import Split, for_split, is_litter, words_of

MOST_FOLDERS = 50
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "data", "jpegimages")


def candidates(file: Path, split: Split, listing: Listing, usual: list[Path]) -> list[list[Path]]:
    """Return groups of folders to try in turn. `usual` are those that the format names itself."""
    root = listing.choices.root
    given = [[Path(name)] for name in for_split(str(root), split)] if root else []
    if root and split == "train":
        return given
    beside = _folders_in(file.parent)
    deeper = [inner for each in beside for inner in _folders_in(each) if _rank(file, inner)[0] < 0]
    near = [*(_folders_in(file.parent.parent) if len(file.parts) > 3 else []), file.parent.parent]
    likely = [each for each in near if _rank(file, each)[0] < 0 or each == file.parent.parent]
    return [*given, *([folder] for folder in usual), beside + deeper, likely]


def choose(file: Path, found: Mapping[Path, int], listing: Listing, usual: list[Path]) -> Path:
    """`found` says how many of the file's first names each folder has."""
    most = max(found.values())
    ranks = {folder: _rank(file, folder) for folder in found if 2 * found[folder] > most}
    best, *others = sorted(ranks, key=lambda folder: (ranks[folder], -found[folder]))
    if others and (ranks[others[0]], found[others[0]]) == (ranks[best], found[best]):
        folders = in_words(map(str, [best, *others]))
        raise InputError(f"the names in {file} fit several folders: {folders}. Set data.root.")
    if best not in (*usual, listing.choices.root):
        listing.remarks.note(f"The names in {file.name} start at {best}. data.root changes that.")
    return best


def _rank(file: Path, folder: Path) -> tuple[int, int]:
    """The lowest is taken: a folder that is named like the file, or else one named for images."""
    shared = len(set(words_of(file.stem)) & set(words_of("/".join(folder.parts[-2:]))))
    for_images = folder.name.lower() in _IMAGE_FOLDERS
    own = bool(set(words_of(file.stem)) & set(words_of(folder.name)))
    return -int(own or for_images), -(2 * shared + for_images)


def _folders_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        inside = (each for each in islice(scan, 2000) if not is_litter(each.name) and each.is_dir())
        return sorted(Path(each) for each in inside)[:MOST_FOLDERS]
    return []
