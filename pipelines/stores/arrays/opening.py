"""Deciding a store's layout, and opening a store as its layout says.

Each kind of store in `formats.stores.KINDS` is a module here, with two functions for one file:

    choose(path, split, listing, among) -> Layout
    parts(path, layout, remarks) -> Iterator[Part]
"""

import contextlib
import copy
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hpc.errors import InputError, Problem
from hpc.process import heartbeat
from pipelines.choices import Choices
from pipelines.formats import Layout, Split, stores
from pipelines.formats.conventions import axes, splits
from pipelines.formats.listing import Listing, Remarks
from pipelines.formats.names import base
from pipelines.stores import labels
from pipelines.stores.arrays.choosing import Among
from pipelines.stores.arrays.part import Part
from pipelines.stores.arrays.source import StoreSource, first_line
from pipelines.stores.bands import Bands
from pipelines.stores.interface import Source
from pipelines.stores.subset import Subset


def settle(path: Path, kind: str, split: Split, choices: Choices) -> Layout:
    layout = _without_first_label(path, kind, split, choices)
    if choices.first_label is not None or layout.image_per == "array":
        return layout

    def every_label() -> Iterator[labels.Labels]:
        """One part or one split may lack a class, so all of them decide together."""
        yield from (part.labels for part in _parts(path, layout, Remarks()) if part.labels)
        with contextlib.suppress(InputError):
            other = _without_first_label(
                path, kind, "val" if split == "train" else "train", choices
            )
            yield from (part.labels for part in _parts(path, other, Remarks()) if part.labels)

    return replace(layout, first_label=labels.first_of(every_label()) if layout.labels else None)


def open_store(path: Path, layout: Layout) -> Source:
    remarks = copy.deepcopy(layout.remarks)
    each_band = [_source(path, _of_the_band(layout, x), remarks) for x in layout.bands]
    source = Bands(each_band, layout) if each_band else _source(path, layout, remarks)
    if not layout.split:
        return source
    names = np.array(_split_names(path, layout))
    is_taken = np.isin(np.char.lower(names), layout.splits)
    for name in np.unique(names[~is_taken]).tolist():
        rows = np.flatnonzero(names == name)
        remarks.leave_out(splits.others(name), source.name(int(rows[0])), len(rows))
    if not is_taken.any():
        raise InputError(f"no row of {path} is in the split {layout.splits[0]} any more.")
    return Subset(source, np.flatnonzero(is_taken))


def _without_first_label(path: Path, kind: str, split: Split, choices: Choices) -> Layout:
    listing = Listing(choices)
    files = stores.files_of(path, kind, split, listing)
    names = [] if files == [path] else [str(file.relative_to(base(path))) for file in files]
    among: Among = "classes" if names and _class_of(names[0]) else "files"

    def choose(file: Path) -> Layout:
        with _opening(file, kind) as module:
            own: Layout = module.choose(file, split, listing, among if files[1:] else "nothing")
        keys = {key: getattr(choices, key) for key in ("masks", "first_label", "as_stored")}
        return replace(own, format=kind, **keys)

    first, exceptions = choose(files[0]), {}
    is_one_image = (
        first.image_per == "row" and kind not in stores.TABLES and first.axes in axes.PLAIN
    )
    if files[1:] and is_one_image:
        with _opening(files[0], kind) as module:
            has_choice = len(module.arrays(files[0], ())) > 1
        first = replace(first, image_per="file", images=first.images if has_choice else None)
    else:
        others = zip(names[1:], map(choose, files[1:]), strict=True)
        exceptions = {name: own for name, own in others if own != first}
    layout = replace(first, root=choices.root, files=tuple(names), exceptions=exceptions)
    if layout.split:
        found = {*_split_names(path, layout)}
        is_meant = splits.column_is_meant(layout.split, found, listing)
        if not (is_meant and splits.choose(found, path, split, listing)):
            layout = replace(layout, split=None)
    splits.check_keys(path, split, listing)
    return replace(layout, splits=listing.settled.get("splits", ()), remarks=listing.remarks)


def _of_the_band(layout: Layout, name: str) -> Layout:
    exceptions = {file: _of_the_band(own, name) for file, own in layout.exceptions.items()}
    return replace(layout, images=name, exceptions=exceptions)


def _split_names(path: Path, layout: Layout) -> list[str]:
    """The column of splits is read as one of labels would be."""

    def with_the_column(own: Layout) -> Layout:
        exceptions = {file: with_the_column(each) for file, each in own.exceptions.items()}
        return replace(own, labels=(str(layout.split),), first_label=0, exceptions=exceptions)

    source = _source(path, with_the_column(layout), Remarks())
    names = [*(splits.in_column(str(layout.split), cell) for cell in source.classes), ""]
    return [names[label] for label in source.labels.tolist()]


def _source(path: Path, layout: Layout, remarks: Remarks) -> StoreSource:
    if not (parts := list(_parts(path, layout, remarks))):
        raise InputError(f"{path} holds no images.")
    return StoreSource(_files(path, layout), parts, layout, remarks)


def _files(path: Path, layout: Layout) -> list[Path]:
    top = base(path)
    return [top / name for name in layout.files] or [path]


def _parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    files = _files(path, layout)
    if layout.image_per == "file":
        yield _image_per_file(base(path), files, layout, remarks)
        return
    for file, name in zip(files, layout.files or [""], strict=True):
        own = replace(layout.exceptions.get(name, layout), root=layout.root)
        with _opening(file, layout.format) as module:
            parts = [part for part in module.parts(file, own, remarks) if part.rows]
        yield from (replace(part, file=str(file)) for part in parts)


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


def _image_per_file(top: Path, files: Sequence[Path], layout: Layout, remarks: Remarks) -> Part:
    """Such a store is like a folder. Unless each file has a label, the folders are the classes."""
    if missing := next((file for file in files if not file.exists()), None):
        raise InputError(f"{missing} is missing.")

    def whole(file: Path) -> Any:
        (part,) = _module(layout.format).parts(file, replace(layout, labels=()), Remarks())
        return part.read(0, 1)[0]

    def label_of(file: Path) -> labels.Labels:
        with _opening(file, layout.format) as module:
            (part,) = module.parts(file, layout, remarks)
        found: labels.Labels = part.labels
        return found

    by_folder = labels.labels_of_texts([*map(_class_of, layout.files)])
    return Part(
        name=str(top),
        rows=len(files),
        row_names=layout.files,
        row_bytes=0,
        read=lambda start, end: [whole(file) for file in files[start:end]],
        labels=labels.joined([*map(label_of, files)]) if layout.labels else by_folder,
    )


def _class_of(name: str) -> str | None:
    *folders, _ = name.split("/")
    return next(iter(folders[bool(folders and splits.named_by(folders[0])) :]), None)
