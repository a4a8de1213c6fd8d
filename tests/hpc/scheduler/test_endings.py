import pytest

from hpc.scheduler import endings, slurm


@pytest.mark.parametrize(
    ("version", "count", "expected"),
    [((24, 11), 1, True), ((24, 11), 3, True), ((24, 11), 4, False), ((23, 11), 1, False)],
)
def test_slurm_is_left_too_few_requeues_to_hold_the_job(monkeypatch, version, count, expected):
    monkeypatch.setattr(slurm, "version", lambda: version)
    monkeypatch.setattr(slurm, "call_with_retries", lambda *words: "PreemptMode=REQUEUE")
    job = {"JobState": "RUNNING", "PreemptTime": "now", "Partition": "low"}
    assert endings.leaves_requeue_to_slurm(job, count) == expected
