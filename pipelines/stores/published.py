"""MNIST and CIFAR as a source. Their files are read into memory."""

import gzip
import hashlib
import io
import os
import pickle
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.config import Location
from pipelines.decoding.conversion import Content
from pipelines.formats import Split, published
from pipelines.formats.published import Files
from pipelines.stores.interface import Source

Arrays = tuple[NDArray[np.uint8], NDArray[np.int64], list[str]]
"""RGB pixels as (image, height, width, 3), labels, and the names of the classes."""

_DAMAGE = (ValueError, LookupError, EOFError, OSError, struct.error, tarfile.TarError, zlib.error)
_BAD_PICKLE = (pickle.UnpicklingError, TypeError, AttributeError, StopIteration)
_CIFAR_BYTES = 3 * 32 * 32
_CIFAR_BATCHES = {"train": r"(data_batch_\d|train)(\.bin)?", "val": r"test(_batch)?(\.bin)?"}
_CIFAR_NAMES = r"(batches\.)?meta(\.txt)?|fine_label_names\.txt"


class ArraySource(Source):
    encoded, in_memory = False, True

    def __init__(self, arrays: Arrays, title: str) -> None:
        self._title = title
        self._pixels, self.labels, self.classes = arrays

    def name(self, index: int) -> str:
        return f"{self._title} {index}"

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return [self._pixels[index] for index in indices]

    def fingerprint(self) -> str:
        return hashlib.sha256(self._pixels.data).hexdigest()[:16]


def open_published(location: Location, split: Split) -> ArraySource:
    files = published.find(location, split)
    assert files
    try:
        pixels, labels, classes = _idx(files) if files.kind == "idx" else _cifar(files)
        if len(pixels) != len(labels):
            raise ValueError(f"it has {len(pixels)} images and {len(labels)} labels")
        classes = classes or [str(label) for label in range(labels.max() + 1)]
    except (*_DAMAGE, *_BAD_PICKLE) as error:
        raise InputError(f"{files.paths[0]} is damaged, or not as published: {error}.") from None
    return ArraySource((pixels, labels, classes), f"{location} {split}")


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
            classes = list(map(os.fsdecode, _unpickled(content)["label_names"]))
        elif name.endswith(".bin"):
            label_bytes = 1 if "batch" in name else 2  # CIFAR-100's coarse label comes first.
            rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_BYTES)
            batches.append((rows[:, label_bytes:], rows[:, label_bytes - 1]))
        else:
            batch = _unpickled(content)
            raw = next(part for part in batch["data"].parts if isinstance(part, bytes | bytearray))
            rows = np.frombuffer(raw, np.uint8).reshape(-1, _CIFAR_BYTES)
            batches.append((rows, np.array(batch["labels"], np.int64)))
    planes, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
    pixels = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(pixels), labels.astype(np.int64), classes


def _members(path: Path, wanted: str) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        found = (file for file in path.iterdir() if re.fullmatch(wanted, file.name))
        yield from ((file.name, file.read_bytes()) for file in found)
        return
    with tarfile.open(path) as tar:
        for member in tar:
            name = Path(member.name).name
            if re.fullmatch(wanted, name) and (file := tar.extractfile(member)):
                yield name, file.read()


class _Inert:
    """Takes the place of any class or function that a pickle names, and only keeps its data."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Nothing that the file names is imported or run. Protocol 2 makes bytes with encode."""
        return str.encode if (module, name) == ("_codecs", "encode") else _Inert


def _unpickled(content: bytes) -> dict[str, Any]:
    """Return a CIFAR file's dictionary. CIFAR-100's fine labels take CIFAR-10's keys."""
    found = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {os.fsdecode(key).removeprefix("fine_"): value for key, value in found.items()}
