"""A list of files, with or without labels: plain text, or a table that a spreadsheet has saved.

The delimiter, the column of names and the folder that they start from are those under which the
first rows name real files.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, filterfalse, islice
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import roots
from pipelines.formats.conventions import bands, masks, splits
from pipelines.formats.filelist import label_columns
from pipelines.formats.filelist.rows import lines_of, rows_of, trial_rows
from pipelines.formats.listing import Entry, Listing, the_images
from pipelines.formats.names import (
    IMAGE_NAMES,
    LABEL_NAMES,
    Split,
    holds_arrays,
    is_image,
    is_mask,
    says,
)
from pipelines.formats.signatures import is_bare_dicom

SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".lst", ".list", ".jsonl", "")
KEYS = ("root", "images", "labels", "masks", "axes", "hdu", "split", "train_split", "val_split")

_MOST_COLUMNS = 100
_USUAL_TITLES = (*IMAGE_NAMES, "file", "filename", "path", "filepath")
_DELIMITERS = ("\t", ",", ";", "|", " ")
_ROWS_FOR_NAMES, _ROWS_FOR_LABELS, _ROWS_FOR_FOLDERS = 50, 10_000, 200_000


@dataclass(frozen=True)
class _Names:
    """One guess at where a table has its names, and at what they mean."""

    delimiter: str
    column: int
    root: Path
    endings: tuple[str, ...] = ()
    """If the names have no extension, these are the ones to try."""

    def of(self, row: list[str]) -> str:
        cell = row[self.column] if self.column < len(row) else ""
        name = cell.replace("\\", "/").removeprefix("./")
        if not (name and self.endings) or is_image(name):
            return name
        tried = [name + ending for ending in self.endings]
        return next(filter(self.exists, tried), tried[0]) if tried[1:] else tried[0]

    def exists(self, name: str) -> bool:
        is_there = os.path.exists if holds_arrays(name) else os.path.isfile  # These take any text.
        return is_there(self.root / name)

    def are_in(self, row: list[str]) -> bool:
        """A missing file is listed too if its name shows that it is an image."""
        name = self.of(row)
        return (is_image(name) and not self.endings) or self.exists(name)


def recognises(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file() and not is_bare_dicom(path)


def folders(path: Path, split: Split, listing: Listing) -> list[Path]:
    """Return the folders that the list's first lines point into."""
    groups: dict[tuple[str, ...], list[Path]] = {}
    first = islice(entries(path, split, listing), _ROWS_FOR_FOLDERS)
    for name in {entry.name.rpartition("/")[0] for entry in first}:
        folder = Path(os.path.normpath(path.parent / name))
        groups.setdefault(folder.parts[:3], []).append(folder)
    return [path.parent, *(Path(os.path.commonpath(group)) for group in groups.values())]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    listing(path)
    if not (lines := _telling_lines(path)):
        return
    each_band = _find_names(path, lines, split, listing)
    names, choices = each_band[0], listing.choices
    if names.endings:
        listing(names.root)
    first = list(islice(rows_of(path, names.delimiter), _ROWS_FOR_LABELS))
    heading, start = _heading(first, names)
    sample = [row for row in first[start:] if _is_entry(row, names, heading)]
    columns = label_columns.choose(path, heading, sample, names.column, listing)
    label_of = label_columns.reader(columns, sample, listing)
    split_of, taken = _splits(path, names, heading, start, split, listing)
    inside = names.root.is_relative_to(path.parent)
    root = str(names.root.relative_to(path.parent) if inside else names.root)
    listing.settled["root"] = None if root == "." else names.root

    def below_root(name: str) -> str:
        return name if root == "." else os.path.join(root, name)  # noqa: PTH118

    titles = [label_columns.title(heading, at) for at in range(len(heading))]
    of_masks = [replace(names, column=titles.index(x)) for x in choices.masks if x in titles]

    def listed() -> Iterator[Entry]:
        for number, row in enumerate(rows_of(path, names.delimiter)):
            if number >= start and _is_entry(row, names, heading):
                label, own = label_of(row), split_of(row)
                if listing.pairs_masks and of_masks and (mask := of_masks[0].of(row)):
                    listing.mask_of[below_root(names.of(row))] = below_root(mask)
                yield from (Entry(below_root(x.of(row)), label, split=own) for x in each_band)
            elif row != heading:
                listing.remarks.leave_out("rows that name no image", f'"{" ".join(row).strip()}"')

    found = masks.without_masks(splits.only(taken, listed(), listing), path, listing)
    survey = [names.of(row) for row in sample]
    may_have_splits = any(splits.of_path(name, splits.named_loosely) for name in survey[:100])
    if may_have_splits and not (taken or splits.named_in(path.stem)):
        rows = islice(rows_of(path, names.delimiter), start, None)
        folders = {names.of(row).rpartition("/")[0] for row in rows if is_image(names.of(row))}
        if len({splits.of_path(folder, splits.named_loosely) for folder in folders}) > 1:
            found = splits.by_folders(found, folders, path, split, listing)
    if endings := _endings(listing):
        survey = [name for name in survey if bands.band_of(name, endings)]
        found = (x for _, own in bands.with_endings(found, endings, listing) for x in own)
    masks.refuse_masks(survey, path, listing)
    if not (choices.images or choices.bands):
        bands.refuse_band_files(survey, path)
    yield from found


