"""`hpc status`: how one run is doing, or a list of runs."""

import argparse
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from hpc.commands import status_table
from hpc.errors import DONE, FAILED, InputError
from hpc.process.polling import wait_until
from hpc.settings import recipe
from hpc.state import (
    best,
    comparing,
    follow,
    lifecycle,
    live_status,
    metric_names,
    overview,
    scores,
)
from hpc.storage import tracking
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import stacks

_ROW_KEYS = ("settings", "loss", "basis", "gpu_hours", "size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", type=Path, nargs="?", help="a run folder, or a folder of them (runs/)"
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--json", action="store_true", help="print status.json's fields and ranks")
    group.add_argument("--follow", action="store_true", help="follow it, and exit with its result")
    group.add_argument("--stacks", action="store_true", help="show each rank's Python stack")
    parser.add_argument("--against", metavar="NAME", help="the run or baseline to compare with")
    parser.add_argument("--metric", help="the score to compare by, such as knn_top1")
    status_table.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    path: Path = args.run or lifecycle.RUNS
    if not (path / "status.json").exists() and not args.stacks:
        folders = list(overview.runs_in(path))
        if folders or args.run is None:
            return _follow_all(path, folders, args) if args.follow else _list(path, folders, args)

    folder = RunFolder.existing(path)
    if args.follow:
        return follow.follow(folder, relay_all=not recipe.load(str(path)).runs_own_code)
    if args.against:
        raise InputError("--against is for a folder of runs. One run is compared with its step 0.")
    status, table = live_status.current(folder), comparing.of_run(folder, args.metric)
    if args.json:
        print(json.dumps(_record(folder, status, table), indent=2))
    elif args.stacks:
        _show_stacks(folder, status)
    else:
        _show(folder, status)
        _show_table(table)
    return DONE


def _record(
    folder: RunFolder, status: Status, table: comparing.Table | None, name: str = ""
) -> dict[str, object]:
    return asdict(status) | {
        "dir": str(folder.path),
        "ranks": live_status.ranks(folder, status),
        "best_step": (chosen := folder.best()) and chosen.step,
        "compared": table.as_json(name) if table else [],
    }


def _show_table(table: comparing.Table | None) -> None:
    if table:
        print("", *table.lines(), sep="\n")


def _list(top: Path, folders: list[RunFolder], args: argparse.Namespace) -> int:
    rows = status_table.selected(overview.rows(top, folders, overview.statuses(folders)), args)
    runs = {row.name: row.folder for row in rows if row.folder}
    table = comparing.of_runs(runs, scores.baselines(top), args.against, args.metric)
    if args.json:
        records = [
            _record(row.folder, row.status, table, row.name)
            | {key: getattr(row, key) for key in _ROW_KEYS}
            | {"score": row.score and {k: x for k, x in row.score.items() if k != "resamples"}}
            for row in rows
            if row.folder and row.status
        ]
        print("[\n" + ",\n".join(map(json.dumps, records)) + "\n]")
    elif rows:
        print("\n".join(status_table.lines(rows)))
        _show_table(table)
    elif folders:
        print(f"None of the {len(folders):,} runs in {top} is of that state and time.")
    else:
        print(f"There are no runs in {lifecycle.RUNS}/. Name a run folder to see one elsewhere.")
    return DONE


def _follow_all(top: Path, folders: list[RunFolder], args: argparse.Namespace) -> int:
    """Say when a run's state changes, and show the table once all have ended."""
    said: dict[RunFolder, str] = {}
    while True:
        written = [folder.status().state for folder in folders]
        now = overview.statuses(folders)
        for folder, status in zip(folders, now, strict=True):
            if said.get(folder) != status.state:
                said[folder] = status.state
                print(f"{os.path.relpath(folder.path, top)} is {status.state}.", flush=True)
        # A run that has just stopped may be about to be requeued.
        waiting = [f for f, own in zip(folders, now, strict=True) if not own.is_final]
        if not any(said[each] != "stopped" or live_status.read(each)[1] for each in waiting):
            break
        has_changed = partial(_has_changed, folders, written)
        wait_until(has_changed, live_status.ASK_SLURM_S, every_s=1 + len(folders) / 100)
    _list(top, folders, args)
    results = {status.exit_status or DONE for status in now}
    return FAILED if FAILED in results else max(results, default=DONE)


def _has_changed(folders: list[RunFolder], states: Sequence[str]) -> bool:
    return [folder.status().state for folder in folders] != states


def _show(folder: RunFolder, status: Status) -> None:
    pace = live_status.pace(folder, status)
    ranks = live_status.ranks(folder, status)
    hosts = ", ".join(dict.fromkeys(rank["host"] for rank in ranks))
    latest = {scores.basis(score): score for score in scores.of_run(folder)}
    hours = overview.gpu_hours(status)
    rows = {
        "run": folder.path,
        "state": status.state,
        "reason": status.reason,
        "step": status_table.progress(status),
        "pace": pace and status.state == "running" and follow.describe(pace),
        "loss": pace and status.state != "running" and f"{pace.loss:.4f}",
        "scores": "\n".join(map(_score_in_words, latest.values())),
        "best": best.in_words(folder),
        "trackers": status.is_final and tracking.in_words(folder, tracking.behind(folder)),
        "job": status.job_id,
        "ranks": ranks and f"{len(ranks)} on {hosts}",
        "cost": f"{hours or 0:.2f} GPU hours, " * (hours is not None)
        + overview.in_units(overview.size_of(folder)),
        "restarts": str(status.restarts),
        "logs": folder.attempt(status.attempt).path if status.launch else folder.logs,
    }
    for name, value in rows.items():
        if value:
            print(f"{name:9} {value}".replace("\n", "\n" + " " * 10))
    if status.state == "stopped":
        print(lifecycle.how_to_go_on(folder))


def _score_in_words(score: scores.Score) -> str:
    values = ", ".join(map(" ".join, metric_names.headline_scores(score).items()))
    values = f"{score['set']}: {values}" if score["set"] else values
    left_out = scores.left_out_in_words(score)
    return f"{values} at step {score['step']}, {scores.basis_in_words(score)}{left_out}"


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
