"""The two CUDA builds of the image: which GPUs and drivers each serves, and how to build it."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Capability = tuple[int, int]


@dataclass(frozen=True)
class Build:
    torch_index: str
    least_driver: int
    built_for: tuple[str, ...]
    """The architectures in the pinned torch's wheel for x86-64."""


BUILDS = {
    12: Build(
        "https://download.pytorch.org/whl/cu126",
        525,
        ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"),
    ),
    13: Build(
        "https://download.pytorch.org/whl/cu130",
        580,
        ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    ),
}
"""Each build, under its major version of CUDA."""


def has_kernels(built_for: Sequence[str], capability: Capability) -> bool:
    """Machine code (sm_) runs on later GPUs of its major version, and PTX on any later GPU.

    The suffix `a` limits either to that one version, and `f` to its major version.
    """
    for kind, major, minor, suffix in re.findall(
        r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(built_for)
    ):
        version = (int(major), int(minor))
        alike = 2 if suffix == "a" else 1 if suffix == "f" or kind == "sm" else 0
        if version <= capability and version[:alike] == capability[:alike]:
            return True
    return False


def advice(capability: Capability | None, driver: int | None, image: object = None) -> str:
    """Say how to get a torch that serves this GPU and driver, as far as those are known."""
    suited = [
        cuda
        for cuda, build in BUILDS.items()
        if capability is None or has_kernels(build.built_for, capability)
    ]
    if not suited:
        return "No build of the image has kernels for it. Choose others with cluster.constraint."
    cuda = suited[0]  # The first needs the oldest driver.
    build = BUILDS[cuda]
    if driver is not None and driver < build.least_driver:
        start = f"Ask the admins for driver {build.least_driver} or later, and then"
    else:
        start = "To fix it,"
    pip = "" if image else f"install torch from {build.torch_index}, or "
    return f"{start} {pip}build an image: {command(image, f'cuda{cuda}', cuda)}"


def command(image: object, mark: str, cuda: int | None) -> str:
    """Return the command that builds an image of the same kind. Jobs may still use the old one, so
    the new one has `mark` in its name."""
    old = image if isinstance(image, Path) else Path("simclr.sif")
    suffix = old.suffix if old.suffix in (".sqsh", ".tar") else ".sif"
    option = ["--cuda", str(cuda)] if cuda in BUILDS else []
    return shlex.join(["python", "-m", "hpc", "image", f"{old.stem}-{mark}{suffix}", *option])
