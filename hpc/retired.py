"""Released names that nothing of ours uses any more. `hpc.old_names` gives their old paths.

They are kept because users' programs may use them.
"""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hpc.node import runtimes
from hpc.node.runtimes import Container, Mount, apptainer
from hpc.state import live_status

PASSED_IN = runtimes.PASSED_IN
ASK_SLURM_S = live_status.ASK_SLURM_S
LIVE_STATES = (
    *("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"),
    *("COMPLETING", "STAGE_OUT", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"),
)


def find_runtime() -> str:
    return str(shutil.which(runtimes.choose("auto", Path("any.sif"))))


def command(
    runtime: str, image: Path, program: Sequence[str], shown: Iterable[Mount], *, gpu: bool
) -> list[str]:
    return apptainer.command(runtime, image, program, shown, "nvidia" if gpu else None)


def environment(runtime: str, host: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    name = "apptainer" if Path(runtime).resolve().name == "apptainer" else "singularity"
    variables = runtimes.variables_inside(host, own)
    container = Container(image=Path(), program=(), mounts=(), variables=variables)
    return apptainer.start(
        container, {k: v for k, v in host.items() if k != "LD_PRELOAD"}, name
    ).env
