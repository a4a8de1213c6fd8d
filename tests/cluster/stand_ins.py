"""Small programs that stand in for the trainer, in tests that are about Slurm."""

from pathlib import Path

from tests.driver import run, wait_until

CONTRACT = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
run = pathlib.Path(os.environ["SIMCLR_HPC_RUN_DIR"])
if (run / "saved").exists():
    sys.exit()
(run / f"up-{os.environ['RANK']}").touch()
if len(list(run.glob("up-*"))) == int(os.environ["WORLD_SIZE"]):
    (run / "started").touch()
while not os.path.exists(os.environ["SIMCLR_HPC_STOP"]):
    pathlib.Path(os.environ["SIMCLR_HPC_HEARTBEAT"]).touch()
    time.sleep(0.1)
time.sleep(1)
(run / "saved").touch()
sys.exit(75)
"""


def managed(source=CONTRACT):
    Path("mine.py").write_text(source)
    return ["simclr.yaml", "run.command=[python, mine.py]", "run.managed=true"]


def started_run():
    return wait_until(lambda: next(Path("runs").glob("*/started"), None)).parent


def preempt():
    run(["sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true"])
