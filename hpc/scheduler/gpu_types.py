"""The memory and the peak arithmetic of common GPUs, by the names that Slurm and CUDA give them."""

import contextlib
import re
from typing import NamedTuple

from hpc.scheduler import partitions, slurm
from hpc.settings.config import ClusterConfig


class GpuType(NamedTuple):
    sizes_gib: tuple[int, ...]
    tflop_per_s: float
    """In 16 bits, without sparsity."""


TYPES = {
    "gb200": GpuType((186,), 2500),
    "b200": GpuType((180,), 2250),
    "gh200": GpuType((96, 144), 989),
    "h200 nvl": GpuType((141,), 835),
    "h200": GpuType((141,), 989),
    "h100 nvl": GpuType((94,), 835),
    "h100 pcie": GpuType((80,), 756),
    "h100": GpuType((80,), 989),
    "l40s": GpuType((48,), 362),
    "l40": GpuType((48,), 181),
    "l4": GpuType((24,), 121),
    "a100": GpuType((40, 80), 312),
    "a40": GpuType((48,), 150),
    "a6000": GpuType((48,), 155),
    "a10": GpuType((24,), 125),
    "t4": GpuType((16,), 65),
    "v100 pcie": GpuType((16, 32), 112),
    "v100": GpuType((16, 32), 125),
    "mi300x": GpuType((192,), 1300),
    "mi250x": GpuType((64,), 191.5),  # Each half of the card is a device.
}
"""The makers' figures. The rates are from their data sheets, as torchtitan's tools/utils.py and
Lightning's utilities/throughput.py quote them. The first entry whose words are in a name counts."""

_MIG = r"\dg\.(\d+)gb"


def peak_tflop_per_s(name: str) -> float | None:
    found = None if re.search(_MIG, name) else _type_of(name)
    return found.tflop_per_s if found else None


def sizes_gib(name: str) -> tuple[int, ...]:
    """Return each size of memory that a GPU of this name may have, or none if it is unknown."""
    if part := re.search(_MIG, name):
        return (int(part[1]),)
    found, numbers = _type_of(name), re.findall(r"\d+", name)
    sizes = found.sizes_gib if found else ()
    return tuple(size for size in sizes if str(size) in numbers) or sizes


def sizes_for(cluster: ClusterConfig) -> list[int]:
    """Return each size of memory that the job's GPUs may have, or none if any type is unknown."""
    sizes = [sizes_gib(name) for name in _names_for(cluster)]
    return sorted({size for each in sizes for size in each}) if all(sizes) else []


def _names_for(cluster: ClusterConfig) -> list[str]:
    for option, request in cluster.sbatch.items():
        if re.search("gres|gpus", option) and sizes_gib(request):
            return [request.rpartition(":")[0] if re.search(r":\d+$", request) else request]
    choices = (cluster.constraint or "").split("|")
    if all(map(sizes_gib, choices)):
        return choices
    with contextlib.suppress(slurm.SlurmError):
        if slurm.is_wanted(cluster) and "clusters" not in cluster.sbatch:
            return partitions.gpu_names(partitions.nodes(), cluster)
    return []


def _type_of(name: str) -> GpuType | None:
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    return next((each for key, each in TYPES.items() if words >= set(key.split())), None)
