"""What the names of files, folders, columns and arrays mean by convention."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Literal

Split = Literal["train", "val"]
"""Which part to take, of a set that has both."""

SCANS = {
    "dicom": (".dcm", ".dicom", ".ima"),
    "nifti": (".nii", ".nii.gz"),
    "fits": (".fits", ".fit", ".fts", ".fz", ".fits.gz", ".fit.gz", ".fts.gz"),
}
_OF_SCANS = tuple(ending for endings in SCANS.values() for ending in endings)
SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".qptiff", ".btf")
EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".jp2", ".avif", ".heic", ".heif", ".npy",
    *_OF_SCANS, *SLIDES,
)  # fmt: skip
ARRAY_FILES = (".zarr", ".h5", ".hdf5", ".he5", ".nc")
"""Each of these is one large image, if tiles are asked for. Otherwise it is a store of images."""

LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "data", "pixels", "pixel_values", "inputs")
LABEL_NAMES = (
    "label", "class", "class_name", "category", "target", "class_id", "labels", "y", "targets",
    "cls", "fine_label",
)  # fmt: skip
"""The usual names of a column or an array, with the likeliest first."""

MASK_NAMES = (
    "mask", "masks", "seg", "segs", "segmentation", "segmentations", "label", "labels", "gt",
    "truth", "groundtruth", "annotation", "annotations", "trimap", "trimaps", "manual",
)  # fmt: skip
SCIENTIFIC = (".npy", ".tif", ".tiff", ".jp2", *_OF_SCANS, *SLIDES)
_EXTENSION = re.compile(r"(?i)(\.(nii|fits?|fts)(?=\.(gz|fz)$))?\.(?!\d+$)[^./]*$")
_PREVIEW = re.compile(r"(?i)preview|overview|quicklook|browse|thumb")


def base(path: Path) -> Path:
    """Return the folder at which the relative names of a path's files start."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def holds_arrays(name: str) -> bool:
    return name.lower().endswith(ARRAY_FILES)


def is_bare(name: str) -> bool:
    """Whether a name has no extension. A DICOM file's name may be a number with dots."""
    _, dot, end = name.rpartition(".")
    return not dot or "/" in end or end.isdecimal()


def may_be_a_scan(name: str) -> bool:
    return name.lower().endswith(_OF_SCANS) or is_bare(name)


def stem_of(name: str) -> str:
    """Return a path without its extension, which may be one such as .nii.gz."""
    return _EXTENSION.sub("", name)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in LITTER


def kind_of(name: str) -> str:
    """Name a file's kind, for a count of those that are left out."""
    return name[len(stem_of(name)) :].lower()[:12] or "extensionless"


def words_of(name: str) -> list[str]:
    """Split x_train, trainX and Xtrain alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\b[XYxy])(?=train|val|test)", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def says(name: str, words: Collection[str]) -> bool:
    return any(word in words for word in words_of(name))


def is_mask(name: str) -> bool:
    return says(name, MASK_NAMES) or "annot/" in name


def is_preview(name: str) -> bool:
    return is_image(name) and not name.lower().endswith(SCIENTIFIC) and bool(_PREVIEW.search(name))


def usual_labels(columns: Collection[str]) -> list[str]:
    """Return the columns that are named as labels are. One that is called `label` stands alone."""
    lower = {name.lower() for name in columns}
    words = [word for word in LABEL_NAMES if word != "y" or "x" not in lower]  # not coordinates
    words = ["label"] if "label" in lower else words
    found = [name for word in words for name in columns if name.lower() == word]
    # Beside one other column, class_id numbers the same classes.
    return [name for name in found if name.lower() != "class_id"] if len(found) == 2 else found


def nearly_all(kinds: Counter[str]) -> str | None:
    """Return the kind of file that a folder is made of. Beside it, a few others are strays."""
    ((kind, count),) = kinds.most_common(1)
    return kind if count > 10 * (kinds.total() - count) else None


def partners_of(name: str) -> set[str]:
    """Return in lower case the names of the images for a file of labels: x.h5 for Y.h5."""
    pairs = {"y": "x", "labels": "images imgs", "label": "image img", "targets": "inputs data"}
    parts = re.split(r"([a-z]+)", name.lower())
    choices = (pairs.get(part, part).split() if part in pairs else [part] for part in parts)
    return {*map("".join, product(*choices))} - {name.lower()}
