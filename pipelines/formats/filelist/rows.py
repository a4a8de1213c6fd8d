"""The rows of a table in a text file."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats.names import is_image

LONGEST_LINE = 100_000
MOST_LINES_IN_A_ROW = 200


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
            yield line.rstrip("\n\x1a").lstrip("\ufeff") + "\n"


def rows_in(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row that is not empty."""
    rows = map(_split_after_path, lines) if delimiter == " " else _parsed(iter(lines), delimiter)
    return filter(any, ([cell.strip() for cell in row] for row in rows))


def _parsed(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    """A quoted cell may span lines, but a stray quote must not swallow the rows after it."""
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str:
        if len(taken) == MOST_LINES_IN_A_ROW:
            return ""
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    def alone(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def images_in(row: list[str]) -> int:
        return sum(is_image(cell.strip()) for cell in row)

    reader = csv.reader(iter(take, ""), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            row = next(reader, None)
            if row is None:
                return
            is_sound = len(taken) == 1 or images_in(row) >= sum(
                images_in(line.split(delimiter)) > 0 for line in taken
            )
        except csv.Error:
            is_sound = False
        if not is_sound:
            again.extendleft(reversed(taken[1:]))
            row = alone(taken[0])
            following = iter(take, "")
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
        assert row is not None
        yield row


def _split_after_path(line: str) -> list[str]:
    """In "a photo.jpg 3", the label is what follows the extension."""
    line = line.strip()
    if is_image(line):
        return [line]
    match = re.fullmatch(r'("[^"]*"|.*\.[A-Za-z]\w{2,3})\s+(.*)', line)
    return [match[1].strip('"'), match[2]] if match else line.split(maxsplit=1)
