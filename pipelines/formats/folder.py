"""A folder of images at any depth, or a pattern for some of them.

An image's class is the top folder that it is in, apart from those that name a split or a band.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.formats import patterns, signatures
from pipelines.formats.conventions import bands, masks, splits
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import (
    SCANS,
    SCIENTIFIC,
    Split,
    base,
    holds_arrays,
    is_bare,
    is_image,
    is_litter,
    is_mask,
    is_preview,
    kind_of,
    nearly_all,
    stem_of,
)

KEYS = ("images", "masks", "axes", "hdu", "split", "train_split", "val_split")
PICTURES = "pictures"
"""As `data.images`, this takes every image file that is neither an array nor one of `SCANS`."""

SURVEYED, SURVEYED_FOLDERS = 1000, 16
"""About so many names from all over the tree tell how it is laid out."""

_KINDS = {"arrays": (".npy",), **SCANS}
_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_IMAGE_FOLDERS = ("images", "imgs", "img", "jpegimages")


def recognises(path: Path) -> bool:
    if not patterns.is_pattern(path):
        return path.is_dir()
    if is_image(path.name.rstrip("}")):
        return True
    return is_bare(path.name) and any(map(signatures.is_bare_dicom, patterns.expand(path)[:100]))


def folders(path: Path) -> list[Path]:
    return [base(path)]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    yield from _entries(*_names(path, listing), path, split, listing)


def entries_among(names: list[str], path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    """Treat the names of some images as those of a folder's files."""
    return _entries(_some_of(names), names, path, split, listing)


class Images:
    """Tells which files to list. One with no extension is listed if it is DICOM.

    After the first such file, no more are opened here. The index reads all their headers anyway.
    """

    def __init__(self, listing: Listing, is_dicom: Callable[..., bool]) -> None:
        """`is_dicom` takes the `place` that `include` is given."""
        self._listing, self._is_dicom, self._has_dicom = listing, is_dicom, False

    def include(self, name: str, *place: Any) -> bool:
        if not is_bare(name):
            return self._listing.takes(name)
        self._has_dicom = self._has_dicom or self._is_dicom(*place)
        return self._has_dicom


def _entries(
    survey: list[str], names: Iterable[str], path: Path, split: Split, listing: Listing
) -> Iterator[Entry]:
    choices, top = listing.choices, base(path)
    survey = [
        name
        for name in survey
        if not (masks.is_named_mask(name, path, listing) or listing.is_held_out(top / name))
    ]
    found = masks.without_masks(map(Entry, names), path, listing)
    if choices.held_out:
        found = (each for each in found if not listing.holds_out(f"{top}/{each.name}"))
    # Among files of arrays, data.images names the array, unless it is an ending or a pattern.
    is_inside = (
        bool(survey)
        and all(map(holds_arrays, survey))
        and not {".", "*"} & {*(choices.images or "")}
    )
    if is_inside:
        listing.settled["array"] = choices.images
    if choices.bands or (choices.images not in (None, PICTURES, *SCANS) and not is_inside):
        endings = choices.bands or (str(choices.images),)
        survey = [name for name in survey if bands.band_of(name, endings)]
    else:
        endings = ()
        survey, found = (survey, found) if is_inside else _of_one_kind(path, survey, found, listing)
    masks.refuse_masks(survey, path, listing)
    if not (choices.bands or choices.images):
        bands.refuse_band_files(survey, path)
    namer = splits.namer_for(survey)

    def split_of(name: str) -> str:
        return splits.of_path(stem_of(name), namer)

    if taken := splits.choose_among_folders([*map(split_of, survey)], path, split, listing):
        found = splits.only(taken, (x._replace(split=split_of(x.name)) for x in found), listing)
        survey = [name for name in survey if split_of(name) in taken]
    class_of = _Classes(survey, namer if taken else None).of if listing.wants_labels else None
    if not endings:
        yield from (Entry(each.name, class_of and class_of(each.name)) for each in found)
        return
    for rest, files in bands.with_endings(found, endings, listing):
        label = class_of and class_of(_as_one_file(rest) if choices.bands else files[0].name)
        yield from (Entry(each.name, label) for each in files)


