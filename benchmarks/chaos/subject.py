"""The run that the faults are brought on, and what can be seen of it from outside."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from hpc import catalog
from hpc.storage.runfolder import RunFolder, Status

CLUSTER = os.environ.get("TEST_CLUSTER_NAME", "node")
SCRIPT = str(catalog.ROOT / "slurm/test-cluster.sh")
SMALL_DISK = Path(f"/var/tmp/simclr-hpc-{CLUSTER}/small")

RANKS, STALL_S, STEP_S = 2, 8, 0.2
HANG_S = 300
"""A run that makes no progress for so long, with nothing broken, hangs."""

BRAKE = f"""
import os, time

def brake(views, uniforms):
    if os.path.exists("braked"):
        time.sleep({STEP_S})
    return views

def slow_sync(descriptor, sync=os.fsync):
    time.sleep(0.03 * os.path.exists("braked"))
    sync(descriptor)

os.fsync = slow_sync
"""
"""It slows the steps and the saves, so that faults can hit them. The unbroken run stays quick."""


class Lost(Exception):
    """The run has hung, ended early or come out wrong."""


def cluster(*words: str) -> str:
    return subprocess.run([SCRIPT, *words], check=True, capture_output=True, text=True).stdout


class Subject:
    def __init__(self, scratch: Path, name: str, words: list[str], *, on_slurm: bool) -> None:
        self.scratch, self.on_slurm = scratch, on_slurm
        self.folder = RunFolder(SMALL_DISK / f"{scratch.name}-{name}")
        where = [f"cluster.nodes={RANKS}", "cluster.gpus_per_node=1", "--wait"]
        if not on_slurm:
            where = ["cluster.launcher=local", f"cluster.tasks_per_node={RANKS}"]
        self._words = [*words, *where, f"run.dir={self.folder.path}"]
        self.output = scratch / f"{name}.log"
        self._submit()

    def status(self) -> Status:
        with contextlib.suppress(OSError):
            return self.folder.status()
        return Status()

    def saved_step(self) -> int:
        return max(self.folder.saved_steps(), default=0)

    def processes(self, command: str) -> list[psutil.Process]:
        """Return this run's trainers, for `train`, or its supervisors, for `run`, by rank."""
        found = {}
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or [""]
            is_ours = str(self.folder.path) in words and "hpc" in words and "python" in words[0]
            if is_ours and words[words.index("hpc") + 1] == command:
                with contextlib.suppress(psutil.Error):
                    variables = process.environ()
                    found[variables.get("RANK") or variables.get("SLURM_PROCID", "")] = process
        return [found[rank] for rank in sorted(found)]

    def is_complete(self) -> bool:
        return self.status().state == "completed"

    def wait(self, condition: Callable[[], object], what: str, every_s: float = 0.05) -> None:
        """Under Slurm the run must go on by itself. A local one that was stopped or killed is
        submitted again, as its user would."""
        deadline = time.monotonic() + HANG_S
        while not (condition() or self.is_complete()):
            if self.launcher.poll() is not None and not self.is_complete():
                if self.on_slurm or self.status().is_final:
                    raise Lost(f"it ended early: {self.output.read_text()[-1000:]}")
                self._submit()
            if time.monotonic() > deadline:
                raise Lost(f"it hangs, waiting for {what}: {self.status()}")
            time.sleep(every_s)

    def wait_for_progress(self) -> None:
        """A save that was under way when the fault struck does not count."""
        before = self.saved_step()
        self.wait(lambda: self.saved_step() > before + 2, "a new checkpoint")

    def remove(self) -> None:
        if self.launcher.poll() is None:
            cluster("login", "python", "-m", "hpc", "cancel", str(self.folder.path), "--timeout=9")
        shutil.rmtree(self.folder.path)

    def _submit(self) -> None:
        for earlier_code in self.folder.path.glob("code.*"):  # They would fill the small disk.
            shutil.rmtree(earlier_code, ignore_errors=True)
        variables = ["OMP_NUM_THREADS=1", f"SIMCLR_HPC_CACHE={self.scratch}/cache"]
        variables.append(f"PYTHONPATH={catalog.ROOT}")
        command = [SCRIPT, "login", "env", *variables, sys.executable, "-m", "hpc.submit"]
        with self.output.open("a") as output:
            self.launcher = psutil.Popen(
                [*command, *self._words], cwd=self.scratch, stdin=subprocess.DEVNULL,
                stdout=output, stderr=output,
            )  # fmt: skip
