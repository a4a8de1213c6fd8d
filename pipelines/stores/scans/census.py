"""Reading each scan's header as the set is listed: how many images it has, and whose they are."""

import contextlib
import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hpc.errors import InputError, MissingPackage
from hpc.process import heartbeat
from pipelines.decoding import scans
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout, shards
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import base, is_bare, may_be_a_scan
from pipelines.stores import storage
from pipelines.stores.scans.opening import opened
from pipelines.stores.stacks import stack_file

ALONE, NO_PATIENT = 0, 1
"""An image's group is one of these, or a hash: odd for a patient, and even for a volume."""

AT_ONCE, THREADS = 256, 16


class _Header(NamedTuple):
    images: int = 1
    group: int = ALONE
    left_out: Iterable[str] = ()
    is_medical: bool = False
    is_scan: bool = False
    is_bad: bool = False


class Census:
    def __init__(self, path: Path, layout: Layout, listing: Listing) -> None:
        self._path, self._layout, self._listing = path, layout, listing
        self._top = str(base(path))
        self._packed = shards.manifest_of(path) if layout.format == "shards" else {}
        self._images, self._groups = array("i"), array("Q")
        self.has_scans, self.is_medical = False, bool(self._packed.get("is_medical"))

    def of(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Pass on the entries, but for the files that turn out to hold no image."""
        with ThreadPoolExecutor(THREADS) as pool:
            while some := list(islice(entries, AT_ONCE)):
                if self._listing.choices.as_stored or not any(may_be_a_scan(x.name) for x in some):
                    self._images.extend([1] * len(some))
                    self._groups.extend(map(self._packed_group, some))
                    yield from some
                    continue
                for entry, header in zip(some, pool.map(self._header, some), strict=True):
                    if self._takes(entry, header):
                        yield entry
        if not self._images:
            reasons = [*self._listing.remarks.sentences()][-2:]
            raise InputError("\n".join([f"{self._path} holds no images.", *reasons]))

    def columns(self, count: int) -> dict[str, Any]:
        """Return what the index keeps about its first entries. Of photos, it keeps nothing."""
        found = {"images": self._images[:count]} if self.has_scans else {}
        return found | ({"groups": self._groups[:count]} if any(self._groups) else {})

    def _takes(self, entry: Entry, header: _Header) -> bool:
        heartbeat.beat(f"{heartbeat.STARTING}: reading the files' headers", alone=True)
        self.has_scans |= header.is_scan
        self.is_medical |= header.is_medical
        for reason in header.left_out:
            self._listing.remarks.leave_out(reason, entry.name)
        if (header.is_bad or header.images > 1) and not entry.shard:
            self._listing(Path(self._top, entry.name))  # Written again, it may have more images.
        if not (header.images or self._layout.bands):  # Each image needs an entry for each band.
            return False
        self._images.append(header.images or 1)
        self._groups.append(header.group)
        return True

    def _header(self, entry: Entry) -> _Header:
        file, layout = stack_file(self._top, entry), self._layout
        if not may_be_a_scan(entry.name):
            return _Header()

        def attempt() -> _Header:
            with (
                contextlib.suppress(
                    BadImage, FileNotFoundError, NotADirectoryError, PermissionError
                ),
                opened(file, in_zip=layout.format == "zip", for_slices=False) as stream,
            ):
                if found := scans.scan_of(stream, layout):
                    group = self._group(entry, found)
                    return _Header(found.images, group, found.left_out, found.is_medical, True)
                if is_bare(entry.name):  # A list may name any kind of picture so.
                    is_named = layout.format == "filelist"
                    return _Header() if is_named else _Header(0, left_out=[_NOT_DICOM])
            return _Header(is_scan=not is_bare(entry.name), is_bad=True)  # Reading it says why.

        try:
            return storage.retried(attempt, file.path)
        except MissingPackage:
            raise
        except InputError as question:
            raise InputError(f"{file.name}: {question}") from None

    def _group(self, entry: Entry, found: scans.Scan) -> int:
        if found.patient is not None:
            return _hash(found.patient) | 1 if found.patient else NO_PATIENT
        name = entry.name.removeprefix(f"{self._listing.settled.get('root')}/")
        return _hash(f"{entry.shard or ''}/{name}") & ~1 if found.images > 1 else ALONE

    def _packed_group(self, entry: Entry) -> int:
        """`hpc pack` ends each image's name with its group."""
        return (
            int(entry.name.partition(".")[0][-16:], 16) if "has_groups" in self._packed else ALONE
        )


_NOT_DICOM = "extensionless files, which are not read as images"


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())
