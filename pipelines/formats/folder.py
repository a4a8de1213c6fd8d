"""A folder of images, at any depth. An image's class is the top folder that it is in."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.formats import Entry, Split, Watch, is_image

LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")


def recognises(path: Path) -> bool:
    return path.is_dir()


def folders(path: Path) -> list[Path]:
    return [path]


def entries(path: Path, split: Split, watch: Watch) -> Iterator[Entry]:
    return _walk(path, "", watch, frozenset())


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in LITTER


def _walk(folder: Path, prefix: str, watch: Watch, parents: frozenset[Path]) -> Iterator[Entry]:
    real = folder.resolve()
    if real in parents:  # a symlink back up the tree
        return
    watch(folder)
    try:
        children = sorted(_children(folder))
    except OSError as error:
        raise InputError(f"{folder} can't be listed: {error.strerror}.") from None
    label = prefix.partition("/")[0] or None
    for child in map(os.fsdecode, children):
        name, is_folder, _ = child.partition("\0")
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", watch, parents | {real})
        else:
            yield Entry(prefix + name, label)


def _children(folder: Path) -> Iterator[bytes]:
    """Yield names as bytes, which are small and sort alike in any locale. A NUL marks a folder."""
    with os.scandir(folder) as scan:
        for count, entry in enumerate(scan):
            if count % 10_000 == 0:
                heartbeat.beat(f"{heartbeat.STARTING}: listing the images", alone=True)
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                yield os.fsencode(entry.name) + b"\0"
            elif is_image(entry.name):
                yield os.fsencode(entry.name)
            elif entry.is_symlink() and not Path(entry).exists():
                # It may be a whole class, and training without it would go unnoticed.
                raise InputError(
                    f"{entry.path} links to {Path(entry).readlink()}, which does not exist here.\n"
                    "In a container, add that folder to container.binds."
                )
