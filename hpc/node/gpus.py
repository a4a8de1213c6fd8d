"""Whose GPUs a node has, and the variables that make a task's own ones visible."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

Vendor = Literal["nvidia", "amd"]


def vendor(dev: Path = Path("/dev")) -> Vendor | None:
    if (dev / "nvidiactl").exists():
        return "nvidia"
    return "amd" if (dev / "kfd").exists() else None


def as_cuda_sees_them(env: Mapping[str, str], maker: Vendor | None) -> dict[str, str]:
    """Return `env` with CUDA_VISIBLE_DEVICES naming the task's GPUs, which is all that we read.

    On AMD's GPUs, ROCR_VISIBLE_DEVICES hides devices first, and the other variables count among
    those that are left. Slurm gives them all the same numbers, so together they could hide all.
    """
    if maker != "amd" or not env.get("ROCR_VISIBLE_DEVICES"):
        return dict(env)
    count = len(env["ROCR_VISIBLE_DEVICES"].split(","))
    kept = {k: v for k, v in env.items() if k not in ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")}
    return kept | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
