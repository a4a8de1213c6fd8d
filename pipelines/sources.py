"""Sources: numbered images, with labels where there are any."""

import gzip
import hashlib
import io
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from hpc.errors import Problem
from pipelines import listing
from pipelines.config import Location

DEMO_FOLDER = Path(__file__).parent / "demo"
DEMO_CLASSES = (
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle boot",
)  # fmt: skip


@dataclass(frozen=True)
class Sample:
    data: NDArray[np.uint8]
    """A file's bytes if the source is `encoded`, else RGB pixels as (height, width, 3)."""

    height: int
    width: int
    """The size when upright, after any EXIF rotation."""


class Source(Protocol):
    encoded: bool

    classes: Sequence[str]
    """The name of each label. Empty if any image has none."""

    labels: NDArray[np.int64]

    def __len__(self) -> int: ...

    def name(self, index: int) -> str: ...

    def read(self, index: int) -> Sample: ...

    def fingerprint(self) -> str:
        """Differs when the list of images does."""


def open_source(location: Location, split: Literal["train", "val"]) -> Source:
    return FolderSource(location) if isinstance(location, Path) else DemoSource(split)


class DemoSource:
    encoded = False
    classes: Sequence[str] = DEMO_CLASSES

    def __init__(self, split: Literal["train", "val"]) -> None:
        prefix = {"train": "train", "val": "t10k"}[split]
        gray = _read_idx(DEMO_FOLDER / f"{prefix}-images-idx3-ubyte.gz")
        self._pixels = np.repeat(gray[..., None], 3, axis=-1)
        self.labels = _read_idx(DEMO_FOLDER / f"{prefix}-labels-idx1-ubyte.gz").astype(np.int64)

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"demo image {index}"

    def read(self, index: int) -> Sample:
        pixels = self._pixels[index]
        return Sample(pixels, pixels.shape[0], pixels.shape[1])

    def fingerprint(self) -> str:
        return hashlib.sha256(self._pixels.data).hexdigest()[:16]


def _read_idx(path: Path) -> NDArray[np.uint8]:
    raw = gzip.decompress(path.read_bytes())
    axes = raw[3]
    shape = struct.unpack_from(f">{axes}I", raw, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape)


class FolderSource:
    encoded = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = list(listing.image_names(folder))
        folders = [listing.class_of(name) for name in self._names]
        self.classes: Sequence[str] = [] if None in folders else sorted(map(str, set(folders)))
        label_of = {name: label for label, name in enumerate(self.classes)}
        self.labels = np.array([label_of.get(str(name), -1) for name in folders], np.int64)

    def __len__(self) -> int:
        return len(self._names)

    def name(self, index: int) -> str:
        return str(self._folder / self._names[index])

    def read(self, index: int) -> Sample:
        try:
            return _sample_of(Path(self.name(index)).read_bytes())
        except DECODING_ERRORS as error:
            raise unreadable(self.name(index), error) from None

    def fingerprint(self) -> str:
        return hashlib.sha256(os.fsencode("\0".join(self._names))).hexdigest()[:16]


DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What PIL raises for a bad file."""


def unreadable(name: str, error: Exception) -> Problem:
    cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
    return Problem(f"{name} can't be read: {cause}.\nReplace the file, or remove it.")


def _sample_of(content: bytes) -> Sample:
    image = Image.open(io.BytesIO(content))  # reads only the header
    if image.format in ("JPEG", "MPO"):
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = reversed(image.size) if turned else image.size
    elif image.format == "PNG" and b"eXIf" not in content:
        width, height = image.size
    else:
        # DALI has no decoder for some of the rest, and does not turn them all upright as PIL does.
        upright, bitmap = decode(content), io.BytesIO()
        upright.save(bitmap, "BMP")
        content, (width, height) = bitmap.getvalue(), upright.size
    return Sample(np.frombuffer(content, np.uint8), height, width)


def decode(content: bytes) -> Image.Image:
    """Decode a file with PIL, to upright 8-bit RGB."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image.convert("RGB")
