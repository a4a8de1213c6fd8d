"""Writing a source as WebDataset shards. A shard is whole or absent, so a pack can be resumed."""

import hashlib
import io
import json
import logging
import os
import re
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hpc.errors import InputError
from hpc.process import progress
from hpc.storage import files
from hpc.storage.single_writer import find_or_make
from pipelines.config import DataConfig, ViewsConfig
from pipelines.decoding import conversion, decoders, images
from pipelines.decoding.conversion import Content
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.formats.conventions.axes import UnknownAxes
from pipelines.formats.names import is_image
from pipelines.formats.shards import MANIFEST, MANIFEST_VERSION
from pipelines.pixels import Pixels
from pipelines.plan import shuffled, shuffled_by_chunks
from pipelines.reading import measuring
from pipelines.stores.interface import Source

log = logging.getLogger(__name__)

JPEG_QUALITY = 95
MOST_WORKERS = 32
BAD_FILES = "bad-files.jsonl"


@dataclass(frozen=True)
class Options:
    shard_size: int
    max_side: int | None
    seed: int | None
    """The seed of the shuffle. With None, the images keep the source's order."""


def pack(
    source: Source,
    dest: Path,
    options: Options,
    workers: int | None = None,
    data: DataConfig | None = None,
) -> str:
    """Write the shards that are missing, and return a one-line summary."""
    labels = hashlib.sha256(source.labels.astype("<i8").data).hexdigest()[:8]
    manifest: dict[str, Any] = {"format_version": MANIFEST_VERSION, **asdict(options)}
    manifest |= {"source": f"{source.fingerprint()}-{labels}", "classes": list(source.classes)}
    declared = {"has_groups": source.groups is not None, "is_medical": source.is_medical}
    manifest |= {key: True for key in declared if declared[key]}

    def finished() -> bool | None:
        stored = files.read_json(dest / MANIFEST)
        if stored is None and dest.exists() and any(dest.glob("[!.]*")):
            raise InputError(f"{dest} is not empty. Choose a new folder.")
        if changed := [key for key in manifest if stored and stored.get(key) != manifest[key]]:
            raise InputError(f"{dest} was packed with another {changed[0]}. Choose a new folder.")
        return True if stored and stored["complete"] else None

    def finish() -> bool:
        pixels = _kind_of(source, data or DataConfig(), options)
        files.write_json(dest / MANIFEST, manifest | {"complete": False})
        most = min(MOST_WORKERS, (source.chunks and source.chunks.lanes) or MOST_WORKERS)
        packer = _Packer(source, dest, options, pixels)
        packer.run(workers or min(most, 2 * (os.cpu_count() or 1)))
        if pixels.kind == "values":  # An .npy file can't say where it has its bands.
            manifest["channel_axis"] = "first" if pixels.channel_axis == "first" else "last"
        files.write_json(dest / MANIFEST, manifest | {"complete": True})
        return True

    find_or_make(dest / MANIFEST, finished, finish)
    shards, bad = list(dest.glob("*.tar")), len(files.read_lines(dest / BAD_FILES))
    size = sum(shard.stat().st_size for shard in shards)
    left_out = f" {bad:,} bad files are left out, and listed in {BAD_FILES}." if bad else ""
    held = f"{len(source) - bad:,} images in {len(shards):,} shards ({size / 1e6:,.1f} MB)"
    return f"{dest} has {held}.{left_out}"


def _kind_of(source: Source, data: DataConfig, options: Options) -> Pixels:
    """Arrays that are not known to be images are packed as they are, and can't be shrunk."""
    try:
        return measuring.measure(source, replace(data, channels=(), range=None), ViewsConfig())
    except measuring.UnknownRange:  # The shards keep the values, whatever their range.
        return measuring.measure(source, replace(data, channels=(), range="auto"), ViewsConfig())
    except (measuring.NothingToMeasure, UnknownAxes) as error:
        if options.max_side and isinstance(error, UnknownAxes):
            raise
        return Pixels(kind="rows", channels=())


