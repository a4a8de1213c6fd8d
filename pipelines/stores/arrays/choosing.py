"""Choosing the images and the labels among named arrays: those of NumPy, HDF5 or Zarr."""

from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, in_words, not_found
from pipelines.formats.names import IMAGE_NAMES, LABEL_NAMES, for_split, of_split, words_of
from pipelines.stores.arrays.named import Arrays, has_rows, holds_files, pictures_in, size_of

MANY_ARRAYS = 32


def label_names(split: Split, listing: Listing) -> list[str]:
    """Return the names that `data.labels` may mean. They may be those of other files."""
    given = listing.choices.labels * listing.wants_labels
    return [name for each in given for name in for_split(each, split)]


def layout_of(path: Path, kind: str, arrays: Arrays, split: Split, listing: Listing) -> Layout:
    if "" in arrays:
        images = ""
    elif listing.choices.images:
        images = _named("images", listing.choices.images, path, arrays, split)
    elif len(pictures_in(arrays)) > max(MANY_ARRAYS, len(arrays) / 2):
        listing.remarks.note("Each array is one image. data.images can choose one that holds many.")
        return Layout(format=kind, image_per="array", labels=("group",) * listing.wants_labels)
    else:
        images = _likely_images(path, arrays, split, listing)
    if not arrays[images].shape:
        raise InputError(f"{path} holds a single value, or a pickled object, and no images.")
    if not listing.wants_labels:
        return Layout(format=kind, images=images)
    labels = [_named("labels", each, path, arrays, split) for each in listing.choices.labels]
    labels = labels or _likely_labels(path, arrays, images, listing)
    return Layout(format=kind, images=images, labels=tuple(labels))


def _likely_images(path: Path, arrays: Arrays, split: Split, listing: Listing) -> str:
    possible = [
        name
        for name, each in arrays.items()
        if (len(each.shape) > 1 and each.dtype.kind in "buif")
        or (holds_files(each) and _says(name, IMAGE_NAMES))
    ]
    if not possible:
        raise InputError(f"{path} has no array of images. It has {in_words(arrays) or 'nothing'}.")

    def preference(name: str) -> tuple[bool, bool, int]:
        is_label = _says(name, (*LABEL_NAMES, "mask", "masks"))
        return is_label, not _says(name, IMAGE_NAMES), -size_of(arrays[name])

    name = min(of_split(possible, split), key=preference)
    listing.remarks.chose("images", name, (n for n in possible if not _says(n, LABEL_NAMES)))
    return name


def _likely_labels(path: Path, arrays: Arrays, images: str, listing: Listing) -> list[str]:
    """y_train goes with x_train, and test/labels with test/images."""

    def rest(name: str) -> set[str]:
        return {*words_of(name)} - {*IMAGE_NAMES, *LABEL_NAMES, "npy"}

    possible = [
        name
        for name, each in arrays.items()
        if name != images and has_rows(each, arrays[images].shape[0])
        if sum(length > 1 for length in each.shape) <= 2
    ]
    # Beside a list of x, y is a coordinate.
    is_map = "x" in arrays and len(arrays["x"].shape) == 1
    usual = [name for name in possible if _says(name, LABEL_NAMES) and not (is_map and name == "y")]
    paired = [name for name in usual if rest(name) == rest(images or path.name)]
    likely = paired or [name for name in usual if not rest(name)]
    if likely:
        listing.remarks.chose("labels", likely[0], possible)
    else:
        listing.remarks.took_no_labels(possible)
    return likely[:1]


def _named(key: str, given: str, path: Path, arrays: Arrays, split: Split) -> str:
    for name in for_split(given, split):
        for spelling in (name, name.strip("/"), f"{name}.npy", Path(name).name):
            if spelling in arrays:
                return spelling
    raise not_found(key, given, path, (name or path.name for name in arrays))


def _says(name: str, words: tuple[str, ...]) -> bool:
    return any(word in words for word in words_of(name.rpartition("/")[2]))
