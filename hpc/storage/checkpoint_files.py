"""A checkpoint on disk is one file, or for a sharded run a folder with a part from each rank."""

import contextlib
import errno
import secrets
import shutil
import zipfile
from pathlib import Path

from hpc.storage import files


def part(checkpoint: Path, number: int, count: int) -> Path:
    return checkpoint / f"part-{number:05d}-of-{count:05d}.pt"


def is_in_parts(path: Path) -> bool:
    return any(path.glob("part-*-of-*.pt"))


def files_of(checkpoint: Path) -> list[Path]:
    """Return a checkpoint's files in order, or none if a part is missing."""
    if not checkpoint.is_dir():
        return [checkpoint]
    names = {name for name in files.names_in(checkpoint) if name.startswith("part-")}
    parts = [part(checkpoint, number, len(names)) for number in range(len(names))]
    return parts if names == {each.name for each in parts} else []


def is_intact(file: Path) -> bool:
    """Compare a file with its checksums, which torch.load does not. Failing storage raises."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError, EOFError) as error:
        # zipfile hides a failed read in its own error, and seeks to a damaged offset.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise cause from None
        return False


def is_whole(checkpoint: Path) -> bool:
    return bool(found := files_of(checkpoint)) and all(map(is_intact, found))


def draft_of(checkpoint: Path) -> Path:
    """Return a new name beside a checkpoint, under which a folder does not count as one."""
    return checkpoint.with_name(f".{checkpoint.name}.{secrets.token_hex(4)}{files.PARTIAL}")


def move(checkpoint: Path, to: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        remove(to)
    checkpoint.replace(to)
    with contextlib.suppress(OSError):  # Some network file systems can't sync a folder.
        files.sync(to.parent)


def remove(checkpoint: Path) -> None:
    """A folder is renamed first, so that a crash leaves no checkpoint that lacks a part."""
    if checkpoint.is_dir() and not checkpoint.is_symlink():
        shutil.rmtree(checkpoint.replace(draft_of(checkpoint)))
    else:
        checkpoint.unlink()
