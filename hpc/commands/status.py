"""`hpc status`: how one run is doing, or a list of runs."""

import argparse
import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from hpc.errors import DONE, InputError
from hpc.settings import recipe
from hpc.state import follow, lifecycle, live_status
from hpc.storage import files
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import stacks

SCORES = live_status.ACCURACIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", type=Path, nargs="?", help="a run folder, or a folder of them (runs/)"
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--json", action="store_true", help="print status.json's fields and ranks")
    group.add_argument("--follow", action="store_true", help="follow it, and exit with its result")
    group.add_argument("--stacks", action="store_true", help="show each rank's Python stack")


def main(args: argparse.Namespace) -> int:
    path: Path = args.run or lifecycle.RUNS
    if not (path / "status.json").exists() and not (args.follow or args.stacks):
        found = list(_status_files(path, depth=2))
        if found or args.run is None:
            found.sort(key=lambda file: file.stat().st_mtime)
            _list([RunFolder(file.parent.absolute()) for file in found], as_json=args.json)
            return DONE

    folder = RunFolder.existing(path)
    if args.follow:
        return follow.follow(folder, relay_all=not recipe.load(str(path)).runs_own_code)
    status = live_status.current(folder)
    if args.json:
        print(json.dumps(_record(folder, status), indent=2))
    elif args.stacks:
        _show_stacks(folder, status)
    else:
        _show(folder, status)
    return DONE


def _status_files(folder: Path, depth: int) -> Iterator[Path]:
    """Another user's folder may be closed, wholly or in part."""
    with contextlib.suppress(OSError):
        for inside in sorted(folder.iterdir()):
            if os.path.isfile(inside / "status.json"):  # noqa: PTH113
                yield inside / "status.json"
            elif depth > 1:
                yield from _status_files(inside, depth - 1)


def _record(folder: RunFolder, status: Status) -> dict[str, object]:
    return asdict(status) | {"dir": str(folder.path), "ranks": live_status.ranks(folder, status)}


def _list(folders: list[RunFolder], *, as_json: bool) -> None:
    runs = [(folder, _status_or_why_not(folder)) for folder in folders]
    if as_json:
        print(json.dumps([_record(*run) for run in runs], indent=2))
        return
    if not runs:
        print(f"There are no runs in {lifecycle.RUNS}/. Name a run folder to see one elsewhere.")
        return
    rows = [("RUN", "STATE", "STEP", "JOB", "REASON")] + [
        (
            os.path.relpath(folder.path),
            status.state,
            _progress(status),
            status.job_id or "-",
            (status.reason or "").partition("\n")[0],
        )
        for folder, status in runs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _status_or_why_not(folder: RunFolder) -> Status:
    try:
        return live_status.current(folder)
    except InputError as error:
        return Status(state="failed", reason=str(error))
    except OSError as error:
        with contextlib.suppress(OSError):
            return replace(folder.status(), reason=f"as last written: {error.strerror}")
        return Status(state="failed", reason=f"its status can't be read: {error.strerror}")


def _progress(status: Status) -> str:
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)


def _show(folder: RunFolder, status: Status) -> None:
    pace = live_status.pace(folder, status)
    ranks = live_status.ranks(folder, status)
    hosts = ", ".join(dict.fromkeys(rank["host"] for rank in ranks))
    scores = files.read_json(folder.scores) or {}
    scored = ", ".join(map(" ".join, live_status.headline_scores(scores).items()))
    rows = {
        "run": folder.path,
        "state": status.state,
        "reason": status.reason,
        "step": _progress(status),
        "pace": pace and status.state == "running" and follow.describe(pace),
        "loss": pace and status.state != "running" and f"{pace.loss:.4f}",
        "scores": scored and f"{scored} at step {scores['step']}",
        "job": status.job_id,
        "ranks": ranks and f"{len(ranks)} on {hosts}",
        "restarts": str(status.restarts),
        "logs": folder.attempt(status.attempt).path if status.launch else folder.logs,
    }
    for name, value in rows.items():
        if value:
            print(f"{name:9} {value}".replace("\n", "\n" + " " * 10))
    if status.state == "stopped":
        print(lifecycle.how_to_go_on(folder))


def _show_stacks(folder: RunFolder, status: Status) -> None:
    """Print a running job's stacks. For any other run, print those of its last stall."""
    ranks = live_status.ranks(folder, status)
    if status.state == "running":
        attempt = folder.attempt(status.attempt)
        size = len(ranks) or len(list(attempt.path.glob("rank-*.log")))
        if status.master is None:
            raise InputError(f"{folder.path} has no supervisors to ask: it runs under hpc train.")
        reports = stacks.ask(attempt, f"asked-{time.time_ns()}", size)
    elif stalls := sorted(folder.logs.glob("attempt-*/stacks/stall")):
        print(f"From {stalls[-1]}:\n")
        reports = stacks.answers(stalls[-1])
        size = max([len(ranks), *(rank + 1 for rank in reports)])
    else:
        raise InputError(f"{folder.path} is {status.state}, so it has no stacks to show.")

    for rank in range(size):
        if report := reports.get(rank):
            waiting = f", waiting in {report.waiting_in}" if report.waiting_in else ""
            print(f"rank {rank} on {report.host}: {report.phase}{waiting}")
            print(report.stack or ("frozen\n" if report.frozen else "no stack\n"))
        else:
            print(f"rank {rank}: no answer\n")
