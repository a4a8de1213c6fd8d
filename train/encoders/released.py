"""Fetching a released model once, into the cache. A job then needs no internet."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

from hpc.errors import InputError
from hpc.process import credentials
from hpc.storage import cache, download
from hpc.storage.single_writer import find_or_make
from train.encoders.encoder import Encoder

log = logging.getLogger(__name__)


def fetch(name: str, adapter: type[Encoder]) -> Path:
    """Return the cached file or folder of published weights."""
    stem = (
        name.replace("/", "--") if adapter.has_folders else f"{name.replace('/', '-')}.safetensors"
    )
    path = cache.folder() / "weights" / stem

    def make() -> Path:
        log.info(f"Fetching the weights {name}.")
        with fetching(name):
            adapter.download(name, path)
        return path

    return find_or_make(path, lambda: path if path.exists() else None, make)


@contextlib.contextmanager
def fetching(name: str) -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(download.SILENCE_S)  # torchvision's downloads have no timeout.
    try:
        yield
    except (ModuleNotFoundError, InputError):
        raise
    except Exception as error:  # Each library's HTTP client has its own.
        raise InputError(
            f"{name} could not be fetched here: {credentials.cause_of(error.__cause__ or error)}.\n"
            "Check the name, and HF_TOKEN if the model is gated or private. Without internet, "
            "bring its files, and set model.weights to them."
        ) from None
    finally:
        socket.setdefaulttimeout(before)
