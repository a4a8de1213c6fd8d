from types import SimpleNamespace

import pytest

from hpc.commands import finish
from hpc.scheduler import endings, slurm
from hpc.state import ownership
from hpc.storage import patience
from tests.hpc.test_limits import new_run


@pytest.mark.parametrize(
    ("job", "fate"),
    [
        ({"JobState": "RUNNING", "Restarts": "1"}, "ours"),
        ({"JobState": "COMPLETING", "Restarts": "1", "Reason": "TimeLimit"}, "ours"),
        ({"JobState": "COMPLETING", "Restarts": "2", "Reason": "None"}, "requeued"),
        ({"JobState": "COMPLETING", "Restarts": "1", "PreemptTime": "None"}, "cancelled"),
    ],
)
def test_a_cancel_is_told_from_the_other_ways_that_a_job_ends(job, fate):
    assert endings.slurm_verdict(job, restarts=1, preemption_cancels=False) == fate


def test_a_preempted_job_that_slurm_did_not_requeue_was_cancelled_only_if_slurm_would_have():
    job = {"JobState": "COMPLETING", "PreemptTime": "2026-01-01T00:00:00"}
    assert endings.slurm_verdict(job, 0, preemption_cancels=True) == "ours"
    assert endings.slurm_verdict(job, 0, preemption_cancels=False) == "cancelled"


@pytest.mark.parametrize(
    ("qos_mode", "fate"), [("cluster", "cancelled"), ("cancel", "ours"), (None, "ours")]
)
def test_the_qos_decides_how_a_job_is_preempted_and_no_answer_loses_no_run(
    monkeypatch, qos_mode, fate
):
    def call(program, *_):
        if program == "sacctmgr" and qos_mode is None:
            raise slurm.SlurmError("Access denied")
        return qos_mode if program == "sacctmgr" else "PartitionName=a PreemptMode=REQUEUE"

    monkeypatch.setattr(slurm, "call", call)
    job = {"JobState": "COMPLETING", "PreemptTime": "2026-01-01", "Partition": "a", "QOS": "low"}
    assert endings.fate(job) == fate


def test_a_requeue_outlasts_a_controller_that_is_away_for_ten_minutes(monkeypatch):
    folder = new_run("run", state="stopped", job_id="7")
    ownership.hand_over(folder, "7")
    clock, requeued = SimpleNamespace(now=0), []
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)

    def call(*words):
        if clock.now < 600:
            raise slurm.SlurmError("Unable to contact slurm controller (connect failure)")
        requeued.extend(words[2:] * (words[1] == "requeue"))
        return "JobState=RUNNING Restarts=0"

    monkeypatch.setattr(slurm, "time", clock)
    monkeypatch.setattr(slurm, "call", call)
    monkeypatch.setattr(patience, "_limit_s", 0)  # finish sets it.
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    args = SimpleNamespace(recipe="run", overrides=[], evaluate=False, exit_status=75)
    assert (finish.main(args), requeued, folder.status().state) == (75, ["7"], "pending")


def test_no_node_is_excluded_that_the_job_needs_though_slurm_has_freed_one(monkeypatch):
    nodes = [SimpleNamespace(name=name, partition="low") for name in ("a", "b")]
    monkeypatch.setattr(finish.partitions, "nodes", lambda: nodes)
    status, job = SimpleNamespace(failed_hosts=["a", "a"]), {"Partition": "low", "NumNodes": "1"}
    for count, excluded in (("2", None), ("1", "a")):
        monkeypatch.setenv("SLURM_JOB_NUM_NODES", count)
        assert finish._nodes_to_exclude(status, job) == excluded
