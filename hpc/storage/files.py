"""Reading and writing files. Writes are atomic, so a crash never leaves half a file."""

import contextlib
import errno
import inspect
import io
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from hpc.errors import InputError

PARTIAL = ".partial"
_STALE_TRIES = 5
_T = TypeVar("_T")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, private: bool = False) -> Iterator[IO[bytes]]:
    """Open a temporary file that is renamed to `path` once it has been written without error.

    Only its owner can read a `private` file. Any other gets the mode that the umask gives.
    """
    mode = 0o600 if private else 0o666
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    if durable:
        with contextlib.suppress(OSError):  # Some network file systems can't sync a folder.
            sync(path.parent)


def create(path: Path, text: str) -> None:
    """Write a file that must not exist yet. If its text does not fit, it is removed again."""
    file = path.open("x")
    try:
        with file:
            file.write(text)
    except OSError as error:
        path.unlink()
        error.filename = str(path)
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a user's text file, which is UTF-8 or UTF-16, with any kind of line ending."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            raise InputError(
                f"{path} is not valid {error.encoding.upper()}, near {near!r}.\nSave it as UTF-8."
            ) from None


def read_or_empty(path: Path) -> str:
    """Return the stripped text of a system file, such as one in /sys, or "" if it is missing."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def write_text(path: Path, text: str, *, durable: bool = True, private: bool = False) -> None:
    with replacing(path, durable=durable, private=private) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


def read_json(path: Path) -> Any:
    """Return the file's value, or None if there is no such file."""
    try:
        return json.loads(_read_fresh(path))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Remove it and try again.") from None


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    """Return a JSON record of format version `known`, or {} if there is no such file."""
    if (stored := read_json(path)) is not None:
        check_version(path, stored.get("format_version"), known)
    return stored or {}


def _read_fresh(path: Path) -> bytes:
    """Retry after ESTALE, which NFS gives if another host replaces a file during a read."""
    for _ in range(_STALE_TRIES):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            refresh(path.parent)
    return path.read_bytes()


def json_lines(text: str) -> list[Any]:
    """Return the JSON value on each line, and skip any line that was only partly written."""
    values = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            values.append(json.loads(line))
    return values


def read_lines(path: Path) -> list[Any]:
    return json_lines(path.read_text(errors="replace")) if path.exists() else []


def write_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


def to_dataclass(cls: type[_T], stored: dict[str, Any]) -> _T:
    """Build a dataclass, and ignore unknown fields: a newer release may have written them."""
    known = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in stored.items() if name in known})


def check_version(path: Path, found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise InputError(
            f"{path} has format version {found}, and this simclr-hpc reads {known}. Upgrade it."
        )


def tail(path: Path, size: int = 64_000) -> str:
    """Return the last whole lines of a file, or "" if there is no such file."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return text.partition("\n")[2] if start else text


def names_in(folder: Path) -> set[str]:
    """List a folder. Unlike a look at one name, it gets past NFS's memory of a missing file."""
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries}


def refresh(folder: Path) -> None:
    """List a folder, which makes NFS forget that a file in it was missing a moment ago."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)
