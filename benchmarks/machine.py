"""Say what a benchmark runs on. With `cuda` as the argument, fail if there is no GPU."""

import platform
import sys
from pathlib import Path

try:
    import psutil
    import torch

    from hpc.settings import recipe
    from pipelines.rendering.backends import BACKENDS, is_installed

    recipe.load("simclr.yaml", [])
except ImportError as error:
    sys.exit(f"error: {error}.\nInstall the project, or run `make gpu-pack` where pip works.")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe() -> str:
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    return (
        f"{psutil.cpu_count()} CPUs ({processor()}), {', '.join(gpus) or 'no GPU'}, "
        f"torch {torch.__version__}, with {', '.join(filter(is_installed, BACKENDS))}"
    )


if __name__ == "__main__":
    print(describe())
    if sys.argv[1:] == ["cuda"] and not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU here. To rehearse without one, pass --device cpu.")
