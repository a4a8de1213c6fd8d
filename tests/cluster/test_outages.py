"""A full disk, a cut link and a moved folder, for real."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpc.storage.runfolder import RunFolder
from tests.cluster.stand_ins import CONTRACT, managed
from tests.driver import hpc, run, status, wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture
def small_disk(cluster):
    yield (disk := Path(f"/var/tmp/simclr-hpc-{cluster.name}/small"))
    for folder in disk.iterdir():
        shutil.rmtree(folder)


@contextlib.contextmanager
def filled(disk, spare=0):
    (disk / "others").mkdir()
    with (disk / "others/data").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - spare)
    yield
    shutil.rmtree(disk / "others")


def test_a_job_is_requeued_though_nothing_can_be_written(cluster, small_disk):
    folder = small_disk / "run"
    hpc("submit", *managed(), f"run.dir={folder}")
    wait_until((folder / "started").exists)
    job = status(folder)["job_id"]
    with filled(small_disk):
        run(["scancel", "--signal=USR2", job])
        wait_until(lambda: "Restarts=1" in run(["scontrol", "show", "job", job]), every=1)
    hpc("status", folder, "--follow")
    assert (status(folder)["restarts"], status(folder)["faults"]) == (1, 0)


def test_a_full_disk_and_a_closed_run_each_give_one_true_line(cluster, small_disk):
    for number, spare in enumerate((0, 100_000)):
        with filled(small_disk, spare):
            said = hpc("submit", *managed(), f"run.dir={small_disk}/{number}", expect=1)
        assert said.splitlines()[-1].startswith(f"error: {small_disk}/{number}")
        assert said.endswith("No space left on device.\n")

    for name in ("open", "closed"):
        Path(f"runs/{name}/logs/owners").mkdir(parents=True)
        Path(f"runs/{name}/status.json").write_text('{"format_version": 1, "state": "running"}')
    Path("runs/closed").chmod(0o711)
    Path("runs/closed/logs").chmod(0o700)
    assert "2 runs" in hpc("status", "runs")


def test_an_srun_that_never_hears_of_its_tasks_end_does_not_hold_the_nodes(cluster):
    """The failure can't be written down either."""
    source = CONTRACT.replace(".touch()\nif len", ".write_text(str(os.getpid()))\nif len")
    hpc("submit", *managed(source), "cluster.nodes=2", "run.dir=run")
    wait_until(Path("run/started").exists)
    time.sleep(8)  # The guard must have seen the tasks run.
    attempt = RunFolder(Path("run")).attempt(1).path
    try:
        cluster.do("link", "cut")
        Path("run/saved").touch()
        attempt.chmod(0o555)
        for rank in range(2):
            os.kill(int(Path(f"run/up-{rank}").read_text()), signal.SIGKILL)
        wait_until(lambda: "The run is pending" in Path("run/logs/job.log").read_text(), 90)
    finally:
        cluster.do("link", "whole")
        attempt.chmod(0o755)
    assert "srun is still waiting" in Path("run/logs/job.log").read_text()
    hpc("status", "run", "--follow")


@pytest.mark.parametrize("state", ["pending", "running"])
def test_status_and_cancel_agree_with_slurm_about_a_run_that_was_moved(cluster, state):
    later = ["cluster.sbatch.begin=now+1hour"] * (state == "pending")
    hpc("submit", *managed(), "run.dir=run", *later)
    wait_until(lambda: later or Path("run/started").exists())
    Path("run").rename("moved")
    assert status("moved")["state"] == state
    assert "Move it back, or cancel it" in status("moved")["reason"]
    assert "Cancelled" in hpc("cancel", "moved")
    assert (run(["squeue", "--noheader"]), Path("run").exists()) == ("", False)


@pytest.mark.long
@pytest.mark.parametrize(("where", "seed", "faults"), [("local", 1, 12), ("slurm", 0, 3)])
def test_a_sample_of_the_chaos_benchmark(cluster, pytestconfig, where, seed, faults):
    words = ["-m", "benchmarks.chaos", f"--on={where}", f"--seed={seed}", f"--faults={faults}"]
    done = subprocess.run(
        [*cluster.command()[:-1], sys.executable, *words],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"'faults': {faults}," in done.stdout
