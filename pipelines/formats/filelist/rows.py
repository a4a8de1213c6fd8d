"""The rows of a table in a text file."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats.names import is_image

LONGEST_LINE = 100_000


def lines_of(path: Path) -> Iterator[str]:
    return _as_table(path) if path.suffix.lower() == ".jsonl" else _lines(path)


def _as_table(path: Path) -> Iterator[str]:
    """Turn lines of JSON into lines with tabs, under the keys of the first thousand."""

    def line(values: Iterable[object]) -> str:
        cells = (each if isinstance(each, str | None) else json.dumps(each) for each in values)
        csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerow(cells)
        return text.getvalue()

    try:
        records = map(json.loads, filter(str.strip, _lines(path)))
        first = list(islice(records, 1000))
        keys = dict.fromkeys(key for record in first for key in record)
        yield line(keys)
        yield from (line(map(record.get, keys)) for record in chain(first, records))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} must have a JSON object on each line: {error}.") from None


def _lines(path: Path) -> Iterator[str]:
    with files.open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if "\0" in line or len(line) > LONGEST_LINE:
                raise InputError(f"{path}, line {number}: not a list of files. Save it as CSV.")
            yield line


def rows_of(path: Path, delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row that is not empty. A row that is not valid CSV is an error."""
    if delimiter == " ":
        return _tidy(map(_split_after_path, lines_of(path)))
    return _tidy(_strict(path, delimiter))


def trial_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split lines at what may not be their delimiter, so that nothing counts as an error."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        yield from _tidy(map(_split_after_path, lines) if delimiter == " " else rows)


def _tidy(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    return filter(any, ([cell.strip() for cell in row] for row in rows))


def _strict(path: Path, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(lines_of(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for row in reader:
            # Two stray quotes are valid CSV, which makes one cell of all the rows between them.
            if reader.line_num > start and _holds_a_row(row, delimiter):
                raise csv.Error("a quoted cell runs on into the row of another image")
            yield row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: not valid CSV ({error}).\n"
            'Put a cell that has a quote in quotes, and double its own, as in "a 5"" nail".'
        ) from None


def _holds_a_row(cells: list[str], delimiter: str) -> bool:
    later_lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(is_image(part.strip()) for line in later_lines for part in line.split(delimiter))


def _split_after_path(line: str) -> list[str]:
    """In "a photo.jpg 3", the label is what follows the extension."""
    line = line.strip()
    if is_image(line):  # It may be an image and its mask.
        return re.split(r"(?i)(?:(?<=\.png)|(?<=\.jpg)|(?<=\.tif))\s+", line)
    match = re.fullmatch(r'("[^"]*"|.*\.[A-Za-z]\w{2,3})\s+(.*)', line)
    return [match[1].strip('"'), match[2]] if match else line.split(maxsplit=1)
