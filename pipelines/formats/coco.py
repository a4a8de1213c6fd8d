"""COCO: a folder of images, and a JSON file that lists them.

The path may be the JSON file, the images' folder, or the top of a release, which has both splits.
An image's class is that of its largest object.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from pipelines.formats import Entry, Split, Watch, base

_KINDS = ("instances", "image_info", "captions", "person_keypoints")


def recognises(path: Path) -> bool:
    return any(_annotations(path, split) for split in ("train", "val"))


def folders(path: Path) -> list[Path]:
    files = filter(None, (_annotations(path, split) for split in ("train", "val")))
    return [folder for file in files for folder in (file.parent, *_image_folders(path, file))]


def entries(path: Path, split: Split, watch: Watch) -> Iterator[Entry]:
    file = _annotations(path, split)
    if file is None:
        raise InputError(f"{path} has no annotations/instances_{split}*.json.")
    watch(file)
    try:
        labelled = _read(file)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is not a file of COCO annotations: {cause}.") from None

    places = _image_folders(path, file)
    first = [name for name, _ in labelled[:20]]
    folder = next((place for place in places if any((place / n).exists() for n in first)), None)
    if folder is None and first:
        raise InputError(f"{file} lists {first[0]}, which is not in {places[0]} or near it.")
    if folder:
        top = base(path)
        start = folder.relative_to(top) if folder.is_relative_to(top) else folder
        yield from (Entry(str(start / name), label) for name, label in labelled)


def _read(file: Path) -> list[tuple[str, str | None]]:
    def without_outlines(record: dict[str, Any]) -> dict[str, Any]:
        record.pop("segmentation", None)  # They would take gigabytes.
        return record

    content = json.loads(file.read_bytes(), object_hook=without_outlines)
    names = {category["id"]: str(category["name"]) for category in content.get("categories", [])}
    objects = [each for each in content.get("annotations", []) if "category_id" in each]
    objects.sort(key=lambda each: (not each.get("iscrowd"), _area(each)))
    labels = {
        each["image_id"]: names.get(each["category_id"], str(each["category_id"]))
        for each in objects
    }
    return [
        (image["file_name"].replace("\\", "/"), labels.get(image["id"]))
        for image in content["images"]
    ]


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
