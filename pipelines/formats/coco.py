"""COCO: a folder of images, and a JSON file that lists them.

The path may be the JSON file, the images' folder, or the top of a release, which has both splits.
An image's class is that of its largest object.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from pipelines.formats import roots
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, base

KEYS = ("root", "axes")

_KINDS = ("instances", "image_info", "captions", "person_keypoints")


def recognises(path: Path) -> bool:
    return any(_annotations(path, split) for split in ("train", "val"))


def folders(path: Path, split: Split, listing: Listing) -> list[Path]:
    """Return every folder that the images may be in, since reading the file can take a minute."""
    return [
        folder
        for part in ("train", "val")
        if (file := _annotations(path, part))
        for group in ([file.parent], *_places(path, file, part, listing))
        for folder in group
        if folder != file.parent.parent or folder == path
    ]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    file = path if listing.choices.format and path.is_file() else _annotations(path, split)
    if file is None:
        raise InputError(f"{path} has no annotations/instances_{split}*.json.")
    listing(file)
    try:
        labelled = _read(file, listing)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is not a file of COCO annotations: {cause}.") from None

    if not labelled:
        return
    first = [name for name, _ in labelled[:20]]
    places = _places(path, file, split, listing)
    for group in places:
        found = {place: sum((place / name).exists() for name in first) for place in group}
        if any(found.values()):
            folder = roots.choose(file, found, split, listing, _image_folders(path, file))
            listing.settled["root"], top = folder, base(path)
            start = folder.relative_to(top) if folder.is_relative_to(top) else folder
            for name, label in labelled:
                yield Entry(str(start / name), label if listing.wants_labels else None)
            return
    raise InputError(
        f"{file} lists {first[0]}, which is not in {places[0][0]} or near it. Set data.root."
    )


def _places(path: Path, file: Path, split: Split, listing: Listing) -> list[list[Path]]:
    return roots.candidates(file, split, listing, _image_folders(path, file))


def _read(file: Path, listing: Listing) -> list[tuple[str, str | None]]:
    def without_outlines(record: dict[str, Any]) -> dict[str, Any]:
        record.pop("segmentation", None)  # They would take gigabytes.
        return record

    content = json.loads(file.read_bytes(), object_hook=without_outlines)
    names = {_id(each["id"]): str(each["name"]) for each in content.get("categories") or []}
    objects = [each for each in content.get("annotations") or [] if "category_id" in each]
    objects.sort(key=lambda each: (not each.get("iscrowd"), _area(each)))
    categories = {_id(each["image_id"]): _id(each["category_id"]) for each in objects}
    labels = {image: names.get(category, category) for image, category in categories.items()}
    images = [(each["file_name"].replace("\\", "/"), _id(each["id"])) for each in content["images"]]
    listed = {number for _, number in images}
    if len(listed) < len(images) and labels:
        raise ValueError("two images have the same id, so their labels can't be told apart")
    for number in (_id(each["image_id"]) for each in objects):
        if number not in listed:
            listing.remarks.leave_out("annotations of no listed image", f"image_id {number}")
    return [(name, labels.get(number)) for name, number in images]


def _id(value: object) -> str:
    """Tools write the same id as 7, "7", "007" and 7.0."""
    text = str(value).removesuffix(".0")
    return str(int(text)) if text.isdecimal() else text


def _area(annotation: dict[str, Any]) -> float:
    *_, width, height = annotation.get("bbox") or (0, 0)
    return float(annotation.get("area") or width * height)


def _annotations(path: Path, split: Split) -> Path | None:
    if path.suffix.lower() == ".json":
        return path if path.is_file() else None
    if not path.is_dir():
        return None
    candidates = [
        *sorted(path.glob(f"annotations/instances_{split}*.json"), reverse=True),
        *(
            top / "annotations" / f"{kind}_{path.name}.json"
            for top in (path.parent, path.parent.parent)
            for kind in _KINDS
        ),
    ]
    return next((file for file in candidates if file.is_file()), None)


def _image_folders(path: Path, file: Path) -> list[Path]:
    part, top = file.stem.rpartition("_")[2], file.parent.parent
    if path.is_dir() and path != top:
        return [path]
    return [top / part, top / "images" / part, top / "images", file.parent / "images", file.parent]
