"""Images that have a file for each band."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import SCIENTIFIC, kind_of

_COLOURS = ("red", "green", "blue", "yellow")
_NAMED = rf"(?<![a-z])({'|'.join(_COLOURS)}|nir|swir\d?|vv|vh|hh|hv|dapi|gfp|rfp|fitc)(?![a-z])"
_NUMBERED = r"((?<![a-z])(b|band|w)|(?<![a-z])ch(an|annel)?|(?<=\d)d)[_-]?\d{1,3}a?(?!\d)"
_AT_THE_END = r"((?<=[^a-z/])c\d{1,3}|(?<=\d[_-])[a-z_-]+)(?=\.(tiff?|jp2|npy)$)"
_BAND = re.compile(f"{_AT_THE_END}|{_NAMED}|{_NUMBERED}", re.IGNORECASE)
"""The name of a band, such as the B02, ch1, nir or D in POS002_D.tif."""

_UNIQUE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(?=\.\w+$)", re.IGNORECASE)
"""Some microscopes end each file's name with one, after its band."""


def refuse_band_files(names: Sequence[str], path: Path) -> None:
    """Ask if most names differ from others only in the name of a band, or in their extension."""
    by_band: dict[tuple[str, str], list[str]] = defaultdict(list)
    by_stem: dict[str, set[str]] = defaultdict(set)
    for name in (_UNIQUE_ID.sub("", name) for name in names):
        by_stem[name.rpartition(".")[0]].add(kind_of(name))
        # A JPEG is a photo, unless a colour at the end of its name says otherwise.
        is_photo = kind_of(name) in (".jpg", ".jpeg")
        found = [x for x in _BAND.finditer(name) if not is_photo or _is_colour_file(name, x)]
        for last in found[-1:]:
            by_band[name[: last.start()], name[last.end() :]].append(last[0])
    twins = [sorted(kinds) for kinds in by_stem.values() if len(kinds) > 1]
    if 2 * len(twins) > len(by_stem):
        raise InputError(
            f"{path} has each name as {' and as '.join(twins[0])}, so some are masks or previews.\n"
            f"Set data.images to {' or to '.join(twins[0])}. In a folder, pictures takes them all."
        )
    whole = {key: bands for key, bands in by_band.items() if bands[1:]}
    if 2 * sum(map(len, whole.values())) <= len(names):
        return
    (_, end), bands = max(whole.items(), key=lambda each: len(each[1]))
    # Pictures may be numbered w1 to w500, and classes may be colours.
    is_numbering = len(whole) == 1 and not end.lower().endswith(SCIENTIFIC[1:])
    if is_numbering or (end.startswith("/") and {*map(str.lower, bands)} <= {*_COLOURS}):
        return
    is_ending = len({end for _, end in whole}) == 1
    before, after = ("", "/") if end.startswith("/") else ("", end) if is_ending else ('"*', '*"')
    listed = ",".join(before + band + after for band in bands)
    raise InputError(
        f"{path} seems to have a file for each band of an image.\n"
        f"Set 'data.images=[{listed}]' to join them, or set it to one of them, or to "
        f"{kind_of(names[0])} if each file is an image."
    )


def _is_colour_file(name: str, band: re.Match[str]) -> bool:
    return band[0].lower() in _COLOURS and name[band.end() :].lower() in (".jpg", ".jpeg")


def band_of(name: str, endings: Sequence[str]) -> tuple[int, str] | None:
    """Return which of the endings a file has, and the rest of its name.

    `red/` is a folder, and `*B02*` may stand anywhere in a name.
    """
    name = _UNIQUE_ID.sub("", name)
    lower = f"/{name.lower()}"
    for number, ending in sorted(enumerate(endings), key=lambda each: -len(each[1])):
        own = ending.lower().strip("*")
        if ending.endswith("/"):
            at = lower.rfind(f"/{own}")
        elif ending.endswith("*"):
            at = lower.rfind(own) - 1
        else:
            at = len(name) - len(own) if lower.endswith(own) else -1
        if at >= 0:
            return number, name[:at] + name[at + len(own) :]
    return None


def with_endings(
    entries: Iterable[Entry], endings: Sequence[str], listing: Listing
) -> Iterator[tuple[str, list[Entry]]]:
    """Yield each image that has a file for every ending, with the rest of those files' names."""
    waiting: dict[str, dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        if not (found := band_of(entry.name, endings)):
            listing.remarks.leave_out("files, which data.images does not name", entry.name)
            continue
        band, rest = found
        if earlier := waiting[rest].get(band):
            listing.remarks.leave_out("files, whose image lacks a band", earlier.name)
        waiting[rest][band] = entry
        if len(waiting[rest]) == len(endings):
            yield rest, [own for _, own in sorted(waiting.pop(rest).items())]
    for entry in (entry for bands in waiting.values() for entry in bands.values()):
        listing.remarks.leave_out("files, whose image lacks a band", entry.name)
