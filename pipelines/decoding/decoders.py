"""Decoding any file to the values that it holds, with all their bands and bits."""

import io
import logging
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from hpc.errors import MissingPackage
from pipelines import extras
from pipelines.decoding import images, jpeg2000, png, scans, tiff
from pipelines.decoding.decoded import Decoded, Values, check_bytes, upright
from pipelines.decoding.images import BadImage
from pipelines.pixels import PHOTOS, Pixels

ARRAY_START = b"\x93NUMPY"

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNM_LARGEST = re.compile(rb"P[2356](?:(?:\s|#.*\n)+(\d+)){3}")
_FRAMES = "have several frames, of which the first is taken"

logging.getLogger("PIL").setLevel(logging.CRITICAL)  # Its lines name no file.


def is_plain(content: bytes) -> bool:
    """Whether it is a photo that every backend can decode for itself, with the same result."""
    if content.startswith(png.START):
        return png.is_plain(content)
    return images.jpeg_components(content) in (1, 3)


def is_array_or_heic(content: bytes) -> bool:
    brands = content[8:64] if content[4:8] == b"ftyp" else b""
    return content.startswith(ARRAY_START) or any(brand in brands for brand in _HEIC_BRANDS)


def decode(content: bytes | Values, pixels: Pixels = PHOTOS) -> Decoded:
    """AVIF and HEIC files are photos, which come in 8 bits unless `pixels` has a deeper type."""
    try:
        found = _file(content, pixels) if isinstance(content, bytes) else Decoded(content, True)
    except (BadImage, MemoryError):
        raise
    except MissingPackage as error:
        raise BadImage(str(error).rstrip(".")) from None
    except Exception as error:  # Each library's decoders raise all kinds.
        raise BadImage(f"it can't be decoded: {error}") from None
    values = found.values
    if values.dtype.kind not in "buif":
        raise BadImage(f"it holds {values.dtype}, and not real numbers")
    if not values.size:
        raise BadImage("it has no pixels")
    return found._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def from_pil(image: Image.Image) -> Decoded:
    image.load()
    orientation = images.orientation_of(image)
    has_frames = image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)
    if not image.mode.startswith(("I", "F")):
        grey = image.mode in ("1", "L", "LA", "La")
        has_alpha = image.mode[-1] in "Aa" or "transparency" in image.info
        image = image.convert(("L" if grey else "RGB") + "A" * has_alpha)
    values = upright(np.atleast_3d(np.asarray(image)), orientation)
    return Decoded(values, has_alpha=image.mode[-1] == "A", remark=_FRAMES if has_frames else None)


def unread_file(image: Image.Image) -> bytes | None:
    """Return the file of an image that PIL has only opened, since it may not read all of it."""
    if not (isinstance(image, ImageFile.ImageFile) and image.filename and image.tile):
        return None
    is_as_opened = not (image.tell() or image.decoderconfig)
    return Path(os.fsdecode(image.filename)).read_bytes() if is_as_opened else None


def as_file(values: Values) -> bytes:
    """Return the bytes of an .npy file."""
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return file.getvalue()


def _file(content: bytes, pixels: Pixels) -> Decoded:
    keeps_bits = pixels.dtype != "uint8" and not pixels.as_stored
    if content.startswith(ARRAY_START):
        return Decoded(_array(content), is_array=True)
    if is_array_or_heic(content):
        return _heic(content, keeps_bits=keeps_bits, as_stored=pixels.as_stored)
    if scans.is_a_scan(content) and not pixels.as_stored:  # PIL would ignore a FITS file's scale.
        return scans.decode(content)
    if content.startswith(tiff.STARTS) and (found := tiff.decode(content, pixels)):
        return found
    if content.startswith(jpeg2000.STARTS) and (found := jpeg2000.decode(content)):
        return found
    if content.startswith(png.START):
        content = png.without_bulk(content)
    with images.opened(content) as image:
        if image.format == "AVIF" and keeps_bits:
            return _avif(content, image)
        if (white := _white_of(content, image)) > 255:  # PIL would cut it down, or rescale it.
            return _by_opencv(content, image)._replace(white=white)
        return from_pil(image)


def _array(content: bytes) -> Values:
    file = io.BytesIO(content)
    shape, is_fortran, dtype = array_header(file)
    if dtype.hasobject:
        raise BadImage("it holds pickled objects, and not numbers")
    values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def array_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an .npy file's shape, whether it is in Fortran's order, and its type."""
    major, _ = np.lib.format.read_magic(file)
    if major == 1:
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _heic(content: bytes, *, keeps_bits: bool, as_stored: bool) -> Decoded:
    """The library turns the image upright."""
    file = extras.need("pillow_heif", "HEIC").open_heif(
        io.BytesIO(content), convert_hdr_to_8bit=not keeps_bits, hdr_to_16bit=not keeps_bits
    )
    images.check_size(*file.size)
    values = np.atleast_3d(np.array(file))
    if values.dtype != np.uint8 and not (keeps_bits or as_stored):  # It leaves grey in 16 bits.
        values = (values >> 8).astype(np.uint8)
    return Decoded(values, has_alpha=file.has_alpha, remark=_FRAMES if len(file) > 1 else None)


def _avif(content: bytes, image: Image.Image) -> Decoded:
    """PIL reads the header, but would cut the values down to 8 bits."""
    frames = getattr(image, "n_frames", 1)
    check_bytes(8 * frames * image.height * image.width)
    values = extras.need("imagecodecs", "AVIF").avif_decode(content, numthreads=1)
    values = np.atleast_3d(values[0] if frames > 1 else values)
    return Decoded(
        upright(values, images.orientation_of(image)),
        has_alpha=image.mode[-1] == "A",
        remark=_FRAMES if frames > 1 else None,
    )


def _white_of(content: bytes, image: Image.Image) -> int:
    """Return the highest value that a PNG or PNM file can have, and 255 for any other."""
    if image.format == "PPM" and (largest := _PNM_LARGEST.match(content[:4096])):
        return int(largest[1])
    return 65535 if image.format == "PNG" and png.depth_and_color(content)[0] == 16 else 255


def _by_opencv(content: bytes, image: Image.Image) -> Decoded:
    import cv2

    check_bytes(8 * image.height * image.width)
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise BadImage("it can't be decoded: it is damaged or cut short")
    values = np.atleast_3d(values)
    is_grey = image.format == "PNG" and png.depth_and_color(content)[1] == png.GREY_WITH_ALPHA
    bands = [0, 3] if is_grey else [2, 1, 0, 3][: values.shape[2]] if values.shape[2] > 2 else [0]
    values = upright(values[..., bands], images.orientation_of(image))
    return Decoded(values, has_alpha=len(bands) in (2, 4))
