"""JPEG 2000, which satellites use for any number of bands and bits."""

import struct

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Decoded, check_bytes, is_a_mask
from pipelines.decoding.images import BadImage, check_size

_STREAM_START = b"\xff\x4f\xff\x51"
STARTS = (b"\0\0\0\x0cjP  ", _STREAM_START)


def decode(content: bytes) -> Decoded | None:
    """Return None for a file that is left to PIL, which can read 8-bit photos."""
    width, height, *_, bands, bits = struct.unpack_from(
        ">8IHB", content, content.find(_STREAM_START) + 8
    )
    check_size(height, width)
    check_bytes(4 * height * width * bands)
    try:
        import imagecodecs
    except ModuleNotFoundError:
        if bits < 8 and bands <= 4:
            return None
        raise BadImage(extras.how_to_install("JPEG 2000")) from None
    values = np.atleast_3d(imagecodecs.jpeg2k_decode(content, planar=False))
    has_alpha = bands in (2, 4) and bits < 8 and is_a_mask(values[..., -1])
    white = 2 ** (bits + 1) - 1 if values.dtype.kind == "u" else None  # The file has one bit less.
    return Decoded(values, has_alpha=has_alpha, white=white)
