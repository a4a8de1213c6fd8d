import argparse
import contextlib
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import chaos, images
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.subject import BRAKE, RANKS, STALL_S, Lost, Subject
from hpc.storage import files
from train.checkpoints import loading

METHODS = ("simclr.yaml", "byol.yaml")
SETTINGS = [
    "train.device=cpu", "train.batch_size=8", "eval.enabled=false",
    "log={report: false, trackers: []}",
    "data.path=images", "views.size=8", "views.transform=brake:brake", "run.code=brake.py",
    "model={widths: [4, 8], strides: [2, 2]}", "checkpoint.every_steps=2", "cluster.max_restarts=9",
    f"watchdog={{stall_s: {STALL_S}, startup_s: 40}}",
]  # fmt: skip
TWO_AT_ONCE, WHILE_RESTARTING = 0.15, 0.6


class Blow(NamedTuple):
    kinds: list[str]
    moment: str
    seed: int


def planned(seed: int, count: int, *, on_slurm: bool) -> Iterator[Blow]:
    """A fault that ends an attempt is often followed by one in the requeue or the start."""
    dice, restarts = random.Random(seed), False
    weights = {name: each.on_slurm if on_slurm else each.locally for name, each in FAULTS.items()}

    def drawn(moment: str, but: str = "") -> str:
        # Between attempts there is no process to hit, and only one fault at a time can use Slurm.
        names = [
            n for n in FAULTS if n != but and not (FAULTS[n].ends_attempt and moment == "requeue")
        ]
        return dice.choices(names, [weights[name] for name in names])[0]

    while count > 0:
        is_early = restarts and dice.random() < WHILE_RESTARTING
        moment = dice.choice(["requeue", "start"] if is_early else ["step", "save"])
        kinds = [drawn(moment)]
        if count > 1 and dice.random() < TWO_AT_ONCE:
            kinds.append(drawn("requeue", but=kinds[0]))
        count, restarts = count - len(kinds), any(FAULTS[kind].ends_attempt for kind in kinds)
        yield Blow(kinds, moment, dice.getrandbits(32))


def wait_for_the_moment(run: Subject, moment: str, attempt: int, dice: random.Random) -> None:
    """`attempt` is the one that the last fault struck."""
    if moment == "requeue":
        has_ended = run.folder.attempt(attempt).witnesses
        run.wait(lambda: has_ended() or run.status().attempt > attempt, "the attempt's end", 0.01)
    elif moment == "start":
        run.wait(lambda: run.status().attempt > attempt, "a new attempt")
        run.wait(lambda: len(run.processes("train")) == RANKS, "the trainers")
        time.sleep(3 * dice.random())
    elif moment == "save":
        run.wait(lambda: any(run.folder.checkpoints.glob(".*.partial")), "a save", 0.0002)
    else:
        time.sleep(dice.random() / 4)


def strike(run: Subject, blow: Blow, dice: random.Random) -> None:
    with contextlib.ExitStack() as broken:
        for kind in blow.kinds:
            broken.enter_context(FAULTS[kind].strike(run, dice))
        # A fault between attempts must last until the next one begins to write.
        longer_s = 3 * (blow.moment in ("requeue", "start") or len(blow.kinds) > 1)
        time.sleep(
            max(dice.uniform(*FAULTS[kind].lasts_s) for kind in blow.kinds)
            + longer_s * dice.random()
        )


def bring_on(run: Subject, blows: list[Blow]) -> Counter[str]:
    done: Counter[str] = Counter()
    attempt, restarts = 0, False
    for number, blow in enumerate(blows, 1):
        dice = random.Random(blow.seed)
        if blow.moment in ("step", "save"):
            run.wait(lambda: run.status().attempt >= attempt + restarts, "a new attempt")  # noqa: B023
            run.wait_for_progress()
        wait_for_the_moment(run, blow.moment, attempt, dice)
        if run.is_complete():
            break
        restarts = restarts * (blow.moment == "requeue") or any(
            FAULTS[k].ends_attempt for k in blow.kinds
        )
        attempt = attempt if blow.moment == "requeue" else run.status().attempt
        print(
            f"{number:3} {' and '.join(blow.kinds)}, in a {blow.moment}, step {run.saved_step()}",
            flush=True,
        )
        strike(run, blow, dice)
        done.update([*blow.kinds, *["faults", f"in a {blow.moment}"] * len(blow.kinds)])
        done["two at once"] += len(blow.kinds) > 1
    return done


def compare(run: Subject, unbroken: Subject, steps: int) -> None:
    ours, theirs = (loading.read(each.folder, steps)["model"] for each in (run, unbroken))
    if not all(torch.equal(ours[name], theirs[name]) for name in theirs):
        raise Lost("its weights differ from the unbroken run's")
    if [line["step"] for line in files.read_lines(run.folder.metrics)] != [*range(1, steps + 1)]:
        raise Lost("it has not logged each step once")
    for log in (run.output, run.folder.job_log):
        if "Traceback" in log.read_text(errors="replace"):
            raise Lost(f"{log.name} has a traceback")


def part(scratch: Path, seed: int, count: int, shard: str, *, on_slurm: bool) -> Counter[str]:
    steps, method = (12 if on_slurm else 6) * count + 130, METHODS[seed % len(METHODS)]
    words = [method, *SETTINGS, f"train.steps={steps}", f"train.shard={shard}"]
    images.jpegs(scratch / "images", 99, 16, 16, classes=3)
    (scratch / "brake.py").write_text(BRAKE)
    (scratch / "braked").touch()
    with contextlib.ExitStack() as runs:
        runs.callback((run := Subject(scratch, "run", words, on_slurm=on_slurm)).remove)
        runs.callback(lambda: shutil.copytree(run.folder.logs, scratch / "logs"))
        done = bring_on(run, list(planned(seed, count, on_slurm=on_slurm)))
        (scratch / "braked").unlink()
        run.wait(run.is_complete, "the end")
        run.launcher.wait(120)
        runs.callback((unbroken := Subject(scratch, "unbroken", words, on_slurm=False)).remove)
        unbroken.launcher.wait()
        compare(run, unbroken, steps)
        done.update({"restarts": run.status().restarts, method: done["faults"]})
    kinds = {"on Slurm": on_slurm, "sharded": shard != "false"}
    return done + Counter({kind: done["faults"] * is_so for kind, is_so in kinds.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=chaos.__doc__)
    parser.add_argument("--on", choices=("local", "slurm"), default="local")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", choices=("false", "node", "all"), default="false")
    parser.add_argument("--tally", type=Path, help="a file in which the parts add up")
    args = parser.parse_args()
    (scratch := Path(tempfile.mkdtemp(prefix="chaos-"))).chmod(0o777)
    began = time.monotonic()
    try:
        done = part(scratch, args.seed, args.faults, args.shard, on_slurm=args.on == "slurm")
    except Lost as lost:
        sys.exit(f"The run is lost: {lost}\nIts logs are in {scratch}.")
    shutil.rmtree(scratch)
    minutes = (time.monotonic() - began) / 60
    print(f"The weights are bit-identical, after {minutes:.0f} minutes and {dict(done)}")
    if args.tally:
        with args.tally.open("a") as file:
            print(
                json.dumps(
                    {"part": f"{args.on} {args.faults} {args.seed} {args.shard}", "counts": done}
                ),
                file=file,
            )
        parts = {line["part"]: Counter(line["counts"]) for line in files.read_lines(args.tally)}
        print(f"In all {len(parts)} parts: {dict(sum(parts.values(), Counter()))}")


if __name__ == "__main__":
    main()