def _splits(
    path: Path, names: _Names, heading: list[str], start: int, split: Split, listing: Listing
) -> tuple[Callable[[list[str]], str], tuple[str, ...] | None]:
    """Return a function from a row to the name of its split, and the splits to read."""
    if not (column := splits.column_among(heading, listing)):
        return lambda row: "", None
    at = label_columns.number_of("split", column, heading, _MOST_COLUMNS, path)

    def split_of(row: list[str]) -> str:
        return splits.in_column(column, row[at]) if row[at:] else ""

    found: set[str] = set()
    for row in islice(rows_of(path, names.delimiter), start, None):
        if split_of(row) not in found and _is_entry(row, names, heading):
            found.add(split_of(row))
    if not splits.column_is_meant(column, found, listing):
        return split_of, None
    listing.settled["split"] = column
    return split_of, splits.choose(found, path, split, listing)


def _endings(listing: Listing) -> Sequence[str]:
    """Return `data.images`, if that names files and not columns."""
    given = listing.choices.bands or (listing.choices.images or "",)
    return given if all(is_image(each) or each.endswith("/") for each in given) else ()


def _telling_lines(path: Path) -> list[str]:
    """Return the first lines. If those are bare names, add a later one that shows the delimiter."""
    lines = filter(str.strip, lines_of(path))
    first = list(islice(lines, 4 * _ROWS_FOR_NAMES))
    if not all(_is_bare(line) for line in first[1:_ROWS_FOR_NAMES]):
        return first
    later = filterfalse(_is_bare, chain(first[1:], islice(lines, _ROWS_FOR_FOLDERS)))
    return [*first[: _ROWS_FOR_NAMES - 5], *islice(later, 5)]


def _is_bare(line: str) -> bool:
    return is_image(line.strip()) and not next(trial_rows([line], " "))[1:]


def _is_entry(row: list[str], names: _Names, heading: list[str]) -> bool:
    name = names.of(row)
    if row == heading or (name.startswith("#") and not names.exists(name)):
        return False
    return is_image(name) or names.exists(name)


def _heading(rows: list[list[str]], names: _Names) -> tuple[list[str], int]:
    """Return the heading, if there is one, and the number of the first row after it."""
    start = next((at for at, row in enumerate(rows) if names.are_in(row)), 0)
    above = [at for at in range(start) if names.of(rows[at]) or sum(map(bool, rows[at])) > 1]
    usual = [at for at in above if {*map(label_columns.plain, rows[at])} & {*LABEL_NAMES}]
    # Names with no extension look like a heading when their files are missing.
    widest = sorted(above, key=lambda at: -len(rows[at]))[:1]
    plain = [at for at in above if not rows[at][0].startswith("#") or rows[at][1:]]
    chosen = usual or (widest if names.endings else plain)
    return (rows[chosen[-1]], chosen[-1] + 1) if chosen else ([], 0)


def _find_names(path: Path, lines: list[str], split: Split, listing: Listing) -> list[_Names]:
    """Return where the names of the images are, or those of each band."""
    tables = {each: list(islice(trial_rows(lines, each), _ROWS_FOR_NAMES)) for each in _DELIMITERS}
    for group in roots.candidates(path, split, listing, usual=[path.parent]):
        for by_stem in (False, True):
            found = {
                names: count
                for root in group
                for names in _guesses(tables, root, by_stem=by_stem)
                if (count := sum(map(names.exists, set(map(names.of, tables[names.delimiter])))))
            }
            if found:
                most = {each.root: found[each] for each in sorted(found, key=found.__getitem__)}
                root = roots.choose(path, most, split, listing, usual=[path.parent])
                found = {names: count for names, count in found.items() if names.root == root}
                return _choose_columns(path, found, tables, listing)
    # A stray quote may have hidden the names. If so, reading the table says where it is.
    list(islice(rows_of(path, max(_DELIMITERS[:-1], key="".join(lines).count)), _ROWS_FOR_NAMES))
    example = lines[min(len(lines), _ROWS_FOR_NAMES) - 1].strip()[:200]
    raise InputError(
        f'none of the first lines of {path} names a file, such as "{example}".\n'
        f"Relative paths in it start at {listing.choices.root or path.parent}. "
        "data.root changes that."
    )


def _guesses(tables: dict[str, list[list[str]]], root: Path, *, by_stem: bool) -> Iterator[_Names]:
    endings: Counter[str] = Counter()
    if by_stem:
        with contextlib.suppress(OSError), os.scandir(root) as scan:
            endings.update(Path(each).suffix for each in islice(scan, 2000) if is_image(each.name))
        if not endings:
            return
    for delimiter, rows in tables.items():
        for column in range(min(_MOST_COLUMNS, max(map(len, rows), default=0))):
            yield _Names(delimiter, column, root, tuple(sorted(endings)))


def _choose_columns(
    path: Path, found: dict[_Names, int], tables: dict[str, list[list[str]]], listing: Listing
) -> list[_Names]:
    best, choices = max(found, key=found.__getitem__), listing.choices
    rows = tables[best.delimiter]
    heading, start = _heading(rows, best)
    if (choices.bands or choices.images) and not _endings(listing):
        width, given = max(map(len, rows)), choices.bands or (str(choices.images),)
        columns = (label_columns.number_of("images", x, heading, width, path) for x in given)
        return [replace(best, column=column) for column in columns]
    fitting = {  # Two columns may name the same files.
        tuple(map(names.of, rows[start:])): names
        for names, count in reversed(found.items())
        if names.delimiter == best.delimiter and 2 * count > found[best]
    }
    titles = {label_columns.title(heading, x.column): x for x in reversed(fitting.values())}
    possible = [
        title
        for title, names in titles.items()
        if (heading[names.column :] or [title])[0]
        and title not in choices.masks  # pandas's row numbers
        if not is_mask(names.of(rows[-1]))
    ]
    title = the_images(possible or [*titles], lambda title: says(title, _USUAL_TITLES), path)
    if not _endings(listing):
        listing.settled["images"] = title
    return [titles[title]]
