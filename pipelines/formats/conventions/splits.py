"""Which of a path's splits is read. A split is never a class, and is never merged with another.

A split has a name, which comes from a column or from a word in the name of a file, a folder or an
array. Whatever names no split has the name "".
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats.listing import Entry, Listing, in_words
from pipelines.formats.names import IMAGE_NAMES, Split, words_of

TRAIN = ("train", "training")
VAL = ("val", "valid", "validation", "dev", "eval", "holdout", "heldout")
TEST = ("test", "testing")
WORDS = (*TRAIN, *VAL, *TEST, "unlabeled", "unlabelled", "extra")

_COLUMNS = ("split", "partition", *(f"is{word}" for word in WORDS))
_MAYBE_COLUMNS = ("set", "subset", "dataset", "phase", "usage")
"""Such a column may be about something else."""

_YES = ("1", "true", "yes")
_FILLERS = (*IMAGE_NAMES, "set", "split", "seg")


def named_in(name: str) -> str:
    """Return the split of a file or an array, such as dev for x_dev or val for val2024.tar."""
    return next((word for word in reversed(_letters(name)) if word in WORDS), "")


@lru_cache(4096)
def named_by(folder: str) -> str:
    """Return the split that a folder's whole name stands for. test_tube is a class."""
    words = [word for word in _letters(folder) if word not in _FILLERS]
    return words[0] if len(words) == 1 and words[0] in WORDS else ""


@lru_cache(4096)
def named_loosely(folder: str) -> str:
    return {"imagestr": "train", "imagests": "test"}.get(folder.lower()) or named_in(folder)


Namer = Callable[[str], str]


def namer_for(paths: Collection[str]) -> Namer:
    """Return what tells a folder's split. cats_train is one if all images are in such folders."""
    loose = {of_path(path.rpartition("/")[0], named_loosely) for path in paths}
    is_strict = len({of_path(path) for path in paths} - {""}) >= len(loose - {""})
    return named_by if is_strict or "" in loose or len(loose) < 2 else named_loosely


def of_path(path: str, namer: Namer = named_by) -> str:
    """`path` has no extension."""
    return next(filter(None, map(namer, path.split("/"))), "")


def check_keys(path: Path, split: Split, listing: Listing) -> None:
    """Call this once every way in which a path could name its splits has been tried."""
    given = listing.choices.train_split if split == "train" else listing.choices.val_split
    if given and "splits" not in listing.settled:
        raise InputError(
            f"data.{split}_split is set, but nothing in {path} names a split.\n"
            "Set data.split to the column of splits, or point each path at its own split."
        )


def without_split(name: str) -> str:
    """x_train and x_val give the same."""
    return " ".join(re.sub(rf"^({'|'.join(WORDS)})\d*$", "*", word) for word in words_of(name))


def counterparts(name: str, split: Split, listing: Listing) -> list[str]:
    """Return the paths to try for a key that is written for training, such as images/train."""
    word = re.compile(r"(?i)(?<![a-z])train(?![a-z])(?!.*(?<![a-z])train(?![a-z]))")
    own = [listing.choices.val_split] if listing.choices.val_split else [*VAL, *TEST]
    return list(dict.fromkeys([*(word.sub(each, name) for each in own if split == "val"), name]))


def column_among(columns: Iterable[str], listing: Listing) -> str | None:
    """Return `data.split`, or else the column that is named as one of splits is."""
    if given := listing.choices.split:
        return None if given == "none" else given
    by_name = {"".join(words_of(name)): name for name in columns}
    return next((by_name[x] for x in (*_COLUMNS, *_MAYBE_COLUMNS) if x in by_name), None)


def in_column(column: str, cell: str) -> str:
    """Return the split that a cell names. A column such as is_valid has only yes or no."""
    if not (cell and (flag := re.fullmatch(rf"is({'|'.join(WORDS)})", "".join(words_of(column))))):
        return cell
    return flag[1] if cell.lower() in _YES else "val" if flag[1] in TRAIN else "train"


def column_is_meant(column: str, names: Iterable[str], listing: Listing) -> bool:
    is_sure = listing.choices.split or "".join(words_of(column)) in _COLUMNS
    return bool(is_sure) or any(map(named_in, names))


def choose(
    found: Collection[str], path: Path, split: Split, listing: Listing
) -> tuple[str, ...] | None:
    """Return the names of the splits to read, in lower case, or None to read everything."""
    choices, names = listing.choices, sorted({name.casefold() for name in found})
    if choices.split == "none" or not any(names):
        return None
    given = choices.train_split if split == "train" else tuple(filter(None, [choices.val_split]))
    if given and names[1:] and (absent := {*map(str.casefold, given)} - {*names}):
        raise InputError(
            f"data.{split}_split has {min(absent)}, but the splits of {path} are {_listed(names)}."
        )
    taken = tuple(map(str.casefold, given)) if given and names[1:] else _usual(names, split)
    if not taken or (taken[1:] and not given):
        raise _question(path, names, split)
    listing.settled["splits"] = taken
    return taken


def choose_among_folders(
    found: Collection[str], path: Path, split: Split, listing: Listing
) -> tuple[str, ...] | None:
    """`found` has the split of each of some images. Among classes, `train` may be a vehicle."""
    names, unnamed = {*found} - {""}, sum(not name for name in found)
    if unnamed and len(names) < 2:
        return None
    is_told = listing.choices.split or listing.choices.train_split or listing.choices.val_split
    if 2 * unnamed > len(found) and not is_told:
        raise _question(path, sorted({*found}), split)
    return choose(found, path, split, listing)


def by_folders(
    entries: Iterable[Entry], survey: Collection[str], path: Path, split: Split, listing: Listing
) -> Iterator[Entry]:
    """Keep the entries of one split, where their folders name it. `survey` has some folders."""
    namer = namer_for([f"{folder}/" for folder in survey])
    taken = choose_among_folders([of_path(x, namer) for x in survey], path, split, listing)
    named = (x._replace(split=of_path(x.name.rpartition("/")[0], namer)) for x in entries)
    return only(taken, named, listing) if taken else iter(entries)


def only(
    taken: Collection[str] | None, entries: Iterable[Entry], listing: Listing
) -> Iterator[Entry]:
    for entry in entries:
        if taken is None or entry.split.casefold() in taken:
            yield entry
        else:
            listing.remarks.leave_out(others(entry.split), entry.name)


def others(name: str, things: str = "images") -> str:
    return f"{things}, which are in {f'the split {name}' if name else 'no split'}"


def _usual(names: list[str], split: Split) -> tuple[str, ...]:
    if len(names) == 1:
        return tuple(names)
    for words in (TRAIN,) if split == "train" else (VAL, TEST):
        if own := tuple(name for name in names if named_in(name) in words):
            return own
    are_words = all(map(named_in, filter(None, names)))
    return ("",) * (split == "train" and "" in names and are_words)  # x beside x_val


def _question(path: Path, names: list[str], split: Split) -> InputError:
    return InputError(
        f"{path} has the splits {_listed(names)}, and nothing says which is for "
        f"{'training' if split == 'train' else 'scoring'}.\n"
        f"Set data.{split}_split to one of them. If they are no splits, set data.split=none."
    )


def _listed(names: list[str]) -> str:
    return in_words(filter(None, names)) + " beside images in no split" * ("" in names)


def _letters(name: str) -> list[str]:
    return re.findall("[a-z]+", " ".join(words_of(name)))