class _Classes:
    """Folders that hold the whole set are no classes, if they lie above its splits."""

    def __init__(self, survey: list[str], namer: splits.Namer | None) -> None:
        self._namer = namer
        self._last: tuple[str, str | None] = "", None
        shared = os.path.commonpath([name.rpartition("/")[0] for name in survey] or [""]).split("/")
        self._above = next((at for at, x in enumerate(shared) if namer and namer(x)), 0)
        firsts = {(*self._folders_of(name), "")[0].lower() for name in survey}
        self._skipped = int(len(firsts) == 1 and firsts <= {*_IMAGE_FOLDERS})

    def of(self, name: str) -> str | None:
        folder = name[: name.rfind("/") + 1]
        if folder != self._last[0]:  # Files come folder by folder, and there may be millions.
            self._last = folder, next(iter(self._folders_of(name)[self._skipped :]), None)
        return self._last[1]

    def _folders_of(self, name: str) -> list[str]:
        found = name.split("/")[self._above : -1]
        if self._namer and (own := next(filter(self._namer, found), None)):
            found.remove(own)
            return found[1:] if found[1:] and found[0] == own else found  # An archive doubles it.
        return found


def _as_one_file(rest: str) -> str:
    """An image's own folder, which holds its bands, is no class."""
    folder, _, stem = rest.rpartition("/")
    return folder if stem.strip("_-.") in ("", folder.rpartition("/")[2]) else rest


def _of_one_kind(
    path: Path, survey: list[str], found: Iterator[Entry], listing: Listing
) -> tuple[list[str], Iterator[Entry]]:
    """Arrays among pictures may be masks, and pictures among arrays may be previews."""
    main = [name for name in survey if not is_preview(name)]
    has_previews = bool(main) and all(x.lower().endswith(SCIENTIFIC) or is_bare(x) for x in main)

    def kind(name: str) -> str:
        if has_previews and is_preview(name):
            return "previews"
        lower = name.lower()
        named = (own for own, endings in _KINDS.items() if lower.endswith(endings))
        return "dicom" if is_bare(name) else next(named, PICTURES)

    examples = {kind(name): name for name in reversed(survey)}
    kinds = Counter(each for each in map(kind, survey) if each != "previews")
    if not (wanted := listing.choices.images or nearly_all(kinds or Counter([PICTURES]))):
        one, other = sorted(dict(kinds.most_common(2)), reverse=True)
        raise InputError(
            f"{path} has both {one}, such as {examples[one]}, and {other}, such as "
            f"{examples[other]}.\nSet data.images to {one} or to {other.replace('arrays', '.npy')}."
        )

    def kept() -> Iterator[Entry]:
        for entry in found:
            if (own := kind(entry.name)) == wanted:
                yield entry
            else:
                listing.remarks.leave_out(f"{own} among the {wanted}", entry.name)

    return [name for name in survey if kind(name) == wanted], kept()


def _names(path: Path, listing: Listing) -> tuple[list[str], Iterable[str]]:
    """Return the names of some images from all over a path, and those of all its images."""
    if not patterns.is_pattern(path):
        tree = _Tree(listing)
        return list(tree.survey(path, "", SURVEYED)), tree.images_in(path)
    top = base(path)
    files = patterns.expand(path)
    for folder in sorted({top, *(each for file in files for each in file.parents)}):
        if folder.is_relative_to(top):
            listing(folder)
    images = Images(listing, signatures.is_bare_dicom)
    names = [str(x.relative_to(top)) for x in files if images.include(x.name, x)]
    return _some_of(names), names


