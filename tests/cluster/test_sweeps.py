import json
from pathlib import Path

import pytest

from tests.cluster.stand_ins import managed
from tests.driver import clothes_folder, hpc, run, wait_until
from tests.test_tutorials import QUICK, follow

pytestmark = pytest.mark.cluster


def test_the_tutorial_on_photos(cluster, image):
    clothes_folder("train", 24), clothes_folder("val", 12)
    small = ["model.backbone=convnet", "views.size=16", "log.report=false", "cluster.nodes=1"]
    small += ["cluster.gpus_per_node=1", f"container.image={image}", "checkpoint.every_steps=1"]
    said = follow("tutorials/photos.md", {"submit": [*QUICK, *small]}, hpc)
    assert "2 runs (2 completed)" in said["status"]
    first, second = json.loads(hpc("status", "sweep", "--json"))
    assert 2 < 3600 * first["gpu_hours"] < second["started_at"] - first["started_at"]
    assert [path.name for path in Path("sweep").glob("*/checkpoints/*")] == ["step-00000002.pt"] * 2


ONE_AT_A_TIME = """
import os, pathlib, sys, time
run, busy = pathlib.Path(os.environ["SIMCLR_HPC_RUN_DIR"]), pathlib.Path("busy")
busy.mkdir()
time.sleep(2)
busy.rmdir()
if not (run / "saved").exists():
    (run / "saved").touch()
    sys.exit(75)
"""


@pytest.mark.parametrize("requeue", ["true", "false"])
def test_max_parallel_holds_across_requeues_and_follow_up_jobs(cluster, requeue):
    words = ["run.dir=sweep", "--sweep=run.seed=0,1", "cluster.max_parallel=1"]
    hpc("submit", *managed(ONE_AT_A_TIME), *words, f"cluster.sbatch.requeue={requeue}")
    wait_until(lambda: not run(["squeue", "--noheader"]), every=1)
    found = json.loads(hpc("status", "sweep", "--json"))
    assert [(each["state"], each["restarts"]) for each in found] == [("completed", 1)] * 2
