"""Which of a path's files are images: masks are none, and one band's file is only part of one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import splits
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import IMAGE_NAMES, MASK_NAMES, base, is_mask, words_of

_BAND = re.compile(
    r"(?i)(?:(?<![a-z])(?:b|band|ch|chan|channel|w)[_-]?\d{1,3}a?(?![a-z\d])"
    r"|(?<![a-z])(?:red|green|blue|yellow|nir|swir\d?|vv|vh|hh|hv|dapi|gfp|rfp|fitc)(?![a-z])"
    r"|(?<=\d)(?:ch|d)\d{1,2})(?!.*\d{4})"
)
_LAYER = re.compile(r"(?i)(?<=\d[_-])[a-z_-]+\.(tiff?|jp2|npy)$")
"""In such a name, any words after the last number may name a band, as in POS002_D.tif."""

_COLOURS = {"red", "green", "blue", "yellow"}


def is_named_mask(name: str, path: Path, listing: Listing) -> bool:
    """Whether `data.masks` names a file: by a folder, by how its name ends, or by a pattern."""
    given = (listing.choices.masks or "none").lower().removeprefix("./").rstrip("/")
    if given == "none":
        return False
    if "*" in given:
        return fnmatchcase(f"/{name.lower()}", f"*/{given}")
    if "/" in given:
        return f"/{given.lstrip('/')}/" in f"{base(path)}/{name}".lower()
    *folders, file = name.lower().split("/")
    is_inside = _for_any_split(given) in map(_for_any_split, folders)
    return is_inside or any(each.endswith(given) for each in (file, file.rpartition(".")[0]))


@lru_cache(4096)
def _for_any_split(folder: str) -> str:
    """train_masks and valannot give masks and annot."""
    words = "|".join(sorted(splits.WORDS, key=len, reverse=True))
    return re.sub(rf"(?i)^({words})[\W_]?(?=.)|(?<=.)[\W_]({words})$", "", folder)


def without_masks(entries: Iterable[Entry], path: Path, listing: Listing) -> Iterator[Entry]:
    for entry in entries:
        if listing.choices.masks and is_named_mask(entry.name, path, listing):
            listing.remarks.leave_out("files, which are masks", entry.name)
        else:
            yield entry


def refuse_masks(names: Sequence[str], path: Path, listing: Listing) -> None:
    """Ask if the files that are named as masks mostly have the name of another file."""
    if listing.choices.masks == "none":
        return
    names = [name for name in names if not is_named_mask(name, path, listing)]
    shared = set.intersection(*({*name.split("/")[:-1]} for name in names)) if names else set()
    own = {name: "/".join(x for x in name.split("/") if x not in shared) for name in names}
    masks = [name for name in names if is_mask(own[name])]
    if not masks:
        return
    stems = {name: _stem(name) for name in names}
    starts = {
        stems[name][:length]: name
        for name in sorted({*names} - {*masks}, reverse=True)
        for length in range(bool(stems[name]), len(stems[name]) + 1)
    }
    paired = [name for name in masks if stems[name] in starts]
    if 2 * len(paired) >= len(masks):
        *folders, file = own[paired[0]].split("/")
        word = next(filter(None, (re.search(rf"(?i)[\W_]?{x}", file) for x in MASK_NAMES)), None)
        pattern = word and (file[word.start() :] if word.start() else f"{word[0]}*")
        where = next((_for_any_split(x) for x in folders if is_mask(f"{x}/")), pattern)
        raise InputError(
            f"{path} seems to have masks, such as {paired[0]} for {starts[stems[paired[0]]]}.\n"
            f"Set data.masks={where} to leave them out, or data.masks=none if they are images."
        )


def _stem(name: str) -> tuple[str, ...]:
    """Return the words of a file's name, up to those that say that it is an image or a mask."""
    words = words_of(name.rpartition("/")[2].rpartition(".")[0])
    is_kind = [word in (*MASK_NAMES, *IMAGE_NAMES) for word in words]
    start = is_kind.index(False) if False in is_kind else len(words)
    return tuple(words[start : [*is_kind, True].index(True, start)])


def refuse_band_files(names: Sequence[str], path: Path) -> None:
    """Ask if most names differ from some others only in the name of a band."""
    images: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in (each for each in names if not each.lower().endswith((".jpg", ".jpeg"))):
        found = _LAYER.finditer(name), _BAND.finditer(name), _BAND.finditer(name.rpartition("/")[0])
        if bands := next(filter(None, map(list, found)), []):
            start, end = bands[-1].span()
            folder, is_inside, _ = name[start:].partition("/")
            images[name[:start], name[end:]].append(folder + is_inside)
    whole = [endings for endings in images.values() if endings[1:]]
    if not whole or 2 * sum(map(len, whole)) <= len(names):
        return
    endings = max(whole, key=len)
    # Pictures may be numbered w1 to w500, and classes may be colours.
    is_numbering = len(whole) == 1 and not names[0].lower().endswith((".tif", ".tiff", ".jp2"))
    if not is_numbering and {ending.lower() for ending in endings} - {f"{x}/" for x in _COLOURS}:
        kind = Path(names[0]).suffix
        raise InputError(
            f"{path} seems to have a file for each band of an image.\n"
            f"Set 'data.images=[{','.join(endings)}]' to join them, or set it to one of them, "
            f"or to {kind} if each file is an image."
        )


def band_of(name: str, endings: Sequence[str]) -> tuple[int, str] | None:
    """Return which of the endings a file has, and the rest of its name. `red/` is a folder."""
    lower = f"/{name.lower()}"
    for number, ending in sorted(enumerate(endings), key=lambda each: -len(each[1])):
        if ending.endswith("/") and (at := lower.rfind(f"/{ending.lower()}")) >= 0:
            return number, name[:at] + name[at + len(ending) :]
        if lower.endswith(ending.lower()):
            return number, name[: -len(ending)]
    return None


def with_endings(
    entries: Iterable[Entry], endings: Sequence[str], listing: Listing
) -> Iterator[tuple[str, list[Entry]]]:
    """Yield each image that has a file for every ending, with the rest of those files' names."""
    waiting: dict[str, dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        if not (found := band_of(entry.name, endings)):
            listing.remarks.leave_out("files, which data.images does not name", entry.name)
            continue
        band, rest = found
        if earlier := waiting[rest].get(band):
            listing.remarks.leave_out("files, whose image lacks a band", earlier.name)
        waiting[rest][band] = entry
        if len(waiting[rest]) == len(endings):
            yield rest, [own for _, own in sorted(waiting.pop(rest).items())]
    for entry in (entry for bands in waiting.values() for entry in bands.values()):
        listing.remarks.leave_out("files, whose image lacks a band", entry.name)
