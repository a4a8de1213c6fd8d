"""Noticing that a run has stalled, from outside the trainer, and naming the rank at fault."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpc.process import heartbeat
from hpc.settings.config import WatchdogConfig
from hpc.storage.runfolder import Attempt, Failure
from hpc.tasks.stacks import Report

STARTUP_MARGIN_S = 12
"""This extra time lets the ranks' own handshake time out first, because its error says more."""

_MOVING = "moving"
"""A supervisor touches this file while its rank makes progress."""


class Watchdog:
    """Detects that no rank is making progress. A rank that waits for a busy one has not stalled."""

    def __init__(
        self,
        config: WatchdogConfig,
        heartbeat_file: Path,
        attempt: Attempt,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._config = config
        self._file = heartbeat_file
        self._shared = attempt.path / _MOVING
        self._clock = clock
        self._own_stamp = self._shared_stamp = 0
        self._moved_at = self._looked_at = self._told_at = clock()
        self._untold = False

    @property
    def starting(self) -> bool:
        beat = heartbeat.read(self._file)
        return beat.phase.startswith(heartbeat.STARTING) if beat else not self._own_stamp

    @property
    def limit_s(self) -> float:
        if (beat := heartbeat.read(self._file)) and beat.phase == heartbeat.COMPILING:
            return self._config.compile_s
        return self._config.startup_s if self.starting else self._config.stall_s

    def has_stalled(self) -> bool:
        now = self._clock()
        # If this supervisor was itself suspended, the gap says nothing about the trainer.
        suspended = now - self._looked_at > self._config.stall_s / 2 + 5
        self._looked_at = now
        own = _stamp(self._file)
        if own != self._own_stamp or self._in_debugger():
            self._own_stamp, self._moved_at, self._untold = own, now, True
        if self._untold and now - self._told_at >= min(10, self._config.stall_s / 4):
            with contextlib.suppress(OSError):  # A stall must be noticed without the storage too.
                self._shared.touch()
            self._told_at, self._untold = now, False
        # A rank that has just moved has no need to ask the file server about the others.
        shared = self._shared_stamp if self._moved_at == now else _stamp(self._shared)
        if shared != self._shared_stamp or suspended:
            self._shared_stamp, self._moved_at = shared, now
        return now - self._moved_at > self.limit_s + STARTUP_MARGIN_S * self.starting

    def _in_debugger(self) -> bool:
        beat = heartbeat.read(self._file)
        if beat is None:
            return False
        with contextlib.suppress(OSError):
            if "TracerPid:\t0\n" not in Path(f"/proc/{beat.pid}/status").read_text():
                return True
        return beat.phase == heartbeat.DEBUGGING


def last_sign(attempt: Attempt) -> int:
    """Return a value that changes for as long as any rank moves."""
    return _stamp(attempt.path / _MOVING)


def _stamp(file: Path) -> int:
    """Return the file's modification time. It is only compared for changes, so clocks need not
    agree."""
    try:
        with file.open("rb"):  # Opening makes NFS ask the server.
            return file.stat().st_mtime_ns
    except OSError:
        return 0


def blame(reports: Mapping[int, Report], hosts: Sequence[str], limit_s: float) -> Failure:
    """Name the rank that the others wait for. `hosts` has each rank's."""
    ranks, finding = _culprits(reports, len(hosts))
    silence = f"no progress for {limit_s:g} s"
    if any(report.phase == heartbeat.COMPILING for report in reports.values()):
        cause = f"the model was not compiled in {limit_s:g} s.\n"
        return Failure(cause=cause + "Raise watchdog.compile_s, or pass train.compile=false.")
    blamed_hosts = {reports[rank].host if rank in reports else hosts[rank] for rank in ranks}
    # If several nodes stall together, the network or the storage is the likely cause.
    if len(blamed_hosts) != 1:
        phases = sorted({report.phase for report in reports.values()})
        waiting = all(report.waiting_in for report in reports.values())
        connecting = any("connecting" in phase for phase in phases)
        suspect = "the network between the nodes" if waiting or connecting else "the storage"
        cause = f"{silence} on any rank ({'; '.join(phases)}). Check {suspect}."
        return Failure(cause=cause, transient=True)
    also = f" So did ranks {', '.join(map(str, ranks[1:]))}." if ranks[1:] else ""
    cause = f"{silence}: it {finding}, and held up the others.{also}"
    (host,) = blamed_hosts
    return Failure(cause=cause, rank=ranks[0], host=host, transient=True, blames_host=True)


def _culprits(reports: Mapping[int, Report], world_size: int) -> tuple[list[int], str]:
    if silent := [rank for rank in range(world_size) if rank not in reports]:
        return silent, "did not answer at all"
    if frozen := sorted(rank for rank, report in reports.items() if report.frozen):
        return frozen, f"froze ({reports[frozen[0]].phase})"

    groups: dict[str | None, list[int]] = defaultdict(list)
    for rank in range(world_size):
        groups[reports[rank].waiting_in].append(rank)
    if len(groups) == 1:
        fewest = min(report.beats for report in reports.values())
        behind = [rank for rank in range(world_size) if reports[rank].beats == fewest == 0]
        return (behind if len(behind) < world_size else []), "never started"
    if stuck := groups.get(None):
        return stuck, f"got stuck outside any collective ({reports[stuck[0]].phase})"
    # The ranks wait in different collectives. The smallest group has skipped one. In a tie, it is
    # the group that is further ahead.
    odd = min(groups.values(), key=lambda ranks: (len(ranks), -reports[ranks[0]].beats))
    others = next(name for name, ranks in groups.items() if ranks is not odd)
    return odd, f"skipped a collective ({others}) for another ({reports[odd[0]].waiting_in})"
