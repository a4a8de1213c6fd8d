"""What the names of files, folders, columns and arrays mean by convention."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

Split = Literal["train", "val"]
"""Which part to take, of a set that has both."""

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".jp2", ".avif", ".heic", ".heif", ".npy",
)  # fmt: skip
LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "data", "pixels", "pixel_values", "inputs")
LABEL_NAMES = (
    "label", "class", "class_name", "category", "target", "class_id", "labels", "y", "targets",
    "cls", "fine_label",
)  # fmt: skip
"""The usual names of a column or an array, with the likeliest first."""

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


def base(path: Path) -> Path:
    """Return the folder at which the relative names of a path's files start."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in LITTER


def kind_of(name: str) -> str:
    """Name a file's kind, for a count of those that are left out."""
    return os.path.splitext(name)[1].lower()[:12] or "extensionless"  # noqa: PTH122


def words_of(name: str) -> list[str]:
    """Split x_train, trainX and Xtrain alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\b[XYxy])(?=train|val|test)", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def usual_labels(columns: Collection[str]) -> list[str]:
    """Return the columns that are named as labels are, with the likeliest first."""
    lower = {name.lower() for name in columns}
    words = [word for word in LABEL_NAMES if word != "y" or "x" not in lower]  # not coordinates
    return [name for word in words for name in columns if name.lower() == word]


def partner_of(name: str) -> str | None:
    """Return in lower case the name of the images for a file of labels: x.h5 for Y.h5."""
    pairs = {"y": "x", "labels": "images", "label": "image", "targets": "inputs"}
    swapped = re.sub(r"[a-z]+", lambda word: pairs.get(word[0], word[0]), name.lower())
    return swapped if swapped != name.lower() else None


def for_split(name: str, split: str) -> list[str]:
    """Return the names to try. A key that says y_train means y_val or y_test for validation."""
    word = re.compile(r"(?i)(?<![a-z])train(?![a-z])(?!.*(?<![a-z])train(?![a-z]))")
    others = [word.sub(own, name) for own in SPLIT_NAMES["val"]] if split == "val" else []
    return list(dict.fromkeys([*others, name]))


def of_split(names: Iterable[str], split: str) -> list[str]:
    """If some names say that they belong to the split, return those. Otherwise return all."""
    every = list(names)
    for word in SPLIT_NAMES[split]:
        if own := [name for name in every if word in words_of(name)]:
            return own
    return every