def _some_of(names: list[str]) -> list[str]:
    return names[:: 1 + len(names) // (100 * SURVEYED)]


class _Tree:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._images = Images(listing, lambda folder, name: signatures.is_bare_dicom(folder / name))
        self._surveyed: dict[Path, list[bytes]] = {}

    def survey(self, folder: Path, prefix: str, count: int) -> Iterator[str]:
        """Take the first names of each beginning, so that img_1 and mask_1 are both among them."""
        children = self._surveyed[folder] = self._children(folder)
        files = (child for child in children if child[-1])
        runs = [[*islice(run, count)] for _, run in groupby(files, _beginning)]
        for child in (each for run in runs for each in run[: max(8, count // len(runs))]):
            name = os.fsdecode(child)
            if not is_litter(name) and self._images.include(name, folder, name):
                yield prefix + name
        inside = [os.fsdecode(child[:-1]) for child in children if not child[-1]][:SURVEYED]
        inside = [name for name in inside if not is_litter(name)]
        telling = [name for name in inside if splits.named_in(name) or is_mask(f"{name}/")]
        chosen = sorted({*inside[: min(count // 4, SURVEYED_FOLDERS)], *telling[:SURVEYED_FOLDERS]})
        for name in chosen * (count > 1):
            if not folder.resolve().is_relative_to((folder / name).resolve()):
                share = max(count // len(chosen), min(8, count - 1))
                yield from self.survey(folder / name, f"{prefix}{name}/", share)

    def images_in(
        self, folder: Path, prefix: str = "", parents: frozenset[Path] = frozenset()
    ) -> Iterator[str]:
        real, remarks = folder.resolve(), self._listing.remarks
        if real in parents:
            remarks.leave_out("links back up the tree", prefix)
            return
        for child in map(os.fsdecode, self._surveyed.pop(folder, []) or self._children(folder)):
            name, is_folder, _ = child.partition("\0")
            if is_litter(name):
                remarks.leave_out("hidden files and folders", prefix + name)
            elif is_folder:
                yield from self.images_in(folder / name, f"{prefix}{name}/", parents | {real})
            elif self._images.include(name, folder, name):
                yield prefix + name
            else:
                leave_out(prefix + name, self._listing)

    def _children(self, folder: Path) -> list[bytes]:
        self._listing(folder)
        try:
            found = sorted(_scanned(folder))
            if self._listing.choices.tiling:  # A Zarr store is then one image.
                return [x.rstrip(b"\0") if x.lower().endswith(b".zarr\0") else x for x in found]
            return found
        except OSError as error:
            raise InputError(f"{folder} can't be listed: {error.strerror}.") from None


def _beginning(name: bytes) -> bytes:
    return name[:2].lstrip(b"0123456789")


def leave_out(name: str, listing: Listing) -> None:
    kind = kind_of(name)
    listing.remarks.leave_out(f"{kind} files, which are not read as images", name)
    if kind in _TABLES and ("/" not in name or (name.count("/") == 1 and "/metadata." in name)):
        listing.remarks.note(f"If {name} holds the labels, name that file in place of the folder.")
    elif kind == ".tar" and "/" not in name:
        listing.remarks.note("data.format=shards would read the tar files instead.")
    elif kind == ".zip" and "/" not in name:
        listing.remarks.note("To read zip files, name one, or a pattern such as '*.zip'.")


def _scanned(folder: Path) -> Iterator[bytes]:
    """Yield names as bytes, which are small and sort alike in any locale. A NUL marks a folder."""
    with os.scandir(folder) as scan:
        for count, entry in enumerate(scan):
            if count % 10_000 == 0:
                heartbeat.beat(f"{heartbeat.STARTING}: listing the images", alone=True)
            is_broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
            if is_broken and not (is_image(entry.name) or is_litter(entry.name)):
                # It may be a whole class, and training without it would go unnoticed.
                raise InputError(
                    f"{entry.path} links to {Path(entry).readlink()}, which does not exist here.\n"
                    "In a container, add that folder to container.binds."
                )
            yield os.fsencode(entry.name) + b"\0" * (not is_broken and entry.is_dir())
