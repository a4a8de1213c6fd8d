"""The table of backends, and the choice among them."""

import importlib.util
import sys
from typing import TYPE_CHECKING, NamedTuple

import torch

from hpc.errors import InputError
from pipelines.pixels import PHOTOS, Pixels
from pipelines.rendering.interface import Backend


class Listed(NamedTuple):
    needs: str
    package: str
    """The module that the backend needs, and the package that has it."""

    on_host: bool = False
    """Whether its views are made on the host, whatever the device."""


BACKENDS = {
    "dali": Listed("nvidia.dali", "nvidia-dali-cuda120"),
    "opencv": Listed("cv2", "opencv-python-headless", on_host=True),
    "torchvision": Listed("torchvision", "torchvision"),
}
"""Each has a folder of its name with a `backend.py`. The fastest on an NVIDIA GPU comes first."""

if TYPE_CHECKING:  # This makes mypy check each one against the protocol.
    from pipelines.rendering.dali import backend as dali
    from pipelines.rendering.opencv import backend as opencv
    from pipelines.rendering.torchvision import backend as torchvision

    _CHECKED: list[Backend] = [dali, opencv, torchvision]


def load(name: str) -> Backend:
    """Import a backend only when it is used, since the others' packages may be missing."""
    return importlib.import_module(f"pipelines.rendering.{name}.backend")


def fastest_backends(device: torch.device | None, pixels: Pixels) -> list[str]:
    """Return the backends that can render these pixels on a device, the fastest first.

    DALI has no operators for AMD's GPUs, which torch also calls "cuda". Its graphs are for photos.
    """
    has_dali = sys.platform == "linux" and pixels.are_photos
    names = [name for name in BACKENDS if name != "dali" or has_dali]
    on_gpu = device is not None and device.type == "cuda" and not torch.version.hip
    # On a CPU, a backend that was written for the host wins at every size.
    return names if on_gpu else sorted(names, key=lambda name: not BACKENDS[name].on_host)


def is_installed(backend: str) -> bool:
    try:
        return importlib.util.find_spec(BACKENDS[backend].needs) is not None
    except ModuleNotFoundError:  # The package above it is missing too.
        return False


def choose_backend(wanted: str, device: torch.device | None = None, pixels: Pixels = PHOTOS) -> str:
    """`device` is where the views are to be rendered. None is the CPU."""
    if wanted == "auto":
        return next(filter(is_installed, fastest_backends(device, pixels)))
    if wanted == "dali" and not pixels.are_photos:
        raise InputError(
            f"data.backend is dali, which renders only 8-bit photos, and not {pixels}.\n"
            "Leave it at auto."
        )
    if not is_installed(wanted):
        other = choose_backend("auto", device, pixels)
        raise InputError(
            f"the backend {wanted} is not installed for {sys.executable}.\n"
            f"Install {BACKENDS[wanted].package}, or pass data.backend={other}."
        )
    return wanted
