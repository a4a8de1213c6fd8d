"""Collecting each rank's Python stack. Requests and answers are files in the run folder."""

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from hpc.process import heartbeat
from hpc.process.polling import wait_until
from hpc.storage import files
from hpc.storage.runfolder import Attempt

ANSWER_S = 3.0


@dataclass(frozen=True, kw_only=True)
class Report:
    rank: int
    host: str
    phase: str = "running its own program"
    beats: int = 0
    frozen: bool = False
    stack: str = ""
    waiting_in: str | None = None
    """The oldest collective that it has begun and that has not ended."""


def poll_interval_s(world_size: int) -> float:
    """Return how often a supervisor polls the run folder. It is rarer in large jobs, to spare the
    file server."""
    return max(1, world_size / 32)


def ask(
    attempt: Attempt, name: str, world_size: int, meanwhile: Callable[[], None] = lambda: None
) -> dict[int, Report]:
    """Return the reports of the ranks that answer in time."""
    folder = attempt.path / "stacks" / name
    for each in (folder.parent, folder):
        each.mkdir(exist_ok=True)

    def all_have_answered() -> bool:
        meanwhile()
        return len(list(folder.glob("rank-*.json"))) == world_size

    wait_until(all_have_answered, 2 * (poll_interval_s(world_size) + ANSWER_S), every_s=0.2)
    return answers(folder)


def answers(folder: Path) -> dict[int, Report]:
    reports = (
        files.to_dataclass(Report, files.read_json(file)) for file in folder.glob("rank-*.json")
    )
    return {report.rank: report for report in reports}


def answer_requests(attempt: Attempt, rank: int, host: str, heartbeat_file: Path) -> None:
    for folder in attempt.path.glob("stacks/*"):
        answered = heartbeat_file.with_name(f"answered-{folder.name}")  # on this node's own disk
        if not answered.exists():
            report = _inspect(rank, host, heartbeat_file, folder)
            files.write_json(folder / f"rank-{rank}.json", asdict(report), durable=False)
            answered.touch()


def _inspect(rank: int, host: str, heartbeat_file: Path, out: Path) -> Report:
    beat = heartbeat.read(heartbeat_file)
    if beat is None:
        if heartbeat_file.exists():
            return Report(rank=rank, host=host)
        return Report(rank=rank, host=host, phase="without a heartbeat so far")

    stack_file = heartbeat_file.with_name(heartbeat.STACK_FILE)
    collectives_file = heartbeat_file.with_name(heartbeat.COLLECTIVES_FILE)
    collectives_file.unlink(missing_ok=True)
    before = stack_file.stat().st_size
    stopped = False
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        stopped = psutil.Process(beat.pid).status() == psutil.STATUS_STOPPED
        os.kill(beat.pid, signal.SIGUSR1)
    wait_until(lambda: stopped or collectives_file.exists(), ANSWER_S)

    stack = stack_file.read_bytes()[before:].decode(errors="replace")
    collectives = files.read_json(collectives_file) or {}
    if collectives:
        files.write_json(
            out / f"flight-recorder-{rank}.json", collectives["recorder"], durable=False
        )
    return Report(
        rank=rank,
        host=host,
        phase=beat.phase,
        beats=beat.count,
        frozen=not stack,
        stack=stack,
        waiting_in=collectives.get("waiting_in"),
    )
