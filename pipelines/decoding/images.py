"""Checking the photos that go to a backend as files, and saying what is wrong with a bad one.

`inspect` and `decode` get only plain photos from a new run. A run from the first release gives them
every file, so what they do with the others must not change.
"""

import contextlib
import io
import logging
import struct
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

log = logging.getLogger(__name__)

MAX_PIXELS = 100_000_000
"""A larger image counts as bad, and is never decoded."""

_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels. data.tile_size reads a larger TIFF in tiles"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_PNG_START, _JPEG_START, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_PROGRESSIVE = 0xC2
_TURNED = range(2, 9)
"""The EXIF orientations of an image that is not stored upright."""


class BadImage(Exception):
    """The file itself is unusable, so a retry would not help. The message gives the reason."""


class Sample(NamedTuple):
    data: NDArray[Any]
    """A JPEG, PNG or BMP file, or else values as (height, width, channels), or a row."""

    height: int
    width: int
    """The size when upright, after any EXIF rotation."""


def inspect(content: bytes) -> Sample:
    """Read the header. Only a file that DALI can't take, or that looks cut short, is decoded."""
    size = _plain_size(content) or _size_by_pil(content)
    if size is None:
        return as_bitmap(content)
    check_size(*size)
    return Sample(np.frombuffer(content, np.uint8), *size)


def as_bitmap(content: bytes) -> Sample:
    """Decode a file with PIL, and return it as a BMP file, which every backend can decode."""
    return bitmap_of(decode(content))


def bitmap_of(image: Image.Image) -> Sample:
    bitmap = io.BytesIO()
    image.save(bitmap, "BMP")
    return Sample(np.frombuffer(bitmap.getvalue(), np.uint8), image.height, image.width)


def decode(content: bytes) -> Image.Image:
    """Decode a file with PIL, to upright 8-bit RGB."""
    with opened(content) as image:
        image.load()
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    if orientation_of(image) in _TURNED:
        with contextlib.suppress(Exception):  # It turns the pixels, and then rewrites the EXIF.
            ImageOps.exif_transpose(image := image.copy(), in_place=True)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these instead of scaling.
        values = np.nan_to_num(np.asarray(image, np.float32))
        full = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / full)).round().clip(0, 255).astype(np.uint8))
    # PIL warns if such an image goes straight to RGB.
    if isinstance(image.info.get("transparency"), bytes):
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def warn_of(bad: Mapping[str, str]) -> None:
    for name, reason in bad.items():
        log.warning(f"{name} is bad, and is left out: {reason}.")


def picture(sample: Sample) -> Image.Image:
    return decode(sample.data.tobytes()) if sample.data.ndim == 1 else Image.fromarray(sample.data)


def is_bitmap(sample: Sample) -> bool:
    return sample.data[:2].tobytes() == b"BM"


def is_jpeg(sample: Sample) -> bool:
    return sample.data.ndim == 1 and sample.data[:2].tobytes() == _JPEG_START


def is_plain_jpeg(sample: Sample) -> bool:
    """Whether it is a JPEG that needs no turning."""
    if not is_jpeg(sample):
        return False
    with opened(sample.data.tobytes()) as image:
        return orientation_of(image) not in _TURNED and image.mode in ("RGB", "L")


def jpeg_components(content: bytes) -> int | None:
    """Return the number of bands of an ordinary 8-bit JPEG, and None for any other file."""
    return content[at + 9] if (at := _frame_of(content)) else None


def first_rows_of(jpeg: bytes, rows: int) -> bytes | None:
    """Return a sequential 8-bit JPEG with a lower height in its header, so that a decoder stops
    soon after these rows. Two more are kept, since colours are interpolated between rows."""
    if not (at := _frame_of(jpeg)) or jpeg[at + 1] == _PROGRESSIVE:
        return None
    height = min(int.from_bytes(jpeg[at + 5 : at + 7]), rows + 2)
    return b"".join([jpeg[: at + 5], height.to_bytes(2), jpeg[at + 7 :]])


def _frame_of(content: bytes) -> int | None:
    """Return where the header of an ordinary 8-bit JPEG's frame begins."""
    at = 2
    with contextlib.suppress(struct.error):
        while content.startswith(_JPEG_START):
            marker, length, bits, *_ = struct.unpack_from(">HHBHHB", content, at)
            if marker in (0xFFC0, 0xFFC1, 0xFFC2):
                return at if bits == 8 else None
            if marker < 0xFFC0 or marker == 0xFFDA:
                break
            at += 2 + length
    return None


def _plain_size(content: bytes) -> tuple[int, int] | None:
    """Return the size of a whole JPEG or PNG with no EXIF. PIL would hold the GIL for longer."""
    with contextlib.suppress(struct.error):
        if content.startswith(_PNG_START):
            width, height = struct.unpack_from(">II", content, 16)
            return (height, width) if content[-8:-4] == b"IEND" and b"eXIf" not in content else None
        at = 2
        while content.startswith(_JPEG_START) and content.endswith(_JPEG_END):
            marker, length, _, height, width = struct.unpack_from(">HHBHH", content, at)
            if marker in (0xFFC0, 0xFFC2):  # the frame's header, baseline or progressive
                return height, width
            if marker not in (0xFFE0, 0xFFE2, 0xFFDB, 0xFFC4, 0xFFFE):  # JFIF, ICC, tables, comment
                break
            at += 2 + length
    return None


def _size_by_pil(content: bytes) -> tuple[int, int] | None:
    """Return the upright size of a JPEG that DALI would turn as PIL does."""
    with opened(content) as image:
        if image.format not in ("JPEG", "MPO"):
            return None
        orientation, size = orientation_of(image), (image.height, image.width)
        if orientation in _TURNED and b"tiff:Orientation" in image.info.get("xmp", b""):
            return None
        if not content.endswith(_JPEG_END):  # A GPU's decoder might fill in what is missing.
            image.draft("L", (1, 1))
            image.load()
    return size[::-1] if orientation in (5, 6, 7, 8) else size


@contextlib.contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    if not content:
        raise BadImage("it is empty")
    try:
        image = Image.open(io.BytesIO(content))
        check_size(image.height, image.width)
        if image.format == "EPS":  # PIL would hand it to Ghostscript, as a program.
            raise UnidentifiedImageError
        yield image
    except UnidentifiedImageError:
        raise BadImage("it is not an image") from None
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # PIL's decoders raise all kinds.
        raise BadImage(f"it can't be decoded: {error}") from None


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    if not height * width:
        raise BadImage("it has no pixels")


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF leaves the pixels good.
        return 1
