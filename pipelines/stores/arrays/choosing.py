"""Choosing the images, their axes and the labels among named arrays: of NumPy, HDF5 or Zarr."""

from pathlib import Path
from typing import Any, Literal

from hpc.errors import InputError
from pipelines.formats import Layout, Split
from pipelines.formats.conventions import axes, masks, splits
from pipelines.formats.listing import Listing, in_words, not_found, the_images
from pipelines.formats.names import IMAGE_NAMES, LABEL_NAMES, says, usual_labels, words_of
from pipelines.pixels import ChannelAxis
from pipelines.stores.arrays import named
from pipelines.stores.arrays.named import Arrays

Among = Literal["nothing", "labels", "files", "classes"]
"""What an array lies among: a label for each of its rows, other files, or folders of classes."""

MANY_ARRAYS = 32


def label_names(split: Split, listing: Listing) -> list[str]:
    """Return the names that `data.labels` may mean. They may be those of other files."""
    given = listing.choices.labels * listing.wants_labels
    return [name for each in given for name in splits.counterparts(each, split, listing)]


def layout_of(path: Path, arrays: Arrays, split: Split, listing: Listing, among: Among) -> Layout:
    choices = listing.choices
    arrays = named.without_masks(arrays, choices.masks)
    given = choices.bands or ([choices.images] if choices.images else [])
    if "" in arrays and not choices.bands:
        images = [""]
    elif given:
        images = [_named_images(name, path, arrays, split, listing) for name in given]
    elif len(named.pictures_in(arrays)) > max(MANY_ARRAYS, len(arrays) / 2):
        return _image_per_array(path, arrays, split, listing)
    else:
        images = [_likely_images(path, arrays, split, listing)]
    if not (shape := arrays[images[0]].shape):
        raise InputError(f"{path} holds a single value, or a pickled object, and no images.")
    own_split = splits.named_in(images[0] or path.name)
    if splits.named_in(images[0]):
        listing.settled["splits"] = (own_split,)
    beside = _beside(arrays, images, own_split, as_rows=choices.as_rows)
    has_label_rows = any(_is_label(x) and named.is_column(beside[x], shape[0]) for x in beside)
    among = "labels" if has_label_rows else "nothing" if choices.format else among
    letters = _axes(path / images[0], arrays[images[0]], listing, among)
    count = named.count_of(shape, letters)
    columns = [name for name in beside if named.is_column(beside[name], count)]
    given_labels = choices.labels * listing.wants_labels
    labels = [_named("labels", name, path, arrays, own_split) for name in given_labels]
    if listing.wants_labels and not labels:
        labels = _likely_labels(columns, images[0] or path.name, listing)
    column = splits.column_among(columns, listing)
    return Layout(
        format="",
        images=images[0],
        bands=tuple(images) if images[1:] else (),
        labels=tuple(labels),
        split=column and _named("split", column, path, arrays, own_split),
        axes=letters,
        channel_axis=_channel_axis(letters, choices.channel_axis),
    )


def _beside(arrays: Arrays, images: list[str], own_split: str, *, as_rows: bool) -> Arrays:
    """Return the arrays that may say something about each image."""
    shape = arrays[images[0]].shape
    # An array with a value for each pixel is a mask. Beside a list of x, y is a coordinate.
    of_masks = [each for each in (shape, shape[:-1], shape[1:]) if len(each) > 1 and not as_rows]
    is_map = "x" in arrays and "x" not in images and len(arrays["x"].shape) == 1
    return {
        name: each
        for name, each in arrays.items()
        if name not in images and (splits.named_in(name) in ("", own_split) or says(name, ["is"]))
        if each.shape not in of_masks and not (is_map and name == "y")
    }


def _image_per_array(path: Path, arrays: Arrays, split: Split, listing: Listing) -> Layout:
    listing.remarks.note("Each array is one image. data.images can choose one that holds many.")
    names = named.pictures_in(arrays)
    masks.refuse_masks([f"{name}.npy" for name in names], path, listing)
    found = [splits.of_path(name) for name in names]
    letters = _axes(path / names[0], arrays[names[0]], listing, "classes")
    if letters not in (None, *axes.PLAIN):
        raise InputError(f"each array of {path} is one image, so data.axes must be cyx or yxc.")
    return Layout(
        format="",
        image_per="array",
        labels=("group",) * listing.wants_labels,
        splits=splits.choose_among_folders(found, path, split, listing) or (),
        axes=letters,
        channel_axis=_channel_axis(letters, listing.choices.channel_axis),
    )


