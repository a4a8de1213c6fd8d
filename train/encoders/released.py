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
        if page := _gated_page(name, error):
            raise InputError(
                f"{name} is gated: accept its terms at {page}, then set HF_TOKEN or run "
                "`hf auth login`."
            ) from None
        raise InputError(
            f"{name} could not be fetched here: {credentials.cause_of(error.__cause__ or error)}.\n"
            "Check the name, and HF_TOKEN if the model is gated or private. Without internet, "
            "bring its files, and set model.weights to them."
        ) from None
    finally:
        socket.setdefaulttimeout(before)


def _gated_page(name: str, error: BaseException | None) -> str | None:
    """Return a model's page on the hub, if the error or one of its causes says that it is gated."""
    while error and type(error).__name__ != "GatedRepoError":  # The hub's client is optional.
        error = error.__cause__
    if error is None:
        return None
    return f"https://huggingface.co/{getattr(error, 'repo_id', None) or name.removeprefix('hf/')}"
