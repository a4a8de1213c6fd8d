"""What a source is: numbered images, with labels where there are any."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.conversion import Content, sample_of
from pipelines.decoding.images import BadImage, Sample
from pipelines.formats import Layout
from pipelines.formats.listing import Remarks
from pipelines.pixels import PHOTOS, Pixels
from pipelines.plan import Plan

if TYPE_CHECKING:
    from pipelines.stores.files import FileSource


class Chunks(NamedTuple):
    """Runs of images that can be read only as a whole."""

    starts: NDArray[np.int64]
    lanes: int
    """How many of them a batch may draw on. It is 0 if they all fit in memory."""


class Source(ABC):
    encoded = True
    """Whether the images are files. If not, they are arrays."""

    in_memory = False
    sharded = False
    chunks: Chunks | None = None
    layout: Layout | None = None
    """How its path is read. A published set has none, and nor has a list of images that an earlier
    release made."""

    files: "FileSource | None" = None
    """The listed files that the images come from, if they do."""

    remarks = Remarks()
    classes: Sequence[str]
    labels: NDArray[Any]
    """Each image's index in `classes`, or -1 if it has no label."""

    groups: NDArray[np.uint64] | None = None
    """Each image's patient or volume, as `scans.census` numbers them, if the files declare any."""

    is_medical = False
    """Whether its names and pictures may tell who a patient is."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def fetch(self, indices: Sequence[int]) -> list[Content]:
        """Return the content of each image. Any number of threads may call this at once."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash of the list of images."""

    def place(self, index: int) -> tuple[str, str]:
        """Return the file that holds an image, and the image's name in it if it holds many."""
        return self.name(index), ""

    def edition(self) -> str | None:
        """Return a hash that changes when the files do, or None if that can't be told."""
        return None

    def original(self) -> "Source":
        """Return the whole set that this source is a part or a copy of."""
        return self

    def fetch_original(self, index: int) -> Content | None:
        """If this source is a staged copy, return the original's current content."""
        return None

    def in_training(self, plan: Plan, step: int) -> "Source":
        """Return the source from which a step reads. Only tiles differ from step to step."""
        return self

    def read(self, index: int, pixels: Pixels = PHOTOS) -> Sample:
        sample = sample_of(self.fetch([index])[0], pixels=pixels, encoded=self.encoded)
        if isinstance(sample, BadImage):
            raise sample
        return sample

    def take_after(self, other: "Source") -> None:
        """Copy what describes the images, for a source that passes on another's."""
        self.encoded, self.in_memory, self.sharded = other.encoded, other.in_memory, other.sharded
        self.chunks, self.layout, self.remarks = other.chunks, other.layout, other.remarks
        self.classes, self.labels = other.classes, other.labels
        self.groups, self.is_medical = other.groups, other.is_medical
