"""Images whose bands are stored apart: in a file, an array or a column each."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpc.errors import InputError
from pipelines.decoding import conversion, decoders
from pipelines.decoding.conversion import Content
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout
from pipelines.formats.conventions.bands import band_of
from pipelines.pixels import Pixels
from pipelines.stores.interface import Source


class Bands(Source):
    def __init__(self, bands: Sequence[Source], layout: Layout) -> None:
        self._bands, self._names = bands, layout.bands
        self.take_after(bands[0])
        self.files, self.encoded = bands[0].files, False
        self.layout = replace(layout, channel_axis="last")
        if len(counts := [f"{len(band):,}" for band in bands]) != counts.count(counts[0]):
            raise InputError(f"the bands of data.images have {', '.join(counts)} images.")

    def name(self, index: int) -> str:
        return self._bands[0].name(index)

    def place(self, index: int) -> tuple[str, str]:
        """An image's files count as one, which is named by what their names share."""
        file, inner = (
            (band_of(name, self._names) or (0, name))[1].rstrip("/")
            for name in self._bands[0].place(index)
        )
        return file, inner

    def fingerprint(self) -> str:
        every = "".join(band.fingerprint() for band in self._bands)
        return hashlib.sha256(every.encode()).hexdigest()[:16]

    def edition(self) -> str | None:
        return " ".join(str(band.edition()) for band in self._bands)

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        each_band = [band.fetch(indices) for band in self._bands]
        return [self._joined(contents) for contents in zip(*each_band, strict=True)]

    def _joined(self, contents: Sequence[Content]) -> Content:
        planes: list[Values] = []
        try:
            for band, content in zip(self._bands, contents, strict=True):
                planes += _planes_of(content, band.layout)
            size = max(plane.shape for plane in planes)
        except BadImage as bad:
            return BadImage(f"its band {self._names[self._bands.index(band)]} is bad: {bad}")
        if any(abs(x.shape[0] * size[1] - x.shape[1] * size[0]) > max(size) for x in planes):
            return BadImage("its bands have different proportions, so they show different areas")
        return np.stack([_resized(plane, size) for plane in planes], -1)


def _planes_of(content: Content, layout: Layout | None) -> list[Values]:
    if isinstance(content, BadImage):
        raise content
    found = decoders.decode(content)
    axis = layout.channel_axis if layout else "auto"
    values = conversion.bands_last(found, Pixels(bands=0, channel_axis=axis))
    return list(np.moveaxis(conversion.as_an_array(found._replace(values=values)), -1, 0))


def _resized(plane: Values, size: tuple[int, ...]) -> Values:
    """A satellite's coarser bands are enlarged by repeating pixels, which invents no value."""
    if plane.shape == size:
        return plane
    rows, columns = (
        np.arange(new) * old // new for old, new in zip(plane.shape, size, strict=True)
    )
    return np.asarray(plane[np.ix_(rows, columns)])
