"""Binding a rank to its device. Each decision is a pure function, so it is tested without a GPU."""

import ctypes
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hpc.errors import InputError, Problem
from hpc.scheduler import layout, ranks
from hpc.scheduler.ranks import Place
from hpc.settings.config import Recipe
from hpc.storage.files import read_or_empty

LEAST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA."""

_KERNEL_EXEC_TIMEOUT = 17  # of CUdevice_attribute, in cuda.h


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
        raise Problem(no_gpu_message(torch.version.cuda, driver, ""))
    binding = ranks.choose_gpu(place, os.environ, count)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(binding.visible)
    return torch.device("cuda", binding.ordinal)


def bind(recipe: Recipe, place: Place) -> Bound:
    """Call this before any CUDA call: otherwise every rank opens a context on GPU 0."""
    return start(choose_device(recipe, place))


def start(device: torch.device) -> Bound:
    """Start CUDA on the device that `choose_device` gave, and describe it."""
    if device.type == "cpu":
        return Bound(device=device)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            detail = str(said[0].message).partition("\n")[0] if said else ""
            raise Problem(no_gpu_message(torch.version.cuda, _driver_version(), detail))

    torch.cuda.set_device(device)
    gpu = torch.cuda.get_device_properties(device)
    is_nvidias = not torch.version.hip
    if is_nvidias:
        check_architecture(gpu.name, (gpu.major, gpu.minor), torch.cuda.get_arch_list())
    entry = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
    return Bound(
        device=device,
        name=gpu.name,
        uuid=entry if entry.startswith("MIG-") else str(gpu.uuid),
        memory=gpu.total_memory,
        has_time_limit=is_nvidias and _has_time_limit(device.index),
        native_bf16=gpu.major >= 8,
    )


def no_gpu_message(torch_cuda: str | None, driver: int | None, detail: str) -> str:
    major = int(torch_cuda.partition(".")[0]) if torch_cuda else None
    if major is None:
        why = (
            "torch sees no AMD GPU." if torch.version.hip else "this torch was built without CUDA."
        )
    elif driver is None:
        why = "this machine has no NVIDIA driver."
    elif driver < LEAST_DRIVER.get(major, 0):
        why = f"torch's CUDA {major} needs driver {LEAST_DRIVER[major]}, and this one is {driver}."
        why += " Use the image of `hpc image --cuda 12`." * (driver >= LEAST_DRIVER[12])
    else:
        why = detail or "CUDA sees none."
    return (
        f"a GPU was asked for, but no GPU is usable: {why}\n"
        "To train without one, pass train.device=cpu."
    )


def check_architecture(name: str, capability: tuple[int, int], built_for: Sequence[str]) -> None:
    """Machine code runs on later GPUs of its generation, and PTX on any later GPU."""
    targets = [match for arch in built_for if (match := re.match(r"(sm|compute)_(\d+)(\d)", arch))]
    built = [(match[1], (int(match[2]), int(match[3]))) for match in targets]
    for kind, version in built:
        if version <= capability and (kind == "compute" or version[0] == capability[0]):
            return
    cuda = 12 if all(capability < version for _, version in built) else 13
    raise InputError(
        f"{name} has compute capability {capability[0]}.{capability[1]}, and this torch was built "
        f"for {' '.join(built_for)}.\nUse the image of `hpc image --cuda {cuda}`."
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


def _has_time_limit(ordinal: int) -> bool:
    """Whether a display server ends this GPU's long kernels. torch doesn't show the attribute."""
    cuda, handle, limited = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), ordinal)
    cuda.cuDeviceGetAttribute(ctypes.byref(limited), _KERNEL_EXEC_TIMEOUT, handle)
    return bool(limited.value)


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
