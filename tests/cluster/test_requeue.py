"""What a cluster does to a run, for real."""

import os
import signal
from pathlib import Path

import pytest
import torch

from tests.cluster.stand_ins import managed, preempt, started_run
from tests.driver import (
    ROOT,
    TINY,
    Brake,
    assert_same_losses,
    assert_same_run,
    checkpoint,
    command,
    hpc,
    losses,
    metrics,
    run,
    status,
    wait_for_step,
    wait_until,
)
from tests.pipelines.stores.large_images import on_glass, slide

pytestmark = pytest.mark.cluster
TWO_NODES = [*TINY, "cluster.nodes=2", "cluster.gpus_per_node=1", "run.dir=run"]


def change_job(cluster, setting):
    cluster.as_admin("scontrol", "update", f"JobId={status('run')['job_id']}", setting)


def lose_a_node(cluster):
    try:
        cluster.do("crash", cluster.nodes[0])  # The batch script dies with it.
        wait_until(lambda: "down" in run(["sinfo", "--noheader", "--format=%T"]), every=1)
        wait_until(lambda: status("run")["state"] == "pending")
    finally:
        cluster.do("boot", cluster.nodes[0])


def wait_for_job_to_say(text):
    wait_until(lambda: text in Path("run/logs/job.log").read_text())


def wait_for_attempt_to_train(number):
    log = Path(f"run/logs/attempt-{number:03d}/rank-0.log")
    wait_until(lambda: log.exists() and "Going on" in log.read_text(), timeout=180)
    wait_for_step("run", len(losses("run")) + 1)


@pytest.mark.long
@pytest.mark.parametrize("image", [".sif", ".tar"], indirect=True)
def test_a_time_limit_a_lost_node_and_a_preemption_cost_nothing_but_time(
    cluster, image, start, unbroken_run
):
    brake = Brake()
    words = [*TWO_NODES, f"container.image={image}", "cluster.time=30", "cluster.warn_s=60"]
    waiting = start(command("submit", *words, "--wait"), brake.env)
    wait_for_step("run", 6)
    lose_a_node(cluster)
    wait_for_attempt_to_train(2)
    before = len(brake.steps_done())
    # The limit is brought near once. Under a short one, a busy machine would reach it again.
    change_job(cluster, "EndTime=now+60")
    wait_for_job_to_say("pending: the time limit was near")
    change_job(cluster, "TimeLimit=30")
    wait_for_attempt_to_train(3)
    preempt()
    wait_for_job_to_say("pending: it was preempted")
    brake.release()
    output = waiting.communicate(timeout=180)[0]
    assert waiting.returncode == 0, output
    assert_same_run("run", unbroken_run)
    assert f"rank 0 on {cluster.nodes[0]}: it vanished" in Path("run/logs/job.log").read_text()
    since = brake.steps_done()[before:]
    assert since == sorted(set(since)), "a stop with a warning repeats no step"
    job = run(["scontrol", "show", "job", status("run")["job_id"]])
    assert ("JobState=COMPLETED" in job, "Restarts=3 " in job) == (True, True), job


@pytest.mark.parametrize("cluster", ["old"], indirect=True)
def test_where_signals_reach_the_images_mount_too_no_run_is_lost(
    cluster, image, start, unbroken_run
):
    brake = Brake()
    words = [*TWO_NODES, f"container.image={image}", "cluster.time=30", "cluster.warn_s=60"]
    waiting = start(command("submit", *words, "--wait"), brake.env)
    wait_for_step("run", 6)
    change_job(cluster, "EndTime=now+60")
    wait_for_job_to_say("pending: the time limit was near")
    change_job(cluster, "TimeLimit=30")
    wait_for_attempt_to_train(2)
    assert brake.steps_done() == sorted(set(brake.steps_done()))
    preempt()
    wait_for_attempt_to_train(3)
    os.kill(status("run")["ranks"][1]["pid"], signal.SIGKILL)
    brake.release()
    output = waiting.communicate(timeout=240)[0]
    assert waiting.returncode == 0, output
    assert f"rank 1 on {cluster.nodes[1]}: it was killed by SIGKILL" in output
    assert_same_run("run", unbroken_run)


