import pytest

from hpc.scheduler import endings, slurm


@pytest.mark.parametrize(
    ("version", "restarts", "expected"),
    [((24, 11), 0, True), ((24, 11), 1, True), ((24, 11), 2, False), ((23, 11), 0, False)],
)
def test_slurm_is_left_too_few_requeues_to_hold_the_job(monkeypatch, version, restarts, expected):
    monkeypatch.setattr(slurm, "version", lambda: version)
    monkeypatch.setattr(slurm, "call_with_retries", lambda *words: "PreemptMode=REQUEUE")
    job = {"JobState": "RUNNING", "PreemptTime": "now", "Partition": "low", "Restarts": restarts}
    assert endings.leaves_requeue_to_slurm(job) == expected
