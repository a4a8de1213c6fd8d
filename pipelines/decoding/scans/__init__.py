"""The files of medicine and astronomy, each of which may hold any number of images.

Each format is a module here with one function, which reads the header and no pixels:

    scan_of(file, layout) -> Scan
"""

import gzip
import importlib
import io
from typing import Any

from pipelines.decoding.decoded import Decoded
from pipelines.decoding.images import BadImage
from pipelines.decoding.scans.scan import Scan
from pipelines.formats import Layout, signatures


def is_a_scan(content: bytes) -> bool:
    return content.startswith(signatures.GZIP) or bool(signatures.kind_of(content))


def scan_of(file: Any, layout: Layout) -> Scan | None:
    """The content tells the format. Return None for a file that is in none of them."""
    if signatures.start_of(file).startswith(signatures.GZIP):
        file = gzip.GzipFile(fileobj=file, mode="rb")
    if not (kind := signatures.kind_of(signatures.start_of(file))):
        return None
    found: Scan = importlib.import_module(f"{__name__}.{kind}").scan_of(file, layout)
    return found


def decode(content: bytes) -> Decoded:
    """Decode a file that no index describes, such as a table's cell. It must be one image."""
    if not (found := scan_of(io.BytesIO(content), Layout(format="image"))):
        raise BadImage("it is not an image")
    if found.images != 1:
        raise BadImage(f"it holds {found.images:,} images. Name it in a folder or a list")
    return Decoded(found.read(0))
