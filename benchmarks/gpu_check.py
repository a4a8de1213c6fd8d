"""Run the GPU tests and the benchmarks, and end in tables for docs/performance.md.

python -m benchmarks.gpu_check
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import images
from benchmarks.measuring import heading, row
from tests.driver import ROOT, command

TESTS = ["test_gpu.py", "pipelines/test_loader.py", "pipelines/test_foveation.py"]
"""The files with GPU tests. The others need more packages even to be collected."""

IMAGES_A_GPU, BYTES_AN_IMAGE = 256, 200e6
"""For ResNet-50: the most, and a bound on the memory that one takes in 16 bits."""


def run_tests(report: Path) -> dict[str, Counter[str]]:
    """Return each test's outcomes, over all its cases."""
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", f"--junit-xml={report}"]
    subprocess.run([*pytest, *(ROOT / "tests" / name for name in TESTS)])
    outcomes: dict[str, Counter[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.attrib["name"].partition("[")[0].removeprefix("test_").replace("_", " ")
        outcome = "passed" if len(case) == 0 else "FAILED"
        if (skipped := case.find("skipped")) is not None:
            outcome = f"skipped ({skipped.attrib['message'].partition(':')[0]})"
        outcomes.setdefault(name, Counter())[outcome] += 1
    return outcomes


def main(scratch: Path) -> int:
    if not torch.cuda.is_available():
        sys.exit(
            "error: torch finds no GPU here. On a cluster: srun --gpus-per-node=2 make gpu-check"
        )
    gpu, count = torch.cuda.get_device_properties(0), torch.cuda.device_count()
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    backend = "dali" if has_dali else "torchvision"
    outcomes = run_tests(scratch / "tests.xml")

    batch = count * min(IMAGES_A_GPU, int(gpu.total_memory / BYTES_AN_IMAGE / 16) * 8)
    words = [f"data.path={images.jpegs(scratch / 'images', 20_000)}", f"train.batch_size={batch}"]
    words += [f"data.backend={backend}", "log.trackers=[]", "cluster.launcher=local"]
    bench = command("bench", "simclr-imagenet.yaml", *words, "--json")
    peers = [sys.executable, "-m", "benchmarks.peers", "--rounds=1", f"--backend={backend}"]
    timed, compared = (
        subprocess.run(line, cwd=folder, stdout=subprocess.PIPE, text=True)
        for line, folder in ((bench, scratch), (peers, ROOT))
    )

    heading(f"{count} x {gpu.name}, torch {torch.__version__}, views by {backend}", "result")
    for name, found in outcomes.items():
        row(name, ", ".join(f"{number} {outcome}" for outcome, number in found.items()))
    for part in ("loader", "model", "step"):
        rate = timed.returncode == 0 and json.loads(timed.stdout)[f"{part}_images_per_s"]
        row(f"ResNet-50, batch {batch}: {part}", f"{rate:,.0f} images/s" if rate else "FAILED")
    print(compared.stdout)
    failed = not outcomes or any(found["FAILED"] for found in outcomes.values())
    return int(bool(failed or timed.returncode or compared.returncode))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
