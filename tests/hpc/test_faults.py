"""The decisions about faults: what happened, who is to blame, and what comes next."""

import os
import signal
import time
from dataclasses import replace

import pytest

from hpc.commands import finish
from hpc.process import heartbeat, stopping
from hpc.settings.config import WatchdogConfig
from hpc.state import diagnosis, lifecycle
from hpc.storage.runfolder import Attempt, Failure, Status
from hpc.tasks import watchdog
from hpc.tasks.stacks import Report


def traceback(last):
    return f'Traceback (most recent call last):\n  File "x.py", line 1\n    y()\n{last}\n'


@pytest.mark.parametrize(
    ("output", "returncode", "kind", "text"),
    [
        (traceback("KeyError: 'x'"), 1, "repeats", "KeyError: 'x'"),
        ("Input/output error, retrying\n" + traceback("KeyError: 'x'"), 1, "repeats", "KeyError"),
        (traceback("torch.OutOfMemoryError: CUDA out of memory."), 1, "repeats", "more GPUs"),
        (traceback("RuntimeError: CUDA error: uncorrectable ECC error"), 1, "machine", "faulty"),
        (traceback("RuntimeError: Connection closed by peer [a]:1"), 1, "echo", "lost the other"),
        (traceback("OSError: [Errno 116] Stale file handle"), 1, "shared", "storage"),
        (
            "error: the loss is nan.\n       Lower optim.lr.\n",
            1,
            "repeats",
            "nan.\nLower optim.lr.",
        ),
        ("error: rank 2 (b) never arrived, in 9 s.\n", 1, "startup", "never arrived"),
        ("FATAL:   could not open image\n", 255, "repeats", "container.image"),
        ("", -signal.SIGKILL, "machine", "killed by SIGKILL"),
        ("", 128 + signal.SIGBUS, "machine", "killed by SIGBUS"),
        (traceback("DistBackendError: x\nLast error:\nNo luck"), 1, "repeats", "failed: No luck"),
        (traceback("RuntimeError: Read error: No route to host"), 1, "shared", "network"),
        ("bye\n", 3, "repeats", "status 3. Its last line: bye"),
    ],
)
def test_last_words_give_the_cause(output, returncode, kind, text):
    cause = diagnosis.diagnose(output, returncode)
    assert cause.kind == kind
    assert text in cause.text


def test_a_kill_for_memory_would_repeat():
    cause = diagnosis.diagnose("", -signal.SIGKILL, out_of_memory=True)
    assert (cause.kind, "cluster.mem_gb" in cause.text) == ("repeats", True)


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
    ("ages", "overdue"), [((200, 9), True), ((200, 1), False), ((200, 199), False)]
)
def test_only_a_sigterm_long_after_the_warning_is_the_last_call(monkeypatch, ages, overdue):
    times = [time.monotonic() - age for age in ages]
    signals = list(zip([signal.SIGUSR2, signal.SIGTERM], times, strict=True))
    monkeypatch.setattr(stopping, "_received", signals)
    assert stopping.is_overdue() is overdue


HOSTS = ["a", "a", "b", "b"]


def blame(*changes):
    usual = {"phase": "after step 7", "beats": 9, "waiting_in": "all_reduce 5"}
    reports = {
        rank: Report(rank=rank, host=HOSTS[rank], **(usual | change))
        for rank, change in enumerate(changes)
        if change is not None
    }
    return watchdog.blame(reports, HOSTS, 60)


@pytest.mark.parametrize(
    ("changes", "rank", "text"),
    [
        ([{}, {}, {"frozen": True, "waiting_in": None}, {}], 2, "froze"),
        ([{}, {}, None, None], 2, "did not answer"),
        ([{}, {"waiting_in": None}, {}, {}], 1, "stuck outside any collective"),
        ([{}, {}, {}, {"waiting_in": "all_gather 8"}], 3, "skipped a collective (all_reduce 5)"),
        ([{}, {}, *[{"waiting_in": "all_gather 8", "beats": 10}] * 2], 2, "So did ranks 3"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(changes, rank, text):
    failure = blame(*changes)
    assert (failure.rank, failure.host, failure.blames_host) == (rank, HOSTS[rank], True)
    assert text in failure.cause


@pytest.mark.parametrize(
    ("changes", "suspect"),
    [
        ([{"waiting_in": None}] * 4, "storage"),
        ([{}, *[{"waiting_in": None}] * 3], "storage"),
        ([{}] * 4, "network"),
    ],
)
def test_a_stall_of_all_ranks_blames_no_node(changes, suspect):
    failure = blame(*changes)
    assert (failure.host, failure.blames_host, failure.transient) == (None, False, True)
    assert suspect in failure.cause


class Watched:
    """Two ranks' watchdogs, on a clock that the test moves."""

    def __init__(self, folder):
        self.now = 0
        self.files = [folder / "first", folder / "second"]
        config = WatchdogConfig(startup_s=300, stall_s=60, compile_s=900)
        self.dogs = [
            watchdog.Watchdog(config, file, Attempt(folder), lambda: self.now)
            for file in self.files
        ]

    def beat(self, rank, phase):
        self.files[rank].write_text(f"{os.getpid()} {self.now} {phase}")
        os.utime(self.files[rank], (self.now + 1, self.now + 1))

    def fires_within(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            self.now += 1
            each_second()
            stalled = [dog.has_stalled() for dog in self.dogs]
            shared = self.files[0].with_name("moving")
            if shared.exists() and shared.stat().st_mtime > 1e9:
                os.utime(shared, (self.now, self.now))
            if any(stalled):
                return True
        return False


def test_the_watchdog_allows_more_time_for_starting(tmp_path):
    watched = Watched(tmp_path)
    assert not watched.fires_within(290)
    watched.beat(0, "after step 1")
    watched.beat(1, "after step 1")
    assert not watched.fires_within(55)
    assert watched.fires_within(10)


def test_the_watchdog_allows_still_more_time_for_compiling_and_then_says_so(tmp_path):
    watched = Watched(tmp_path)
    for rank in (0, 1):
        watched.beat(rank, heartbeat.COMPILING)
    assert not watched.fires_within(890)
    assert watched.fires_within(40)
    assert "Raise watchdog.compile_s" in blame(*[{"phase": heartbeat.COMPILING}] * 4).cause


def test_a_rank_that_waits_for_a_busy_or_debugged_one_has_not_stalled(tmp_path):
    watched = Watched(tmp_path)
    watched.beat(1, "computing features")
    assert not watched.fires_within(500, lambda: watched.beat(0, "fitting the linear probe"))
    watched.beat(0, "waiting in the debugger")
    assert not watched.fires_within(500)
    watched.beat(0, "after step 2")
    assert watched.fires_within(80)
