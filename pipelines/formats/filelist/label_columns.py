"""Which column of a table holds the labels, and what its cells mean."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pipelines.formats.conventions import splits
from pipelines.formats.listing import Listing, not_found
from pipelines.formats.names import is_image, usual_labels, words_of

NO_LABEL = ("", "n/a", "#n/a", "na", "nan", "null")
"""Of these, "NA" is a class if the other labels are names and not numbers."""

_COUNTERS = ("", "id", "index", "idx", "unnamed_0", "image_id")
_PROSE = ("caption", "captions", "text", "description", "prompt", "sentence")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def number_of(key: str, given: str, heading: Sequence[str], width: int, path: Path) -> int:
    """Return the column that a key names, by its heading or by its number from 0."""
    for names, wanted in ((heading, given), (list(map(plain, heading)), plain(given))):
        if wanted in names:
            return names.index(wanted)
    if given.isdecimal() and int(given) < width:
        return int(given)
    raise not_found(key, given, path, heading or [f"columns 0 to {width - 1}"])


def choose(
    path: Path, heading: Sequence[str], rows: Sequence[Sequence[str]], images: int, listing: Listing
) -> list[int]:
    """Return the columns that hold the labels. `rows` are the table's first."""
    width = max(map(len, (heading, *rows)))
    if given := listing.choices.labels:
        wanted = given if listing.wants_labels else ()
        return [number_of("labels", name, heading, width, path) for name in wanted]

    names = [plain(name) for name in heading]
    titles = [title(heading, at) for at in range(width)]
    of_others = listing.choices.group_by, splits.column_among(heading, listing)
    taken = {plain(each) for each in of_others if each}
    cells = {at: [row[at] for row in rows if row[at:] and row[at]] for at in range(width)}
    others = [
        at
        for at in range(width)
        if at != images and cells[at] and not is_image(cells[at][0])
        if at >= len(names) or not _is_bookkeeping(names[at], cells[at])
        if plain(titles[at]) not in taken
    ]
    likely = [at for at in map(names.index, usual_labels(names)) if at != images]
    short = [at for at in others if not _is_prose(names[at : at + 1], cells[at])]
    if not likely:
        named = [at for at in short if not all(map(_NUMBER.fullmatch, cells[at]))]
        likely = short if len(short) == 1 else named
    if len(likely) == 1:
        listing.settled["labels"] = (titles[likely[0]],)
        listing.remarks.chose_labels([titles[likely[0]]], (titles[at] for at in others))
        return likely
    rest = others or [at for at in range(len(heading)) if at != images and cells[at]]
    listing.remarks.chose_labels([], (titles[at] for at in rest))
    # A list with no heading may have its first label far down.
    return [] if cells.get(1) or heading or width > 2 or images else [1]


def reader(
    columns: Sequence[int], rows: Sequence[Sequence[str]], listing: Listing
) -> Callable[[Sequence[str]], str | None]:
    """Return a function from a row to its label. Several columns give a list, as JSON."""
    seen = {row[at] for row in rows for at in columns if at < len(row)}
    names = [cell for cell in seen if cell.lower() not in NO_LABEL and not _NUMBER.fullmatch(cell)]
    missing = set(NO_LABEL) - ({"na"} if names else set())

    def cell_of(row: Sequence[str], at: int) -> str | None:
        cell = row[at] if at < len(row) else ""
        if cell and cell.lower() in NO_LABEL:
            meaning = "no label" if cell.lower() in missing else "a class"
            listing.remarks.note(f'"{cell}" counts as {meaning}. An empty cell is no label.')
        return None if cell.lower() in missing else _plain_number(cell)

    def label_of(row: Sequence[str]) -> str | None:
        cells = [cell_of(row, at) for at in columns]
        if not cells or None in cells:
            return None
        return cells[0] if len(cells) == 1 else json.dumps(cells)

    return label_of


def title(heading: Sequence[str], column: int) -> str:
    """Return what a key calls a column: its heading, or else its number."""
    return next(iter(heading[column:]), "") or str(column)


def plain(heading: str) -> str:
    return "_".join(words_of(heading.lower()))


def _is_bookkeeping(name: str, cells: Sequence[str]) -> bool:
    """Such a column numbers the rows, or divides them into splits."""
    return name in ("fold", "split") or (name in _COUNTERS and len({*cells}) == len(cells))


def _is_prose(name: Sequence[str], cells: Sequence[str]) -> bool:
    """Captions are long, and hardly any two are alike."""
    words = sum(len(cell.split()) for cell in cells) / len(cells)
    is_varied = len(cells) > 4 and len(set(cells)) > 0.8 * len(cells)
    is_named = any(each in _PROSE for each in name)
    return (is_named and words > 1) or (words >= 3 and is_varied)


def _plain_number(label: str) -> str:
    """Turn 3.0 back into 3, because a spreadsheet may have written it so."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label) if label.endswith("0") else label
