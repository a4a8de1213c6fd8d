"""A plug-in through which pydicom decompresses with imagecodecs.

Of pydicom's own plug-ins for lossless JPEG, one is under the GPL, and the other ends the process
when a file is damaged.
"""

from typing import Any

import numpy as np

from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage

imagecodecs = extras.need("imagecodecs", "DICOM")

_NAME, _FAMILY = "imagecodecs", "1.2.840.10008.1.2.4."
_CODECS = {
    **dict.fromkeys((f"{_FAMILY}{n}" for n in (50, 51, 57, 70)), "jpeg8"),
    **dict.fromkeys((f"{_FAMILY}{n}" for n in (80, 81)), "jpegls"),
    **dict.fromkeys((f"{_FAMILY}{n}" for n in (90, 91, 201, 202, 203)), "jpeg2k"),
}
"""The codec of each transfer syntax. pydicom itself reads RLE."""


def register(pydicom: Any) -> None:
    for syntax in _CODECS:
        pydicom.pixels.get_decoder(syntax).add_plugin(_NAME, (__name__, "decompress"))


def frame_of(pydicom: Any, source: Any, syntax: str, frame: int) -> Values:
    """The plug-in is named, so that the pixels don't depend on which others are installed."""
    plugin = _NAME if syntax in _CODECS else ""
    if not (
        plugin or syntax in (*pydicom.uid.UncompressedTransferSyntaxes, pydicom.uid.RLELossless)
    ):
        raise BadImage(f"pydicom can't decode its transfer syntax, {pydicom.uid.UID(syntax).name}")
    try:
        return np.asarray(pydicom.pixels.pixel_array(source, index=frame, decoding_plugin=plugin))
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().rpartition("\n")[2].strip().rstrip(".")
        what = "can't be decoded" if "Unable to decode" in cause else "are damaged or cut short"
        raise BadImage(f"its pixels {what}: {cause}") from None


def is_available(syntax: str) -> bool:
    return True


def decompress(content: bytes, runner: Any) -> bytes:
    codec, options = _CODECS[runner.transfer_syntax], {}
    if codec == "jpeg8" and b"\xff\xd9" not in content[-16:]:  # libjpeg would make up the rest.
        raise ValueError("the JPEG has no end")
    if codec == "jpeg8" and runner.samples_per_pixel == 3:  # pydicom converts the colours.
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}
    values = getattr(imagecodecs, f"{codec}_decode")(content, **options)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # JPEG 2000 has undone these.
        runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(f"<u{runner.bits_allocated // 8 or 1}").tobytes())
