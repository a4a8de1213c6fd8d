"""Deciding a store's layout, and opening a store as its layout says.

Each kind of store in `formats.stores.KINDS` is a module here, with two functions for one file:

    choose(path, split, listing) -> Layout
    parts(path, layout, split, remarks) -> Iterator[Part]
"""

import contextlib
import copy
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from hpc.errors import InputError, Problem
from hpc.process import heartbeat
from pipelines.config import Choices
from pipelines.formats import Layout, Split, stores
from pipelines.formats.listing import Listing, Remarks
from pipelines.formats.names import base
from pipelines.stores.arrays.part import Part
from pipelines.stores.arrays.source import StoreSource, first_line
from pipelines.stores.labels import labels_of_texts

MOST_BANDS = 512


def settle(path: Path, kind: str, split: Split, choices: Choices) -> Layout:
    listing = Listing(choices)
    files = stores.files_of(path, kind, split, listing)
    names = [] if files == [path] else [str(file.relative_to(base(path))) for file in files]

    def choose(file: Path) -> Layout:
        with _opening(file, kind) as module:
            own: Layout = module.choose(file, split, listing)
        return replace(own, format=kind, first_label=choices.first_label)

    first, exceptions = choose(files[0]), {}
    if files[1:] and not choices.format and _is_one_image(path, files[0], first, split):
        listing.remarks.note(f"Each file is one image. data.format={kind} reads rows from each.")
        with _opening(files[0], kind) as module:
            has_choice = len(module.arrays(files[0], ())) > 1
        first = replace(first, image_per="file", images=first.images if has_choice else None)
    else:
        others = zip(names[1:], map(choose, files[1:]), strict=True)
        exceptions = {name: own for name, own in others if own != first}
    if choices.root and kind != "parquet" and split == "train":
        listing.remarks.note(f"data.root has no effect on {path}.")
    return replace(
        first, root=choices.root, files=tuple(names), exceptions=exceptions, remarks=listing.remarks
    )


def open_store(path: Path, layout: Layout, split: Split) -> StoreSource:
    top, remarks = base(path), copy.deepcopy(layout.remarks)
    files = [top / name for name in layout.files] or [path]
    if layout.image_per == "file":
        return StoreSource(files, [_image_per_file(path, files, layout, split)], layout, remarks)
    parts = []
    for file, name in zip(files, layout.files or [""], strict=True):
        own = replace(layout.exceptions.get(name, layout), root=layout.root)
        parts += _parts(file, own, split, remarks)
    if not parts:
        raise InputError(f"{path} holds no images.")
    return StoreSource(files, parts, layout, remarks)


@contextlib.contextmanager
def _opening(file: Path, kind: str) -> Iterator[ModuleType]:
    """Give the module that reads a file, and put whatever its library raises into words."""
    heartbeat.beat(f"{heartbeat.STARTING}: opening {file.name}", alone=True)
    if not (file.is_file() or file.is_dir()):
        raise InputError(f"{file} {'is not a regular file' if file.exists() else 'is missing'}.")
    module = _module(kind)
    try:
        yield module
    except (Problem, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{file} can't be read as {kind}: {first_line(error)}.") from None


def _module(kind: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{kind}")


def _parts(file: Path, layout: Layout, split: Split, remarks: Remarks) -> list[Part]:
    with _opening(file, layout.format) as module:
        return [part for part in module.parts(file, layout, split, remarks) if part.rows]


def _is_one_image(top: Path, file: Path, layout: Layout, split: Split) -> bool:
    """A square array is, and so is one with few planes that lies in a class's folder."""
    parts = [] if layout.labels else _parts(file, layout, split, Remarks())
    if len(parts) != 1 or len(shape := parts[0].shape) not in (2, 3):
        return False
    is_in_a_class = top.is_dir() and len(Path(parts[0].name).relative_to(top).parts) > 2
    return shape[0] == shape[1] or (is_in_a_class and shape[0] <= MOST_BANDS)


def _image_per_file(top: Path, files: Sequence[Path], layout: Layout, split: Split) -> Part:
    """Such a store is like a folder: an image's class is the top folder that it is in."""
    if missing := next((file for file in files if not file.exists()), None):
        raise InputError(f"{missing} is missing.")

    def whole(file: Path) -> Any:
        (part,) = _module(layout.format).parts(file, layout, split, Remarks())
        return part.read(0, part.rows)

    inside = [file.relative_to(top).parts[:-1] if top.is_dir() else () for file in files]
    return Part(
        name=str(top),
        rows=len(files),
        row_bytes=0,
        read=lambda start, end: [whole(file) for file in files[start:end]],
        labels=labels_of_texts([next(iter(folders), None) for folders in inside]),
    )
