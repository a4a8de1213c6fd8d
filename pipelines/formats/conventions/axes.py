"""What each axis of an array means: as `data.axes` says, as its file names it, or by convention.

An axis is a letter. An image has `y` and `x`, and may have bands along `c`. Every place along the
other axes, `n`, `t` and `z`, is another image.
"""

import re
from collections.abc import Iterable, Sequence

from hpc.errors import InputError
from pipelines.formats.names import words_of
from pipelines.pixels import ChannelAxis

FEW_BANDS, USUAL_BANDS, MOST_BANDS = 4, 32, 512
"""An end of a shape is the bands if it has few, or if it has a usual number beside a square."""

PLAIN = ("yx", "cyx", "yxc")
"""An image with these axes needs no rearranging."""

_NAMES = {
    "y": "y ny lat latitude rlat nlat northing row rows height h line lines south",
    "x": "x nx lon long longitude rlon nlon easting col cols column columns width w pixel west",
    "c": "c ch channel channels band bands wavelength wavelengths variable rgb color colour",
    "t": "t nt time times date frame frames step",
    "z": "z nz depth level lev plev altitude slice slices plane",
    "n": "n sample samples image images index example batch patch tile member ensemble",
}
_LETTERS = {word: letter for letter, words in _NAMES.items() for word in words.split()}


class UnknownAxes(InputError):
    """Nothing tells what the axes of an array are."""

    def __init__(self, name: object, shape: Sequence[int]) -> None:
        examples = {
            2: "yx for one image",
            3: "yxc or cyx for one image, or nyx for grey images",
            4: "nyxc, ncyx or yxcn",
        }.get(len(shape), "tczyx")
        super().__init__(
            f"{name} is shaped {tuple(shape)}, and nothing says what those axes are.\n"
            f"Set data.axes to a letter for each (n images, c bands, t, z, y, x), such as "
            f"{examples}. If only the bands are in doubt, data.channel_axis takes first or last."
        )


def checked(axes: str, name: object, shape: Sequence[int]) -> str:
    """Return `data.axes`, if it fits an array. A single grey image may lack its `c`."""
    if len(shape) == 2 and len(axes) == 3 and "c" in axes:
        return axes.replace("c", "")
    if len(axes) != len(shape):
        raise InputError(f"data.axes is {axes}, but {name} is shaped {tuple(shape)}.")
    return axes


def of_names(names: Iterable[str | None], usual: str | None) -> str | None:
    """Return the axes that a file names. If it leaves some unnamed, `usual` must fit the rest."""
    found = ([_LETTERS[w] for w in words_of(name or "") if w in _LETTERS] for name in names)
    axes = "".join(own[0] if own else "." for own in found)
    axes = axes.replace("y", "z", axes.count("y") - 1)  # Before a latitude, a height is a level.
    if "." not in axes and [axes.count(each) for each in "yx"] == [1, 1]:
        return axes
    return usual if usual and (not axes or re.fullmatch(re.sub("[tz]", "n", axes), usual)) else None


def of_one_image(shape: Sequence[int], channel_axis: ChannelAxis = "auto") -> str | None:
    """Return the only usual axes of an array that is known to be one image, if there are such."""
    if len(shape) != 3:
        return "yx" if len(shape) == 2 else None
    if channel_axis != "auto":
        return "cyx" if channel_axis == "first" else "yxc"
    first, middle, last = shape
    may_be_first = first <= FEW_BANDS or middle == last
    may_be_last = last <= FEW_BANDS or middle == first
    return None if may_be_first == may_be_last else "cyx" if may_be_first else "yxc"


def of_one_file(shape: Sequence[int], channel_axis: ChannelAxis = "auto") -> str | None:
    """Do the same for one of a set's files, which may be an image or a stack of images."""
    if len(shape) > 3 or (len(shape) == 3 and shape[0] > MOST_BANDS and shape[1] == shape[2]):
        return of_many_images(shape, channel_axis)
    axes = of_one_image(shape, channel_axis)
    may_be_grey_images = axes == "cyx" and channel_axis == "auto" and shape[0] > USUAL_BANDS
    return None if may_be_grey_images else axes


def of_many_images(shape: Sequence[int], channel_axis: ChannelAxis = "auto") -> str | None:
    """Do the same for an array that is a whole set. Its first axis counts the images."""
    if len(shape) == 3:
        may_be_one_image = min(shape[::2]) <= FEW_BANDS or shape[0] == shape[1] != shape[2]
        return None if may_be_one_image else "nyx"
    axes = of_one_image(shape[1:], channel_axis) if len(shape) == 4 else None
    return axes and f"n{axes}"


def of_matlab(shape: Sequence[int], channel_axis: ChannelAxis = "auto") -> str | None:
    """MATLAB's users put the height and the width first, and then the bands and the images."""
    has_bands = shape[2] <= FEW_BANDS < min(shape[:2]) or (channel_axis, len(shape)) == ("last", 3)
    return "yxcn"[: len(shape)] if has_bands and len(shape) <= 4 else None


def outer(axes: str) -> list[int]:
    """Return the positions of the axes that count images."""
    return [at for at, letter in enumerate(axes) if letter not in "cyx"]
