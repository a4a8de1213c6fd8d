"""Binding a rank to its device. Each decision is a pure function, so it is tested without a GPU."""

import contextlib
import ctypes
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hpc.errors import InputError, Problem
from hpc.node import builds
from hpc.node.builds import Capability
from hpc.scheduler import layout, ranks
from hpc.scheduler.ranks import Place
from hpc.settings.config import Recipe
from hpc.storage.files import read_or_empty

LEAST_DRIVER = {cuda: build.least_driver for cuda, build in builds.BUILDS.items()}
"""For each major version of CUDA."""

_KERNEL_EXEC_TIMEOUT, _MAJOR, _MINOR = 17, 75, 76  # of CUdevice_attribute, in cuda.h


@dataclass(frozen=True, kw_only=True)
class Bound:
    device: torch.device
    name: str = "the CPU"
    uuid: str | None = None
    memory: int = 0
    has_time_limit: bool = False
    native_bf16: bool = False


def wants_gpu(recipe: Recipe, env: Mapping[str, str], *, has_driver: bool) -> bool:
    if recipe.device != "auto":
        return recipe.device == "cuda"
    if recipe.cluster.gpus_per_node is not None:
        return recipe.cluster.gpus_per_node > 0
    given = ranks.given_gpus(env)
    if given is not None:
        return bool(given)
    # A job that was given no GPU must leave the node's alone.
    return has_driver and "SLURM_JOB_ID" not in env


def choose_device(recipe: Recipe, place: Place) -> torch.device:
    """Set CUDA_VISIBLE_DEVICES and return this rank's device, without starting CUDA."""
    driver = _driver_version()
    # With the variable unset, device_count asks NVML. With MIG entries in it, it would start CUDA.
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count() if given is None else len(layout.visible_gpus(given))
    if not wants_gpu(recipe, os.environ, has_driver=bool(driver or count)):
        return torch.device("cpu")
    if not count:
        raise Problem(no_gpu_message(torch.version.cuda, driver, "", image=recipe.container.image))
    binding = ranks.choose_gpu(place, os.environ, count)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(binding.visible)
    return torch.device("cuda", binding.ordinal)


def bind(recipe: Recipe, place: Place) -> Bound:
    """Call this before any CUDA call: otherwise every rank opens a context on GPU 0."""
    return start(choose_device(recipe, place), recipe.container.image)


def start(device: torch.device, image: object = None) -> Bound:
    """Start CUDA on the device that `choose_device` gave, and describe it.

    `image` is the recipe's container.image, for the advice in an error.
    """
    if device.type == "cpu":
        return Bound(device=device)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            detail = str(said[0].message).partition("\n")[0] if said else ""
            driver, capability = _driver_version(), _capability(device.index)
            raise Problem(no_gpu_message(torch.version.cuda, driver, detail, capability, image))

    with warnings.catch_warnings():
        # torch only warns of missing kernels, in many lines, with advice that is not for an image.
        warnings.filterwarnings("ignore", r"Found GPU\d|\s*.* with CUDA capability")
        torch.cuda.set_device(device)
        gpu = torch.cuda.get_device_properties(device)
    is_nvidias = not torch.version.hip
    if is_nvidias:
        built_for = torch.cuda.get_arch_list()
        check_architecture(gpu.name, (gpu.major, gpu.minor), built_for, _driver_version(), image)
    entry = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
    return Bound(
        device=device,
        name=gpu.name,
        uuid=entry if entry.startswith("MIG-") else str(gpu.uuid),
        memory=gpu.total_memory,
        has_time_limit=is_nvidias and bool(_attribute(device.index, _KERNEL_EXEC_TIMEOUT)),
        native_bf16=gpu.major >= 8,
    )


def no_gpu_message(
    torch_cuda: str | None,
    driver: int | None,
    detail: str,
    capability: Capability | None = None,
    image: object = None,
) -> str:
    major = int(torch_cuda.partition(".")[0]) if torch_cuda else None
    if major is None:
        why = (
            "torch sees no AMD GPU." if torch.version.hip else "this torch was built without CUDA."
        )
    elif driver is None:
        why = "this machine has no NVIDIA driver."
    elif driver < LEAST_DRIVER.get(major, 0):
        return (
            f"no GPU is usable: torch's CUDA {major} needs driver {LEAST_DRIVER[major]}, and this "
            f"one is {driver}. {builds.advice(capability, driver, image)}"
        )
    else:
        why = detail or "CUDA sees none."
    return (
        f"a GPU was asked for, but no GPU is usable: {why}\n"
        "To train without one, pass train.device=cpu."
    )


def check_architecture(
    name: str,
    capability: Capability,
    built_for: Sequence[str],
    driver: int | None = None,
    image: object = None,
) -> None:
    if built_for and not builds.has_kernels(built_for, capability):
        raise InputError(
            f"this torch has no kernels for {name}, whose compute capability is "
            f"{capability[0]}.{capability[1]}. {builds.advice(capability, driver, image)}"
        )


def choose_precision(wanted: str, bound: Bound) -> torch.dtype:
    on_gpu = bound.device.type == "cuda"
    if wanted == "auto":
        wanted = "bf16" if bound.native_bf16 else "fp16" if on_gpu else "fp32"
    if wanted == "bf16" and on_gpu and not bound.native_bf16:
        raise InputError(f"train.precision is bf16, which {bound.name} only emulates. Use fp16.")
    dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16}
    return (dtypes | {"fp32": torch.float32, "fp64": torch.float64})[wanted]


def choose_kernels(device: torch.device, *, deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN uses by default
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _driver_version() -> int | None:
    found = re.search(r" (\d{3})\.\d+", read_or_empty(Path("/proc/driver/nvidia/version")))
    return int(found[1]) if found else None


def _capability(ordinal: int) -> Capability | None:
    """Ask the driver, which answers even if it is too old for torch."""
    major, minor = _attribute(ordinal, _MAJOR), _attribute(ordinal, _MINOR)
    return (major, minor) if major else None


def _attribute(ordinal: int, attribute: int) -> int:
    """Return what the driver says about a GPU, or 0 if it does not answer."""
    handle, value = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) == 0 and cuda.cuDeviceGet(ctypes.byref(handle), ordinal) == 0:
            cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
    return value.value


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
