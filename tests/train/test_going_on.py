"""After a run: training longer, handing it over, and baselines that need no training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from hpc import load_encoder
from tests import forked
from tests.driver import (
    EXACT,
    STOP_AT_FOUR,
    blocks,
    clothes_folder,
    hpc,
    losses,
    metrics,
    photo,
    photo_folder,
)
from train.learning import optim

WORDS = [*EXACT, "train.device=cpu", "train.batch_size=8", "log.trackers=[]"]


def test_a_longer_run_says_so_and_its_rate_makes_no_jump_even_across_a_stop():
    forked.hpc("train", *WORDS, "optim.warmup_epochs=0.0064", "train.steps=20", "run.dir=run")
    longer = ["run", "train.steps=120", "--force"]
    assert "will move smoothly" in hpc("submit", *longer, "--dry-run")
    stop = STOP_AT_FOUR.replace("== 4", "== 23")
    assert "over 10 steps" in forked.hpc("train", *longer, prelude=stop, expect=75)
    forked.hpc("train", "run")
    rates = [line["lr"] for line in metrics("run")]
    assert rates[20] == rates[19]
    assert np.diff(rates[19:]).max() < np.diff(rates[:4]).max()
    plain = [
        optim.learning_rate(n, peak=0.005, warmup_steps=4, total_steps=120) for n in range(120)
    ]
    assert rates[30:] == pytest.approx(plain[30:])


@pytest.mark.parametrize("path", ["photos", "list.txt", "set.npz"])
def test_a_copy_goes_on_with_the_same_images_elsewhere_and_with_no_others(path):
    files = sorted(photo_folder("theirs/photos", 16).absolute().iterdir())
    Path("theirs/list.txt").write_text("\n".join(map(str, files)))
    np.savez("theirs/set.npz", [photo(seed, 9, 9) for seed in range(16)])
    words = ["train", *WORDS, f"data.path=theirs/{path}"]
    forked.hpc(*words, "run.dir=whole")
    forked.hpc(*words, "run.dir=theirs/run", prelude=STOP_AT_FOUR, expect=75)
    shutil.copytree("theirs", "other")
    Path("theirs").rename("mine")
    Path("other/list.txt").write_text("\n".join(f"photos/{file.name}" for file in files))
    photo(99, 9, 9).save("other/photos/000.jpg")
    np.savez("other/set.npz", np.zeros((16, 9, 9, 3), "u1"))
    assert "data.path was" in forked.hpc("train", "other/run", f"data.path=other/{path}", expect=2)
    Path("mine/list.txt").write_text(Path("mine/list.txt").read_text().replace("theirs/", "mine/"))
    if path == "photos":
        assert "is not here. If the images have moved" in forked.hpc("report", "mine/run")
        photo_folder("mine/photos/later", 3)
    assert "warning" not in forked.hpc("train", "mine/run", f"data.path=mine/{path}")
    assert losses("mine/run") == losses("whole")


def test_a_sweep_an_export_and_a_recipe_are_scored_as_their_runs_are():
    clothes_folder("train", 40, first=20), clothes_folder("val", 20)
    data = ["data.path=train", "data.val_path=val", "train.device=cpu"]
    small = ["train.steps=3", "train.batch_size=8", "eval.bank_size=30", "log.report=false"]
    for seed in (0, 1):
        forked.hpc(
            "train", "simclr.yaml", *data, *small, f"run.seed={seed}", f"run.dir=sweep/{seed}"
        )
    forked.hpc("evaluate", "sweep", ranks=2)
    for seed in (0, 1):
        kept = [
            json.loads(file.read_text()) for file in sorted(Path(f"sweep/{seed}/scores").iterdir())
        ]
        assert [(each["step"], each["bank_images"]) for each in kept] == [(0, 30), (3, 30), (3, 40)]

    forked.hpc("export", "sweep/1", "--out=encoder.pt")
    forked.hpc("evaluate", "encoder.pt", *data, "--out=export.json")
    forked.hpc(
        "evaluate", "simclr.yaml", *data, "run.seed=1", "eval.bank_size=30", "--out=first.json"
    )
    for name, expected in (("export.json", kept[2]), ("first.json", kept[0])):
        found = json.loads(Path(name).read_text())
        assert found["linear_loss"] == pytest.approx(expected["linear_loss"])
        assert found["measured_on"] == expected["measured_on"]

    names = {}
    for code in blocks("guides/results.md", "python"):
        exec(code if "def " in code else "", names)
    photo(0, 75, 51).save("one.png")
    forked.hpc("embed", "encoder.pt", "one.png", "--out=one.npz")
    by_the_docs = load_encoder("sweep/1")[0](torch.tensor(names["prepare"]("one.png"))[None])
    np.testing.assert_allclose(by_the_docs.detach(), np.load("one.npz")["features"], atol=2e-3)
    shutil.copy(next(Path("val").glob("*/7.jpg")), "val/twin.jpg")
    forked.hpc("embed", "sweep/1", "val", "--out=features.npz")
    assert names["nearest"]("twin.jpg")[0][0].endswith("/7.jpg")


def test_a_run_goes_on_with_its_own_array_when_the_store_has_gained_a_likelier_one():
    own, likelier = np.random.default_rng(0).integers(0, 256, (2, 16, 9, 9, 3), "u1")
    np.savez("set.npz", scans=own)
    words = ["train", *WORDS, "data.path=set.npz"]
    forked.hpc(*words, "run.dir=whole")
    forked.hpc(*words, "run.dir=run", prelude=STOP_AT_FOUR, expect=75)
    np.savez("set.npz", scans=own, images=likelier)
    forked.hpc("train", "run")
    assert losses("run") == losses("whole")
