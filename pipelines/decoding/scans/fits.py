"""FITS, read by astropy. A file's header-data units (HDUs) may each hold an image or a cube."""

import warnings
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines import extras
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.decoding.scans.scan import Scan, check_reaches, count_of, plane_of, scaled
from pipelines.formats import Layout
from pipelines.formats.conventions import axes
from pipelines.formats.listing import in_words, not_found
from pipelines.formats.names import is_mask, says

fits = extras.need("astropy.io.fits", "FITS")
warnings.filterwarnings("ignore", category=fits.verify.VerifyWarning)
warnings.filterwarnings("ignore", module="astropy.io.fits")

_SCIENCE = ("SCI", "IMAGE", "FLUX", "DATA")
_ABOUT_IT = ("err", "error", "uncert", "var", "variance", "ivar", "wht", "weight", "dq", "flags")


def scan_of(file: Any, layout: Layout) -> Scan:
    try:
        every = fits.open(file, memmap=False, do_not_scale_image_data=True, lazy_load_hdus=False)
    except OSError:
        raise BadImage("it is cut short, or its first header is damaged") from None
    images = [hdu for hdu in every if hdu.is_image and len(hdu.shape) > 1 and min(hdu.shape)]
    chosen = _chosen(images, every, layout.hdu) if images else []
    letters = [_letters(hdu, layout.axes) for hdu in chosen]
    starts = [0, *accumulate(map(count_of, (hdu.shape for hdu in chosen), letters))]

    def read(number: int) -> Values:
        at = int(np.searchsorted(starts, number, "right")) - 1
        try:
            stored = plane_of(chosen[at].section, letters[at], number - starts[at], "C")
        except (ValueError, TypeError):
            place = chosen[at].fileinfo()
            check_reaches(file, place["datLoc"] + place["datSpan"])
            raise
        return _true(stored, chosen[at].header)

    if len(every) == 1 and not every[0].size:
        raise BadImage("it is cut short, or has nothing but a header")
    others = ["FITS extensions that data.hdu can choose"] * (len(images) - len(chosen))
    return Scan(starts[-1], read, others if images else ["FITS files that hold no image"])


def _chosen(images: list[Any], every: Any, given: tuple[str, ...]) -> list[Any]:
    """HDUs with the same name, but for a number, are the detectors of one camera."""
    names = [hdu.name or str(every.index(hdu)) for hdu in images]
    if given:
        found = [
            hdu
            for hdu in images
            if any(fnmatchcase(hdu.name, x.upper()) or x == str(every.index(hdu)) for x in given)
        ]
        if not found:
            raise not_found("hdu", ", ".join(given), "it", names)
        return found
    likely = [hdu for hdu in images if hdu.name in _SCIENCE]
    likely = likely or [x for x in images if not (is_mask(x.name) or says(x.name, _ABOUT_IT))]
    likely = likely or images
    if len({hdu.name.rstrip("0123456789") for hdu in likely}) > 1:
        raise InputError(
            f"it has several HDUs that may be the images: {in_words(names)}.\n"
            "Set data.hdu to the names or numbers of those to read."
        )
    return likely


def _letters(hdu: Any, given: str | None) -> str:
    """An axis of length 1, such as a radio map's Stokes axis, needs no letter."""
    shape = hdu.shape
    if given and len(given) == len(shape):
        return given
    long = [at for at, length in enumerate(shape) if length > 1 or at >= len(shape) - 2]
    if len(long) == 2:
        own = "yx"
    elif given:
        own = axes.checked(given, "it", [shape[at] for at in long])
    elif len(long) == 3 and hdu.header.get(f"CTYPE{len(shape) - long[0]}") in ("TIME", "UTC"):
        own = "tyx"
    elif len(long) == 3 and shape[long[0]] <= axes.FEW_BANDS < shape[-1]:
        own = "cyx"
    else:
        raise axes.UnknownAxes("it", shape)
    return "".join(own[long.index(at)] if at in long else "n" for at in range(len(shape)))


def _true(stored: Values, header: Any) -> Values:
    """astropy would leave BLANK as a value in an unsigned image."""
    values = scaled(stored, header.get("BSCALE", 1), header.get("BZERO", 0))
    if stored.dtype.kind == "f" or "BLANK" not in header:
        return values
    exact = np.promote_types(values.dtype, np.float32)
    return np.where(stored == header["BLANK"], np.nan, values.astype(exact))
