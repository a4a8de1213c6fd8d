"""Test and time the GPU path in four parts, each of which ends within 8 minutes.

This file needs only the standard library, so that it starts on a machine that has nothing but
torch, torchvision and OpenCV. benchmarks/gpu_steps.py does the work.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACK = ROOT / ".gpu-pack"
PACKED = [
    "braceexpand", "jinja2", "omegaconf", "psutil", "pytest", "pyyaml", "rich",
    "submitit>=1.5.4,<1.6",
]  # fmt: skip

COMPILED = ["pydantic", "cykooz-resizer>=4; platform_machine != 'aarch64'"]
PYDANTIC = PACK / "with-pydantic"
"""It has the compiled packages, and comes before the machine's, whose typing_extensions may be too
old for pydantic."""

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
"""A wheel is compiled for one Python, and the other machine may have any of these."""

PARTS = {
    1: ["main_job"],
    2: [
        "speed ours compiled bf16",
        "speed plain compiled bf16",
        "vit_large compiled",
        "speed ours eager bf16",
        "vit_large eager",
        "speed ours eager fp16",
        "speed ours compiled fp16",
        "speed plain eager fp16",
        "speed lightly compiled bf16",
        "loaders",
    ],
    3: [
        "tests test_gpu.py",
        "tests pipelines/test_loader.py pipelines/rendering/test_foveation.py",
    ],
    4: ["cifar"],
}
"""Each part's steps, the most valuable first. Each step names a function in gpu_steps.py."""

STOPPING_S = 25
UNFINISHED = 75


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for parts 1, 2 and 4")
    parser.add_argument("--pack", action="store_true", help=f"only fill {PACK.name}, with pip")
    parser.add_argument("--part", type=int, choices=PARTS, action="append", help="default: all")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as a folder or an archive")
    parser.add_argument("--photos", type=Path, help="JPEG files to use in place of made-up ones")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--folder", type=Path, help="for results and logs (runs/check-DEVICE)")
    parser.add_argument("--minutes", type=float, default=7.5, help="for each part (7.5)")
    parser.add_argument("--again", action="store_true", help="repeat the steps that have passed")
    args = parser.parse_intermixed_args()
    for given in filter(None, (args.cifar, args.photos)):
        if not given.exists():
            parser.error(f"{given} does not exist")
    if 4 in (args.part or []) and not args.cifar:
        parser.error("part 4 needs --cifar")
    args.folder = (args.folder or ROOT / f"runs/check-{args.device}").resolve()
    return args


def pack() -> int:
    shutil.rmtree(PACK, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-compile"]
    for version in PYTHONS:
        with tempfile.TemporaryDirectory() as folder:
            wheels = [f"--python-version={version}", "--only-binary=:all:", *COMPILED]
            if status := subprocess.run([*pip, f"--target={folder}", *wheels]).returncode:
                return status
            # Each Python's compiled file has its own name, so one folder holds them all.
            shutil.copytree(folder, PYDANTIC, dirs_exist_ok=True)
    return subprocess.run([*pip, f"--target={PACK}", *PACKED]).returncode


def python_with_pack(folder: Path) -> Path:
    """Return a Python that imports this checkout, the machine's packages, and then the pack.

    PYTHONPATH would not do, because the tests and each run's snapshot replace it.
    """
    venv.create(folder, clear=True, symlinks=True)
    places = [str(ROOT), str(PYDANTIC), *filter(None, sys.path), str(PACK)]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    lines = (f"import site; site.addsitedir({place!r})\n" for place in places)
    (packages / "places.pth").write_text("".join(lines))
    return folder / "bin/python"


def run_until(deadline: float, command: list[str], log: Path) -> int:
    """Return the exit status. At the deadline, a run that is training saves before it ends."""
    with log.open("w") as output:
        step = subprocess.Popen(
            command, cwd=log.parent, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return step.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return UNFINISHED
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(step.pid, signal.SIGTERM)
            for _ in range(10 * STOPPING_S):
                time.sleep(0.1)
                step.poll()
                os.killpg(step.pid, 0)  # This raises once all of its processes have ended.
            os.killpg(step.pid, signal.SIGKILL)


def run_part(number: int, python: Path, args: argparse.Namespace) -> list[int]:
    """Print each step's result as it comes, and return the steps' exit statuses."""
    deadline, statuses = time.monotonic() + 60 * args.minutes, []
    given = {"photos": args.photos, "cifar": args.cifar if number == 4 else None}
    options = {name: str(path.resolve()) for name, path in given.items() if path}
    options |= {"device": args.device, "overrides": args.overrides if number != 3 else []}
    for step in PARTS[number]:
        name = "-".join([str(number), *step.replace("/", " ").split()])
        result, log = args.folder / f"{name}.json", args.folder / f"{name}.log"
        print(f"\nPart {number}: {step}", flush=True)
        if args.again or not result.exists() or json.loads(result.read_text())["given"] != options:
            result.unlink(missing_ok=True)
            words = ["-um", "benchmarks.gpu_steps", result, json.dumps(options), *step.split()]
            statuses.append(run_until(deadline, [python, *words], log))
        if result.exists():
            lines = json.loads(result.read_text())["lines"]
        elif statuses[-1] == UNFINISHED:
            print(f"  Time is up. The same command goes on from here. The log is {log}.")
            break
        else:
            lines = [*log.read_text(errors="replace").splitlines()[-30:], f"FAILED. See {log}."]
        print(*(f"  {line}" for line in lines), sep="\n", flush=True)
    return statuses


def main() -> int:
    args = parse()
    if args.pack:
        return pack()
    python = python_with_pack(args.folder / "venv")
    if subprocess.run([python, "-m", "benchmarks.machine", args.device]).returncode:
        return 1
    statuses = set()
    for number in args.part or PARTS:
        if number == 4 and not args.cifar:
            print("\nPart 4 is left out, because it needs --cifar.")
        else:
            statuses.update(run_part(number, python, args))
    return 1 if statuses - {0, UNFINISHED} else max(statuses, default=0)


if __name__ == "__main__":
    sys.exit(main())
