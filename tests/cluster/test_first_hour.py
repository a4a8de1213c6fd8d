"""From an install to a result, as a new user goes."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.driver import EXACT, ROOT, clothes_folder, coco_of, hpc, metrics, run, status

pytestmark = pytest.mark.cluster


def light_install():
    """Follow docs/guides/install.md, from a wheel. Return the Python that has it."""
    run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT])
    (wheel,) = Path().glob("*.whl")
    run([sys.executable, "-m", "venv", "--without-pip", "light"])
    python = Path("light/bin/python").absolute()
    section = (ROOT / "docs/guides/install.md").read_text().partition("## Light")[2]
    for line in re.findall(r"(?m)^pip (install .*)", section):
        words = shlex.split(line.replace("SOURCE", wheel.name))
        run([sys.executable, "-m", "pip", "--python", python, *words])
    assert "No module named 'torch'" in run([python, "-c", "import torch"], expect=1)
    return python


def split_clothes(train, train_count, val, val_count):
    """Write two folders of images that have none in common."""
    for file in list(clothes_folder(train, train_count + val_count).glob("*/*")):
        if int(file.stem) >= train_count:
            os.renames(file, Path(val, file.parent.name, file.name))


def test_a_light_install_from_a_wheel_packs_trains_scores_and_embeds_in_jobs(
    cluster, image, monkeypatch
):
    python, top = light_install(), Path('my, 100% "caf\xe9" set\'s')

    def light(*words):
        return run([python, "-m", "hpc", *words])

    listed = light("copy").split()
    assert {"simclr.yaml", "one-node.sbatch", "example-efa.yaml", "simclr.def"} <= set(listed)
    light("copy", "simclr.def")
    assert " tifffile timm transformers " in Path("simclr.def").read_text()
    assert len(list(Path("light").rglob("pipelines/demo/*.gz"))) == 4

    for words, expect in (("export --help", 1), ("submit simclr.yaml", 2)):
        output = run([python, "-m", "hpc", *words.split()], expect=expect)
        assert ("needs the package" in output, "Traceback" in output) == (True, False)

    split_clothes(top / "photos", 61, top / "others", 31)
    job = [f"container.image={image}", "train.device=cpu"]
    assert "61 images in 1 shards" in light(
        "pack", top / "photos", top / "shards", job[0], "--submit", "--wait"
    )
    words = [f"data.path={top}/shards", "train.batch_size=16", "data.stage_dir=$DISK/stage"]
    words += ["cluster.nodes=2", "cluster.setup=export DISK=$PWD/disk", "run.dir=run"]
    words += [f"eval.sets.own.path={top}/photos", f"eval.sets.own.val_path={top}/others"]
    words += ["eval.enabled=true", "eval.best=own/knn_top1"]
    light("submit", *EXACT, *job, *words, "--wait")
    assert "own/knn_top1" in light("status", "run")
    assert len(list(Path("disk/stage").glob("simclr-hpc-*"))) == 1

    monkeypatch.setenv("PHOTOS", str(top / "others"))  # The container does not get this variable.
    light("evaluate", "run", "data.val_path=$PHOTOS", "--out=both.json", "--submit", "--wait")
    found = json.loads(Path("both.json").read_text())
    assert found["images"] == found["own/images"] == 31
    light("embed", "run", top / "photos", "--step=best", "--out=x.npz", "--submit", "--wait")
    assert np.load("x.npz")["features"].shape == (61, 64)
    assert "2 x the CPU, views by opencv" in light("bench", "run", "--seconds=0.1", "--submit")
    assert (status("run")["state"], status("run")["step"]) == ("completed", 10)


@pytest.mark.long
def test_foveated_simclr_learns_to_pair_fixations_of_real_images_in_coco_format(cluster, image):
    split_clothes("clothes", 256, "others", 128)
    coco_of("clothes", "coco"), coco_of("others", "coco", "val2017")
    Path("lighter.yaml").write_text("""
        extends: foveated-coco.yaml
        data: {path: coco, val_path: coco/val2017}
        views: {fixations: 3, windows: [120, 60, 30]}
        model: {backbone: convnet, head_width: 128, head_norm: true}
        train: {batch_size: 32, steps: 150, temperature: 0.2, device: cpu}
        optim: {name: adamw, lr: 0.003, lr_scaling: none, warmup_epochs: 1}
        log: {every_steps: 1}
    """)
    where = ["cluster.nodes=2", f"container.image={image}", "run.dir=run"]
    hpc("submit", "lighter.yaml", *where, "--wait")
    found = [line["contrastive_top1"] for line in metrics("run") if "loss" in line]
    assert np.mean(found[:3]) < 3 / 63 < 8 / 63 < np.mean(found[-20:])  # Chance is 1 in 63.
    assert metrics("run")[-1]["linear_top1"] > 0.5
    assert "Nearest neighbours" in Path("run/report.html").read_text()


def test_a_mistake_that_every_task_meets_is_printed_once(cluster):
    srun = ["srun", "--kill-on-bad-exit", "--nodes=2", "--ntasks-per-node=2", sys.executable]
    # srun's own status is left aside: it is 143 if it ends a task while Python starts or exits.
    failing = ["sh", "-c", '! "$@"', "sh"]
    output = run([*failing, *srun, "-m", "hpc", "run", "simclr.yaml", "train.epoch=3"])
    assert re.search(r"tasks? 0\S*: Exited with exit code 2", output)
    assert output.count("is not a recipe key") == 1
