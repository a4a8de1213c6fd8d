"""Downloading a published file once, and verifying its checksum."""

import hashlib
import http.client
import logging
import os
import urllib.error
import urllib.request
from collections.abc import Collection
from functools import partial
from pathlib import Path

from hpc.errors import InputError
from hpc.process import credentials, heartbeat
from hpc.storage import files
from hpc.storage.single_writer import find_or_make

log = logging.getLogger(__name__)

MIRROR_VARIABLE = "SIMCLR_HPC_MIRROR"
SILENCE_S = 30
_md5 = partial(hashlib.md5, usedforsecurity=False)


def fetch(url: str, path: Path, md5s: Collection[str]) -> Path:
    """Return `path`, after downloading it if need be. A mirror has it as FOLDER/NAME."""
    if mirror := os.environ.get(MIRROR_VARIABLE):
        url = f"{mirror.rstrip('/')}/{path.parent.name}/{path.name}"

    def find() -> Path | None:
        if not path.exists():
            return None
        with path.open("rb") as file:
            found = hashlib.file_digest(file, _md5).hexdigest()
        if found not in md5s:
            raise InputError(f"{path} is not the published file: its MD5 is {found}. Remove it.")
        return path

    try:
        return find_or_make(path, find, lambda: _download(url, path, md5s))
    except (OSError, http.client.HTTPException, ValueError) as error:
        if getattr(error, "filename", None) and not isinstance(error, urllib.error.URLError):
            raise  # It is the cache that fails, and not the network.
        trouble = f"{url} could not be fetched here: {getattr(error, 'reason', error)}."
        raise InputError(
            f"{credentials.hidden(trouble)}\n"
            f"Fetch it on a machine with internet, and save it as {path}"
        ) from None


def _download(url: str, path: Path, md5s: Collection[str]) -> Path:
    log.info(f"Fetching {credentials.hidden(url)}")
    digest = _md5()
    with urllib.request.urlopen(url, timeout=SILENCE_S) as reply, files.replacing(path) as file:
        while piece := reply.read(2**20):
            heartbeat.beat(f"{heartbeat.STARTING}: fetching {path.name}", alone=True)
            digest.update(piece)
            file.write(piece)
        if digest.hexdigest() not in md5s:
            raise ValueError(f"the download has the wrong checksum, {digest.hexdigest()}")
    return path
