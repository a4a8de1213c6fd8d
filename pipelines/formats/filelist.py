"""A list of files, with or without labels: plain text, or a table that a spreadsheet has saved.

The delimiter and the column of paths are those under which the first lines name real files.
"""

import csv
import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats import Entry, Split, Watch, is_image

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".lst", ".list", "")
LABEL_HEADINGS = ("label", "class", "class_name", "category", "target", "class_id", "labels", "y")
NO_LABEL = ("", "n/a", "#n/a", "na", "nan", "null")

_DELIMITERS = ("\t", ",", ";", "|", " ")
_SAMPLED_LINES = 50
_LINES_FOR_FOLDERS = 200_000


def recognises(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def folders(path: Path) -> list[Path]:
    """Return the folders that the list's first lines point into."""
    groups: dict[tuple[str, ...], list[Path]] = {}
    first = [entry.name for entry in islice(_entries(path), _LINES_FOR_FOLDERS)]
    for name in {name.rpartition("/")[0] for name in first}:
        folder = Path(os.path.normpath(path.parent / name))
        groups.setdefault(folder.parts[:3], []).append(folder)
    return [path.parent, *(Path(os.path.commonpath(group)) for group in groups.values())]


def entries(path: Path, split: Split, watch: Watch) -> Iterator[Entry]:
    watch(path)
    return _entries(path)


def _entries(path: Path) -> Iterator[Entry]:
    def names_a_file(cell: str) -> bool:
        return os.path.isfile(path.parent / _tidy(cell))  # noqa: PTH113 (takes any text)

    sample = list(islice(_lines(path), _SAMPLED_LINES))
    if not sample:
        return
    found = {
        (delimiter, column): sum(
            names_a_file(row[column]) for row in _rows(sample, delimiter) if column < len(row)
        )
        for delimiter in _DELIMITERS
        for column in range(max(map(len, _rows(sample, delimiter))))
    }
    delimiter, column = max(found, key=found.__getitem__)
    if not found[delimiter, column]:
        raise InputError(
            f'none of the first lines of {path} names a file, such as "{sample[-1][:200]}".\n'
            f"Relative paths in it start at {path.parent}."
        )

    heading: list[str] = []
    labels: list[int] | None = None
    for row in _rows(_lines(path), delimiter):
        cell = row[column] if column < len(row) else ""
        if is_image(cell) or names_a_file(cell):
            if labels is None:
                first = _rows(sample, delimiter)
                images = [each for each in first if any(map(is_image, each))] or [row]
                labels = _label_column(path, heading, images, column)
            label = next((row[at] for at in labels if at < len(row)), "")
            yield Entry(_tidy(cell), None if label.lower() in NO_LABEL else _plain_number(label))
        elif labels is None:
            heading = row if cell else heading
        elif cell and row != heading:
            log.warning(f'{path}: "{cell[:200]}" is not an image file, and is left out.')


def _label_column(path: Path, heading: list[str], rows: list[list[str]], paths: int) -> list[int]:
    """Return a list that holds the number of the label column, or is empty if there is none."""
    names = [re.sub(r"[ -]", "_", name.lower()) for name in heading]
    for known in LABEL_HEADINGS:
        if known in names:
            return [names.index(known)]
    filled = {at for row in rows for at, cell in enumerate(row) if cell} - {paths}
    # An unnamed column under a heading, or one called id, only numbers the rows.
    others = sorted(filled - {at for at, name in enumerate(names) if name in ("", "id", "index")})
    if len(others) > 1:
        log.warning(f'{path} has several columns and none headed "label", so it gives no labels.')
        return []
    return others


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Each line is parsed alone, so that a stray quote can't swallow the lines after it."""
    for line in lines:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        yield list(map(str.strip, _split_after_path(line) if delimiter == " " else next(rows)))


def _split_after_path(line: str) -> list[str]:
    """In "a photo.jpg 3", the label is what follows the extension."""
    match = re.fullmatch(r'(".*"|.*\.\w{3,4})\s+(.*)', line.strip())
    return [line] if is_image(line.strip()) or not match else [match[1].strip('"'), match[2]]


def _tidy(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _plain_number(label: str) -> str:
    """Turn 3.0 back into 3, because a spreadsheet may have written it so."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label) if label.endswith("0") else label


def _lines(path: Path) -> Iterator[str]:
    with files.open_text(path) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or len(line) > 100_000:
                raise InputError(f"{path}, line {number}: not a list of files. Save it as CSV.")
            line = line.rstrip("\n\x1a").lstrip("\ufeff")
            if line.strip() and (not line.startswith("#") or is_image(line.split(",")[0])):
                yield line