def test_sharded_dinov2_on_tiles_is_preempted_and_goes_on_with_other_ranks_as_an_unbroken_run(
    cluster, image, start
):
    words = ["dinov2.yaml", "train.steps=24", "train.batch_size=22", "train.precision=fp64"]
    words += ["method.frozen_epochs=0.01", "train.device=cpu", "eval.enabled=false"]
    words += [
        "log.report=false",
        f"container.image={image}",
        "model={vit_depth: 2, drop_path: 0.3}",
    ]
    slide("slides/a.svs", on_glass(0)), slide("slides/b.svs", on_glass(1), microns=0.4)
    words += ["data={path: slides, tile_size: 32, tile_resolution: 0.5}", "views.stain_jitter=0.1"]
    hpc("submit", *words, "run.dir=unbroken", "--wait")
    brake, ranks = Brake(), ["cluster.nodes=1-2", "cluster.gpus_per_node=2", "train.shard=node"]
    waiting = start(command("submit", *words, *ranks, "run.dir=run", "--wait"), brake.env)
    wait_for_step("run", 6)
    # This job takes one of the nodes, and keeps it.
    run(["sbatch", "--partition=high", "--exclusive", "--wrap=sleep 600"])
    wait_for_job_to_say("pending: it was preempted")
    brake.release()
    output = waiting.communicate(timeout=180)[0]
    assert waiting.returncode == 0, output
    assert [metrics("run")[at]["world_size"] for at in (0, -1)] == [4, 2]
    assert_same_losses("run", "unbroken")
    ours, theirs = (checkpoint(name, 24) for name in ("run", "unbroken"))
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=1e-8)


@pytest.mark.parametrize("cluster", ["current", "old"], indirect=True)
@pytest.mark.parametrize("options", [[], ["--no-requeue"]], ids=["requeue", "follow-up"])
def test_a_hand_written_script_comes_back_after_the_warning(cluster, options):
    Path("mine.yaml").write_text("extends: simclr.yaml")
    script = ROOT / "slurm/multi-node.sbatch"
    job = run(["sbatch", "--parsable", *options, script, "mine.yaml", *managed()[1:]]).strip()
    folder = started_run()
    Path("mine.yaml").write_text("edited: for the next experiment")
    run(["scancel", "--signal=USR2" if options else "--signal=URG", job])
    hpc("status", folder, "--follow")
    found = status(folder)
    assert (found["restarts"], found["job_id"] != job) == (1, bool(options))
    assert list(Path("runs").iterdir()) == [folder]


@pytest.mark.parametrize("how", ["scancel", "hpc cancel"])
def test_a_cancelled_run_saves_and_stays_cancelled(cluster, how):
    hpc("submit", *managed())
    folder = started_run()
    assert "is in use by job" in hpc("submit", folder, expect=2)
    run(["scancel", status(folder)["job_id"]]) if how == "scancel" else hpc("cancel", folder)
    hpc("status", folder, "--follow", expect=1)
    assert (status(folder)["state"], run(["squeue", "--noheader"])) == ("cancelled", "")
    assert (folder / "saved").exists()


def test_a_waiting_run_says_why_and_can_be_cancelled(cluster):
    hpc("submit", *managed(), "run.dir=run", "cluster.sbatch.begin=now+1hour")
    wait_until(lambda: "BeginTime" in status("run")["reason"])
    run(["scancel", status("run")["job_id"]])
    assert status("run")["state"] == "cancelled"


def test_a_node_that_fails_twice_is_excluded(cluster):
    source = f"import os\nif os.uname().nodename == {cluster.nodes[0]!r}: os.kill(os.getpid(), 9)"
    hpc("submit", *managed(source), "run.dir=run", "--wait")
    found = status("run")
    assert (found["restarts"], found["failed_hosts"]) == (2, [cluster.nodes[0]] * 2)
