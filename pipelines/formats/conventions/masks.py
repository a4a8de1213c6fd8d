"""Which files are label masks, and so are never images."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats.conventions import bands, splits
from pipelines.formats.layout import as_typed
from pipelines.formats.listing import NAMES_SHOWN, Entry, Listing, in_words
from pipelines.formats.names import IMAGE_NAMES, MASK_NAMES, base, is_mask, says, stem_of, words_of

_OF_A_CLASS = ("no", "not", "non", "without")
"""Beside no_mask/, the folder mask/ is a class too."""


def is_named_mask(name: str, path: Path, listing: Listing) -> bool:
    """Whether `data.masks` names a file: by a folder, by how its name ends, or by a pattern."""
    kinds = (each.lower().removeprefix("./").rstrip("/") for each in listing.choices.masks)
    return any(_is_of(given, name, path) for given in kinds if given != "none")


def _is_of(given: str, name: str, path: Path) -> bool:
    if "*" in given:
        return fnmatchcase(f"/{name.lower()}", f"*/{given}")
    if "/" in given:
        return f"/{given.lstrip('/')}/" in f"{base(path)}/{name}".lower()
    *folders, file = name.lower().split("/")
    is_inside = _for_any_split(given) in map(_for_any_split, folders)
    return is_inside or any(each.endswith(given) for each in (file, stem_of(file)))


@lru_cache(4096)
def _for_any_split(folder: str) -> str:
    """train_masks and valannot give masks and annot."""
    words = "|".join(sorted(splits.WORDS, key=len, reverse=True))
    return re.sub(rf"(?i)^({words})[\W_]?(?=.)|(?<=.)[\W_]({words})$", "", folder)


def without_masks(entries: Iterable[Entry], path: Path, listing: Listing) -> Iterator[Entry]:
    pairs, images, masks = listing.pairs_masks, [], []
    for entry in entries:
        if listing.choices.masks and is_named_mask(entry.name, path, listing):
            listing.remarks.leave_out("files, which are masks", entry.name)
            masks += [entry.name] * pairs
        else:
            images += [entry.name] * pairs
            yield entry
    listing.mask_of |= _paired(images, masks, listing)


def _paired(images: Sequence[str], masks: Sequence[str], listing: Listing) -> dict[str, str]:
    """An image's mask has its name. If others have that too, it is in folders like its own."""
    choices = listing.choices
    endings = [each.lower() for each in (*choices.masks, *choices.bands)]
    kinds = {*MASK_NAMES, *IMAGE_NAMES, *words_of(" ".join(endings))}

    def stem(name: str) -> object:
        whole = name.lower()
        bare = whole.rpartition(".")[0].removesuffix(".ome")
        cut = (x.removesuffix(end) for end in endings for x in (whole, bare) if x.endswith(end))
        return _stem(f"{next(cut, bare)}.")

    def place(name: str) -> object:
        words = words_of(re.sub("(?i)annot(?=/)", "", name).rpartition("/")[0])
        return stem(name), *(word for word in words if word not in kinds)

    images = [x for x in images if not choices.bands or bands.band_of(x, choices.bands[:1])]
    found: dict[str, str] = {}
    for key in (stem, place):
        counts, by_key = Counter(map(key, images)), dict[object, list[str]]()
        for mask in masks:
            by_key.setdefault(key(mask), []).append(mask)
        for image in (each for each in images if each not in found and counts[key(each)] == 1):
            if len(own := by_key.get(key(image), [])) == 1:
                found[image] = own[0]
            elif own and key is place:
                raise InputError(
                    f"{image} has several masks: {in_words(own)}.\n"
                    "List each image with its mask in a table, and set data.masks to that column."
                )
    return found


def refuse_masks(names: Sequence[str], path: Path, listing: Listing) -> None:
    """Ask if the files that are named as masks mostly go with another file."""
    names = [name for name in names if not is_named_mask(name, path, listing)]
    if listing.choices.masks == ("none",) or not names:
        return
    shared = set.intersection(*({*name.split("/")[:-1]} for name in names))
    own = {name: "/".join(x for x in name.split("/") if x not in shared) for name in names}
    masks = [name for name in names if is_mask(own[name])]
    if not masks or any(says(own[name], _OF_A_CLASS) for name in masks):
        return
    images = sorted({*names} - {*masks}, reverse=True)
    image_for = {key: name for name in images for key in _keys_of_an_image(name)}
    pairs = {name: image_for[x] for name in masks for x in _keys_of_a_mask(name) if x in image_for}
    if 2 * len(pairs) >= len(masks):
        mask, image = next(iter(pairs.items()))
        kinds = [*listing.choices.masks, *_kinds_of([own[name] for name in pairs])]
        key = shlex.quote(f"data.masks={as_typed(tuple(kinds))}")
        raise InputError(
            f"{path} seems to have masks, such as {mask} for {image}.\n"
            f"Set {key} to leave them out, or data.masks=none if they are images."
        )


def _keys_of_an_image(name: str) -> list[object]:
    """A mask's name may be the start of its image's, or its folder may lie beside images/."""
    stem, (above, folder) = _stem(name), os.path.split(name.rpartition("/")[0])
    starts = [stem[:length] for length in range(bool(stem), len(stem) + 1)]
    return [*starts, *[above] * (folder.lower() in IMAGE_NAMES)]


def _keys_of_a_mask(name: str) -> list[object]:
    above, folder = os.path.split(name.rpartition("/")[0])
    return [*[above] * is_mask(folder), _stem(name)]


def _kinds_of(masks: Sequence[str]) -> list[str]:
    """Return the values of `data.masks` that cover these names."""

    def place(name: str) -> str:
        *folders, file = name.split("/")
        word = next(filter(None, (re.search(rf"(?i)[\W_]?{x}", file) for x in MASK_NAMES)), None)
        pattern = word and (file[word.start() :] if word.start() else f"{word[0]}*")
        return next((_for_any_split(x) for x in folders if is_mask(f"{x}/")), pattern or file)

    places = sorted({*map(place, masks)})
    start = os.path.commonprefix(places)  # noqa: RUF071 (they are no paths)
    return [f"*{start}*"] if places[1:] and is_mask(start) else places[:NAMES_SHOWN]


def _stem(name: str) -> tuple[str, ...]:
    """Return the words of a file's name, up to those that say that it is an image or a mask."""
    words = words_of(stem_of(name.rpartition("/")[2]))
    is_kind = [word in (*MASK_NAMES, *IMAGE_NAMES) for word in words]
    start = is_kind.index(False) if False in is_kind else len(words)
    return tuple(words[start : [*is_kind, True].index(True, start)])
