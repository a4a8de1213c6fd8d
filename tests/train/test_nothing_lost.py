"""No command destroys weights, a recipe or a file that could not be made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hpc import cli, load_encoder
from hpc.errors import InputError
from hpc.settings import recipe
from hpc.state import lifecycle, overview, scores
from hpc.storage.runfolder import RunFolder
from tests import forked
from tests.driver import EXACT, metrics, photo, photo_folder

WORDS = ["train", *EXACT, "train.device=cpu", "train.batch_size=8", "log.trackers=[]"]
RECORD_SCHEDULES = """
from train.learning import optim
from train.methods import Teacher
def follow(self, momentum, follow=Teacher.follow):
    print(momentum, file=open("momentum", "a"))
    follow(self, momentum)
def set_rates(*given, set_rates=optim.set_rates):
    print(given[-1], file=open("decay", "a"))
    set_rates(*given)
Teacher.follow, optim.set_rates = follow, set_rates
"""


@pytest.fixture
def run(exact_run):
    return RunFolder(shutil.copytree(exact_run, Path("run").absolute()))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_longer_run_keeps_its_final_weights_with_the_recipe_that_trained_them(run):
    encoder, prepare = load_encoder("run")
    before = encoder(prepare(photo(0, 20, 20))[None])
    longer = ["train.steps=14", "checkpoint.every_steps=1", "views.size=16", "views.mean=0.1"]
    forked.hpc("train", "run", *longer, "--force")
    assert cli.main(["clean", "run", "--yes"]) == 0
    assert run.saved_steps() == [10, 14]
    encoder, prepare = load_encoder("run", 10)
    torch.testing.assert_close(encoder(prepare(photo(0, 20, 20))[None]), before, rtol=0, atol=0)
    assert load_encoder("run")[1](photo(0, 20, 20)).shape == (3, 16, 16)


def test_checkpoints_that_were_kept_for_good_outlast_another_recipe():
    photo_folder("photos", 24)
    first = ["data.path=photos", "train.steps=7", "checkpoint.keep_every_epochs=1", "run.dir=run"]
    forked.hpc(*WORDS, *first)
    forked.hpc("train", "run", "train.batch_size=6", "train.steps=14", "--force")
    assert RunFolder(Path("run")).saved_steps() == [3, 6, 7, 8, 12, 14]


def test_the_teachers_momentum_and_the_weight_decay_go_on_from_where_they_were():
    words = ["train.objective=byol", "optim.weight_decay=0.04", "optim.final_weight_decay=0.4"]
    forked.hpc(*WORDS, *words, "optim.warmup_epochs=0.01", "run.dir=run", prelude=RECORD_SCHEDULES)
    forked.hpc("train", "run", "train.steps=30", "--force", prelude=RECORD_SCHEDULES)
    momentum, decay = np.loadtxt("momentum"), np.loadtxt("decay")
    assert (momentum[10], decay[10]) == (momentum[9], decay[9])
    plain = 0.4 - 0.36 * (1 + np.cos(np.pi * np.arange(30) / 30)) / 2
    np.testing.assert_allclose(decay[16:], plain[16:])


def test_another_optimiser_warms_up_from_nothing(run):
    forked.hpc("train", "run", "optim.name=sgd", "train.steps=14", "--force")
    assert metrics("run")[10]["lr"] == 0 < metrics("run")[11]["lr"]


@pytest.mark.parametrize("change", ["train.objective=byol", "model.widths=[8,8,8,8]"])
def test_a_force_that_cannot_load_the_checkpoint_is_refused_before_anything_is_written(run, change):
    before, changed = contents("run"), recipe.load("run", [change])
    with pytest.raises(InputError, match="don't fit"):
        lifecycle.check_folder(changed, run, force=True)
    assert contents("run") == before


def test_a_run_still_exports_after_a_force_that_could_not_be_checked(run):
    for _ in range(2):
        lifecycle.prepare_folder(recipe.load("run", ["model.backbone=resnet18"]), run, force=True)
    assert cli.main(["export", "run", "--out=encoder.pt"]) == 0
    assert json.loads(Path("encoder.pt.json").read_text())["backbone"] == "convnet"


def test_a_checkpoint_that_a_run_elsewhere_starts_from_outlasts_clean_and_pruning(run):
    for step in (4, 6, 8):
        shutil.copy(run.checkpoint(10), run.checkpoint(step))
    (other := RunFolder(Path("far/away/other").absolute())).logs.mkdir(parents=True)
    settings = recipe.load("simclr.yaml", [f"model.weights={run.checkpoint(4)}"])
    lifecycle.prepare_folder(settings.in_folder(other.path), other, force=False)
    lifecycle.prepare_folder(recipe.load("run", ["checkpoint.keep=2"]), run, force=False)
    run.update_status(state="completed")
    cli.main(["clean", "run", "--yes"])
    assert run.saved_steps() == [4, 8, 10]


def test_out_replaces_only_what_the_same_command_can_make_again(run, capsys):
    photo_folder("photos", 2)
    np.savez("mine.npz", images=np.zeros((2, 9, 9, 3), "u1"))
    Image.new("RGB", (9, 9)).save("mine.png")
    for name in ("mine.pt", "mine.html", "mine.json", "notes.pt.json"):
        Path(name).write_text("{}")
    before = contents(".")
    for line in (
        "export run --out=mine.pt",
        "export run --out=notes.pt",
        "export run --out=run/checkpoints/step-00000010.pt",
        "export run --out=run/checkpoints/step-00000099.pt",
        "embed run mine.npz --out=mine.npz",
        "evaluate run --out=mine.json",
        "evaluate run --out=run/status.json",
        "evaluate run --predictions=mine.npz",
        "report run --out=mine.html",
        "preview run --out=mine.png",
    ):
        assert cli.main(line.split()) == 2, line
        assert "Choose another name" in capsys.readouterr().err, line
    assert contents(".") == before

    for line in ("export run --out=encoder.pt", "preview run --images=1 data.threads=1"):
        assert [cli.main(line.split()) for _ in range(2)] == [0, 0], line
    run.checkpoint(10).rename(run.checkpoint(11))
    assert cli.main(["export", "run", "--out=encoder.pt"]) == 2


@pytest.mark.parametrize(
    "name", ["settings.json", "status.json", "eval.json", "report.html", "cancel", "data/val.index"]
)
def test_run_dir_takes_no_folder_in_which_a_file_would_be_overwritten(name):
    Path("project/data").mkdir(parents=True)
    settings, folder = recipe.load("simclr.yaml"), RunFolder(Path("project").absolute())
    lifecycle.check_folder(settings, folder, force=False)
    Path("project", name).write_text("{}")
    with pytest.raises(InputError, match="not a run folder and has a"):
        lifecycle.check_folder(settings, folder, force=True)


def test_own_code_that_no_longer_fits_is_refused_and_the_checkpoint_keeps_its_own():
    net = "from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(432, {}))"
    Path("mine.py").write_text(net.format(9))
    forked.hpc(*WORDS, "model.backbone=mine:net", "run.code=mine.py", "run.dir=run")
    Path("mine.py").write_text(net.format(7))
    assert "don't fit" in forked.hpc("train", "run", expect=2)
    lifecycle.prepare_folder(recipe.load("run"), RunFolder(Path("run").absolute()), force=False)
    assert load_encoder("run")[0][1].out_features == 9


def test_a_run_that_starts_over_keeps_no_score_of_the_model_before(run):
    scores.keep(run, {"step": 0, "linear_top1": 0.5}, as_newest=True)
    shutil.rmtree(run.checkpoints)
    lifecycle.prepare_folder(recipe.load("run"), run, force=False)
    assert scores.of_run(run) == []


def test_a_run_is_shown_with_the_settings_that_trained_it(run):
    lifecycle.prepare_folder(recipe.load("run", ["optim.lr=0.5"]), run, force=True)
    other = RunFolder(shutil.copytree(run.path, Path("other").absolute(), symlinks=True))
    shutil.copy(other.checkpoint(10), other.checkpoint(11))
    rows = overview.rows(Path(), [run, other], [run.status(), other.status()])
    assert [row.settings["optim.lr"] for row in rows] == [0.005, 0.5]