def _axes(name: Path, array: Any, listing: Listing, among: Among) -> str | None:
    """None stands for rows along the first axis, which need not be images."""
    choices, shape = listing.choices, array.shape
    if named.holds_files(array):
        return None
    if choices.axes:
        return axes.checked(choices.axes, name, shape)
    of_its_shape = axes.of_one_file if among in ("files", "classes") else axes.of_many_images
    usual = (
        "nyx" if (among, len(shape)) == ("labels", 3) else of_its_shape(shape, choices.channel_axis)
    )
    if among == "files" and usual == "cyx" and shape[0] > axes.FEW_BANDS:
        usual = usual if choices.channel_axis == "first" else None  # It may be a stack.
    has_images_first = among == "labels" and shape[0] != shape[-1]  # Python has written it.
    if hasattr(array, "is_matlab") and len(shape) > 2 and not has_images_first:
        usual = axes.of_matlab(shape, choices.channel_axis)
    if choices.as_rows or choices.as_stored:
        is_one_image = among == "classes" or (among == "files" and shape[:1] == shape[1:2])
        return usual if is_one_image and usual in axes.PLAIN else None
    letters = axes.of_names(named.names_of_axes(array), usual)
    if not letters and len(shape) in (3, 4):
        raise axes.UnknownAxes(name, shape)
    return letters


def _channel_axis(letters: str | None, given: ChannelAxis) -> ChannelAxis:
    if not letters or "c" not in letters:
        return given
    return "first" if letters in ("cyx", "ncyx") else "last"


def _likely_images(path: Path, arrays: Arrays, split: Split, listing: Listing) -> str:
    possible = [
        name
        for name, each in arrays.items()
        if (len(each.shape) > 1 and each.dtype.kind in "buif")
        or (named.holds_files(each) and says(_own(name), IMAGE_NAMES))
    ]
    if not possible:
        raise InputError(f"{path} has no array of images. It has {in_words(arrays) or 'nothing'}.")
    possible = [name for name in possible if not _is_label(name)] or possible
    # Beside a stack, an array with two axes is a table or a map of coordinates.
    possible = [name for name in possible if len(arrays[name].shape) != 2] or possible
    if taken := splits.choose({*map(splits.named_in, possible)}, path, split, listing):
        possible = [name for name in possible if splits.named_in(name) in taken]
    name = the_images(possible, lambda name: says(_own(name), IMAGE_NAMES), path)
    if rest := in_words(each for each in possible if each != name):
        listing.remarks.note(f"The images are from {name}. data.images can choose {rest}.")
    return name


def _named_images(given: str, path: Path, arrays: Arrays, split: Split, listing: Listing) -> str:
    """A key that names the training split or none means its counterpart in the split to read."""
    if given not in arrays and not splits.named_in(given):
        alike = [
            name for own in (f"train {given}", f"{given} train") for name in _alike(own, arrays)
        ]
    else:
        alike = _alike(given, arrays) * (split == "val" and splits.named_in(given) in splits.TRAIN)
    if by_split := {splits.named_in(name): name for name in alike}:
        return by_split[(splits.choose(by_split, path, split, listing) or [*by_split])[0]]
    return _named("images", given, path, arrays)


def _named(key: str, given: str, path: Path, arrays: Arrays, own_split: str = "") -> str:
    """A key that names the training split means `own_split`, which is that of the images."""
    spellings: tuple[str, ...] = (given, given.strip("/"), f"{given}.npy", Path(given).name)
    if own_split and splits.named_in(given) in splits.TRAIN:
        arrays = {name: arrays[name] for name in arrays if splits.named_in(name) == own_split}
        spellings += tuple(name for each in spellings for name in _alike(each, arrays))
    if not (found := [name for name in spellings if name in arrays]):
        raise not_found(key, given, path, (name or path.name for name in arrays))
    return found[0]


def _alike(given: str, arrays: Arrays) -> list[str]:
    return [name for name in arrays if splits.without_split(name) == splits.without_split(given)]


def _likely_labels(columns: list[str], images: str, listing: Listing) -> list[str]:
    """y_train goes with x_train, and test/labels with test/images."""

    def rest(name: str) -> set[str]:
        return {*words_of(name)} - {*IMAGE_NAMES, *LABEL_NAMES, "npy"}

    usual = [name for name in columns if _is_label(name)]
    likely = [x for x in usual if rest(x) == rest(images)] or [x for x in usual if not rest(x)]
    likely = usual_labels(likely) if likely[1:] else likely
    likely = likely if len(likely) == 1 else []
    listing.remarks.chose_labels(likely, columns)
    return likely


def _is_label(name: str) -> bool:
    return says(_own(name), LABEL_NAMES) and name not in named.CLASS_NAMES


def _own(name: str) -> str:
    return name.rpartition("/")[2]
