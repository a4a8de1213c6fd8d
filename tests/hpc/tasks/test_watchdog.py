import os

import pytest

from hpc.process import heartbeat
from hpc.settings.config import WatchdogConfig
from hpc.storage.runfolder import Attempt
from hpc.tasks import watchdog
from hpc.tasks.stacks import Report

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
