from dataclasses import replace

from hpc.process import stopping
from hpc.state import lifecycle
from hpc.storage.runfolder import Attempt, Failure, RunFolder, Status


def test_only_the_first_failure_is_kept(tmp_path):
    attempt = Attempt(tmp_path)
    assert attempt.report(Failure(cause="first"))
    assert not attempt.report(Failure(cause="second"))
    assert attempt.failure().cause == "first"


def states(failure, saved_steps, status=None):
    status, seen = status or Status(total_steps=99), []
    for step in saved_steps:
        status = lifecycle.next_status(status, failure, saved_step=step, max_restarts=2)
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
    lifecycle.begin_attempt(folder, launch="a", master=None, job_id=None)
    folder.attempt(1).report(Failure(cause="a node died", transient=True))
    folder.cancel_request.touch()
    assert lifecycle.end_attempt(folder, max_restarts=3).state == "cancelled"


def test_a_failure_that_could_only_be_logged_restarts_a_run_that_had_begun(tmp_path):
    folder = RunFolder(tmp_path)
    lifecycle.begin_attempt(folder, launch="a", master=None, job_id=None)
    folder.job_log.write_text("error: rank 0 on node1: it was killed by SIGKILL.\n")
    status = lifecycle.outcome(folder, max_restarts=3)
    assert (status.state, status.faults) == ("pending", 1)
    assert "killed by SIGKILL" in status.reason
