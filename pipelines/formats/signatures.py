"""How the files of medicine and astronomy begin. DICOM files often have no extension."""

import contextlib
import re
from pathlib import Path
from typing import IO

from pipelines.formats.names import is_bare

GZIP = b"\x1f\x8b\x08"

_LENGTH = 348
_STARTS = {
    # An old file has no preamble, and begins with its first element.
    "dicom": rb".{128}DICM[\0\x02\x08]\0|"
    rb"([\x02\x08]\0[\0-\x18]\0|\0\x08\0[\0-\x18])([A-Z]{2}|[^\0]\0\0\0)",
    "nifti": rb"(\x5c\x01\0\0|\0\0\x01\x5c).{340}n\+1\0|(\x1c\x02\0\0|\0\0\x02\x1c)n\+2\0",
    "fits": rb"SIMPLE  =",
}
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (k.encode(), x) for k, x in _STARTS.items()), re.DOTALL)


def kind_of(start: bytes) -> str | None:
    return found.lastgroup if (found := _ANY.match(start)) else None


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(_LENGTH)
    file.seek(0)
    return start


def is_bare_dicom(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if is_bare(path.name) and path.is_file():  # Opening a pipe would block for ever.
            with path.open("rb") as file:
                return kind_of(start_of(file)) == "dicom"
    return False
