"""WebDataset shards: a tar file, a folder of them, or a glob or brace pattern.

Neighbouring members whose names agree up to the first dot are one sample. Its label is in `.cls`.
"""

import glob
import os
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from braceexpand import braceexpand

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats import Entry, Split, Watch, base, is_image
from pipelines.formats.folder import is_litter

MANIFEST = "pack.json"
"""`hpc pack` writes this file beside the shards. It holds the name of each class."""

MANIFEST_VERSION = 1
MAX_SHARDS = 1_000_000

_TAR = re.compile(r"\.(tar|tar\.\w+|tgz)$", re.IGNORECASE)


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return bool(_TAR.search(path.name) if path.exists() else re.search(r"[*?{[]", str(path)))
    with os.scandir(path) as scan:
        first = [entry for entry in islice(scan, 1000) if not is_litter(entry.name)]
    # An archive that was left beside what it held is not the data.
    if any(entry.is_dir() or is_image(entry.name) for entry in first):
        return (path / MANIFEST).exists()
    return any(_TAR.search(entry.name) or entry.name == MANIFEST for entry in first)


def folders(path: Path) -> list[Path]:
    return [base(path)]


def entries(path: Path, split: Split, watch: Watch) -> Iterator[Entry]:
    top = base(path)
    watch(top)
    classes = {top: _classes(top)}
    for shard in _shards(path):
        if shard.parent not in classes:
            watch(shard.parent)
            classes[shard.parent] = _classes(shard.parent)
        watch(shard)
        try:
            yield from _samples(shard, str(shard.relative_to(top)), classes[shard.parent])
        except UnicodeDecodeError as error:
            raise InputError(f"{shard} has a label that is not UTF-8: {error.object!r}.") from None
        except tarfile.TarError as error:
            raise InputError(
                f"{shard} is not a whole, uncompressed tar file: {error}.\n"
                "Shards are read in place, so decompress it, or copy it again."
            ) from None


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(f for f in path.iterdir() if _TAR.search(f.name) and not is_litter(f.name))
    if path.exists():
        return [path]
    top = base(path)
    try:
        patterns = list(islice(braceexpand(str(path.relative_to(top))), MAX_SHARDS))
    except ValueError:
        raise InputError(f"{path} does not exist, and its braces don't pair up.") from None
    shards = []
    for pattern in patterns:
        matches = sorted(glob.glob(pattern, root_dir=top, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"{top / pattern} does not exist.")
        if not (tars := [top / name for name in matches if _TAR.search(name)]):
            raise InputError(f"{path} matches no tar shards. For images, name a folder or a list.")
        shards += tars
    return shards


def _classes(folder: Path) -> dict[str, str]:
    manifest = files.read_versioned(folder / MANIFEST, MANIFEST_VERSION)
    if manifest and not manifest["complete"]:
        raise InputError(f"{folder} is only partly packed. Run the same `hpc pack` again.")
    return {str(number): name for number, name in enumerate(manifest.get("classes", []))}


def _samples(shard: Path, name: str, classes: dict[str, str]) -> Iterator[Entry]:
    with tarfile.open(shard, "r:") as tar:
        members = (m for m in tar if m.isreg() and not any(map(_is_hidden, m.name.split("/"))))
        for _, group in groupby(members, key=lambda member: _key(member.name)):
            sample, label = list(group), None
            for member in sample:
                if member.name.endswith(".cls") and (file := tar.extractfile(member)):
                    label = file.read(1000).decode("utf-8-sig").strip()
            # Any further image is a mask or the like, and has a longer name: a.seg.png.
            images = [member for member in sample if is_image(member.name)]
            if image := min(images, key=lambda member: member.name.count("."), default=None):
                label = classes.get(label, label) if label else None
                yield Entry(image.name, label, name, image.offset_data, image.size)
        # tarfile takes a file that is cut off between members, or within a header, for a whole one.
        assert tar.fileobj
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it has no proper end")


def _is_hidden(part: str) -> bool:
    return part != "." and is_litter(part)


def _key(name: str) -> tuple[str, str]:
    folder, _, file = name.rpartition("/")
    return folder, file.partition(".")[0]