class _Packer:
    def __init__(self, source: Source, dest: Path, options: Options, pixels: Pixels) -> None:
        self._source, self._dest, self._options, self._pixels = source, dest, options, pixels
        count = len(source)
        self._order = np.arange(count) if options.seed is None else shuffled(options.seed, 0, count)
        if source.chunks and source.chunks.lanes and options.seed is not None:
            self._order = shuffled_by_chunks(options.seed, count, source.chunks.starts, 0)
        self._named = {line["file"] for line in files.read_lines(dest / BAD_FILES)}
        self._interrupted = threading.Event()

    def run(self, workers: int) -> None:
        for leftover in self._dest.glob(f".*{files.PARTIAL}"):
            leftover.unlink()
        every = range(len(self._order))
        size = self._options.shard_size
        shards = {
            self._dest / f"shard-{start // size:06d}.tar": every[start : start + size]
            for start in every[::size]
        }
        with ThreadPoolExecutor(workers) as pool:
            tasks = [
                pool.submit(self._write, *each) for each in shards.items() if not each[0].exists()
            ]
            if len(tasks) < len(shards):
                log.info(f"Going on: {len(shards) - len(tasks)} of {len(shards)} shards are there.")
            try:
                for task in progress.shown(as_completed(tasks), len(tasks), "Packing"):
                    task.result()
            finally:
                self._interrupted.set()
                pool.shutdown(cancel_futures=True)

    def _write(self, shard: Path, places: range) -> None:
        with files.replacing(shard) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for place in places:
                if self._interrupted.is_set():
                    raise InterruptedError
                index = int(self._order[place])
                name, label = self._source.name(index), self._source.labels[index]
                try:
                    extension, content = self._encoded(name, self._source.fetch([index])[0])
                except BadImage as bad:
                    self._note(name, str(bad))
                    continue
                # A sample's key ends at the first dot.
                stem = re.sub(r"[^\w-]+", "_", Path(name).stem, flags=re.ASCII)[-70:]
                groups = self._source.groups
                key = f"{place:09d}-{stem if groups is None else format(groups[index], '016x')}"
                _add(tar, key + extension, content)
                if label >= 0:
                    _add(tar, f"{key}.cls", str(label).encode())

    def _encoded(self, name: str, content: Content) -> tuple[str, bytes]:
        """A file keeps its bytes unless it is shrunk. All are decoded, to find the bad ones."""
        if isinstance(content, BadImage):
            raise content
        side, pixels = self._options.max_side, self._pixels
        found = decoders.decode(content, pixels)
        if side and max(conversion.bands_last(found, pixels).shape[:2]) > side:
            return _shrunk(conversion.converted(found, pixels)[0], side, pixels)
        if isinstance(content, bytes):
            extension = Path(name).suffix.lower() if is_image(name) else _extension(content)
            return ".jpg" if extension in (".jpeg", ".jpe", ".jfif") else extension, content
        if pixels.are_photos and found.values.dtype == np.uint8:
            Image.fromarray(conversion.converted(found, pixels)[0]).save(
                file := io.BytesIO(), "PNG"
            )
            return ".png", file.getvalue()
        return ".npy", decoders.as_file(content)

    def _note(self, name: str, reason: str) -> None:
        if name not in self._named:
            images.warn_of({name: reason})
            with (self._dest / BAD_FILES).open("a") as file:
                file.write(json.dumps({"file": name, "reason": reason}) + "\n")


def _shrunk(values: Values, side: int, pixels: Pixels) -> tuple[str, bytes]:
    if pixels.are_photos:
        (image := Image.fromarray(values)).thumbnail((side, side), Image.Resampling.LANCZOS)
        image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        return ".jpg", file.getvalue()
    bands = [Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(values, -1, 0)]
    for band in bands:
        band.thumbnail((side, side), Image.Resampling.BOX, reducing_gap=None)
    axis = 0 if pixels.channel_axis == "first" else -1
    return ".npy", decoders.as_file(np.stack([np.asarray(band) for band in bands], axis))


def _extension(content: bytes) -> str:
    """Name a file that has no name of its own, for the sake of other readers."""
    starts = {b"\xff\xd8": ".jpg", b"II": ".tif", b"MM": ".tif", b"RI": ".webp", b"\x93N": ".npy"}
    return starts.get(content[:2], ".png")


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
