from dataclasses import replace

import pytest

from hpc.errors import DONE, STOPPED
from hpc.process import stopping
from hpc.state import attempts
from hpc.state.attempts import Ending
from hpc.storage.runfolder import Attempt, Failure, RunFolder, Status


def test_only_the_first_failure_is_kept(tmp_path):
    attempt = Attempt(tmp_path)
    assert attempt.report(Failure(cause="first"))
    assert not attempt.report(Failure(cause="second"))
    assert attempt.failure().cause == "first"


def states(failure, saved_steps, status=None):
    status, seen = status or Status(total_steps=99), []
    for step in saved_steps:
        status = attempts.next_status(status, failure, saved_step=step, max_restarts=2)
        seen.append(status.state)
        status = replace(status, reason=stopping.TIME_LIMIT if status.reason else None)
    return seen


def test_faults_restart_until_there_are_too_many_without_progress():
    fault = Failure(cause="x", transient=True)
    assert states(fault, [0, 0, 0]) == ["pending", "pending", "failed"]
    assert states(fault, [0, 0, 5, 5, 5]) == ["pending"] * 4 + ["failed"]
    assert states(Failure(cause="a bug"), [5]) == ["failed"]


def test_preemptions_never_end_a_run_but_a_limit_that_is_too_short_does():
    assert states(None, [0] * 9) == ["pending"] * 9
    warned = Status(reason=stopping.TIME_LIMIT, total_steps=99)
    assert states(None, [1, 2, 3, 3, 3, 3], warned) == ["pending"] * 5 + ["failed"]


def test_a_cancel_that_comes_as_an_attempt_fails_prevents_the_restart(tmp_path):
    folder = RunFolder(tmp_path)
    attempts.begin_attempt(folder, launch="a", master=None, job_id=None)
    folder.attempt(1).report(Failure(cause="a node died", transient=True))
    folder.cancel_request.touch()
    assert attempts.close_attempt(folder, Ending(max_restarts=3)).state == "cancelled"


def test_a_failure_that_could_only_be_logged_restarts_a_run_that_had_begun(tmp_path):
    folder = RunFolder(tmp_path)
    attempts.begin_attempt(folder, launch="a", master=None, job_id=None)
    folder.job_log.write_text("error: rank 0 on node1: it was killed by SIGKILL.\n")
    status = attempts.decide(folder, Ending(max_restarts=3))
    assert (status.state, status.faults) == ("pending", 1)
    assert "killed by SIGKILL" in status.reason


def running(path):
    folder = RunFolder(path)
    folder.write_status(
        Status(state="running", attempt=1, launch="a", total_steps=9, gpus=2, counted_at=100.0)
    )
    folder.attempt(1).path.mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (Ending(agreed=DONE, cancel_reason="too late"), "completed"),
        (Ending(agreed=STOPPED), "stopped"),
        (Ending(exit_status=STOPPED, max_restarts=3), "stopped"),
        (Ending(exit_status=STOPPED, max_restarts=3, requeues=True), "pending"),
        (Ending(exit_status=STOPPED, requeues=True, cancel_reason="scancel"), "cancelled"),
        (Ending(exit_status=137, max_restarts=3), "pending"),
        (Ending(exit_status=137), "failed"),
    ],
)
def test_an_ending_is_decided_without_a_write(tmp_path, ending, state):
    folder = running(tmp_path)
    assert attempts.decide(folder, ending).state == state
    assert folder.status().state == "running"


def test_rank_zero_leaves_the_progress_before_a_time_limit_for_finish_to_see(tmp_path):
    folder = running(tmp_path)
    folder.checkpoints.mkdir()
    folder.checkpoint(5).touch()
    attempts.close_attempt(folder, Ending(agreed=STOPPED, stop_reason=stopping.TIME_LIMIT, at=110))
    status = attempts.close_attempt(folder, Ending(max_restarts=0, requeues=True, at=115))
    assert (status.state, status.reason, status.gpu_s) == ("pending", stopping.TIME_LIMIT, 30)


def test_the_wait_in_the_queue_after_a_lost_node_is_no_gpu_time(tmp_path):
    assert attempts.decide(running(tmp_path), Ending(max_restarts=3, at=None)).gpu_s == 0
