import pytest

from hpc.commands import finish
from hpc.scheduler import endings, slurm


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
    assert finish.slurm_verdict(job, restarts=1, preemption_cancels=False) == fate


def test_a_preempted_job_that_slurm_did_not_requeue_was_cancelled_only_if_slurm_would_have():
    job = {"JobState": "COMPLETING", "PreemptTime": "2026-01-01T00:00:00"}
    assert finish.slurm_verdict(job, 0, preemption_cancels=True) == "ours"
    assert finish.slurm_verdict(job, 0, preemption_cancels=False) == "cancelled"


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
