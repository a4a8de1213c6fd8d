"""Reading the files of MNIST and CIFAR into arrays."""

import gzip
import pickletools
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.published import Files

Arrays = tuple[NDArray[np.uint8], NDArray[np.int64], list[str]]
"""RGB pixels as (image, height, width, 3), labels, and the names of the classes."""

_DAMAGE = (ValueError, LookupError, EOFError, OSError, struct.error, tarfile.TarError, zlib.error)
_CIFAR_BYTES = 3 * 32 * 32
_CIFAR_BATCHES = {"train": r"(data_batch_\d|train)(\.bin)?", "val": r"test(_batch)?(\.bin)?"}
_CIFAR_NAMES = r"(batches\.)?meta(\.txt)?|fine_label_names\.txt"


def read(files: Files) -> Arrays:
    try:
        pixels, labels, classes = _idx(files) if files.kind == "idx" else _cifar(files)
        if len(pixels) != len(labels):
            raise ValueError(f"it has {len(pixels)} images and {len(labels)} labels")
        return pixels, labels, classes or [str(label) for label in range(labels.max() + 1)]
    except _DAMAGE as error:
        raise InputError(f"{files.paths[0]} is damaged, or not as published: {error}.") from None


def _idx(files: Files) -> Arrays:
    images, labels = files.paths
    gray = _read_idx(images)
    numbers = _read_idx(labels).astype(np.int64) if labels.exists() else np.full(len(gray), -1)
    return np.repeat(gray[..., None], 3, axis=-1), numbers, list(files.classes)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    axes = raw[3]
    shape = struct.unpack_from(f">{axes}I", raw, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape)


def _cifar(files: Files) -> Arrays:
    members = dict(_members(files.paths[0], f"{_CIFAR_BATCHES[files.split]}|{_CIFAR_NAMES}"))
    classes: list[str] = []
    batches = []
    for name, content in sorted(members.items()):
        if name.endswith(".txt"):
            classes = content.decode().split()
        elif name.endswith("meta"):
            values = _pickled_values(content)
            classes = list(map(str, _list_under(values, "label_names", "fine_label_names")))
        elif name.endswith(".bin"):
            label_bytes = 1 if "batch" in name else 2  # CIFAR-100's coarse label comes first.
            rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_BYTES)
            batches.append((rows[:, label_bytes:], rows[:, label_bytes - 1]))
        else:
            values = _pickled_values(content)
            longest = max((value for value in values if isinstance(value, str)), key=len)
            rows = np.frombuffer(longest.encode("latin-1"), np.uint8).reshape(-1, _CIFAR_BYTES)
            batches.append((rows, np.array(_list_under(values, "labels", "fine_labels"))))
    planes, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
    pixels = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(pixels), labels.astype(np.int64), classes


def _members(path: Path, wanted: str) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        yield from (
            (f.name, f.read_bytes()) for f in path.iterdir() if re.fullmatch(wanted, f.name)
        )
        return
    with tarfile.open(path) as tar:
        for member in tar:
            name = Path(member.name).name
            if re.fullmatch(wanted, name) and (file := tar.extractfile(member)):
                yield name, file.read()


def _pickled_values(content: bytes) -> list[str | int | None]:
    """Return the texts and numbers in a pickle, with None wherever a list grows.

    The pickle is only parsed. Loading it would run whatever it says.
    """
    values: list[str | int | None] = []
    for opcode, value, _ in pickletools.genops(content):
        # Protocol 2 writes bytes as text, followed by the name of its encoding.
        if re.search("STRING|UNICODE|BYTES|INT", opcode.name) and value != "latin1":
            values.append(value.decode("latin-1") if isinstance(value, bytes) else value)
        elif opcode.name.startswith("APPEND"):
            values.append(None)
    return values


def _list_under(values: list[str | int | None], *keys: str) -> list[str | int]:
    """Python writes a list in pieces of 1000 items, so a shorter piece is the last."""
    start = next((values.index(key) for key in keys if key in values), None)
    if start is None:
        raise ValueError(f"it has no {keys[0]}")
    items: list[str | int] = []
    while True:
        end = values.index(None, start + 1) if None in values[start + 1 :] else start
        piece = [value for value in values[start + 1 : end] if value is not None]
        if not piece or any(type(value) is not type((items or piece)[0]) for value in piece):
            return items
        items += piece
        if len(piece) < 1000:
            return items
        start = end
