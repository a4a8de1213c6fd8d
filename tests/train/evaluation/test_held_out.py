"""A score comes from the images that were named, and from none that a classifier has seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from hpc.state import scores
from hpc.storage.runfolder import RunFolder
from pipelines.reading.sources import open_source
from tests import forked
from tests.driver import STOP_AT_FOUR, clothes_folder, metrics, photo_folder
from train.data.sets import Data
from train.evaluation import held_out

PIXELS = ["simclr.yaml", "model.backbone=torch.nn:Flatten", "views.size=8", "train.device=cpu"]
TRAIN = ["train", *PIXELS, "train.steps=6", "train.batch_size=8", "log.trackers=[]"]
TRAIN += ["log.report=false", "run.dir=run"]


def scored(*words, ranks=1):
    forked.hpc("evaluate", *words, "--out=scores.json", ranks=ranks)
    return json.loads(Path("scores.json").read_text())


@pytest.fixture
def leaky():
    """`train` has what `clean` has, and 15 of the 30 images of `val` in other formats."""
    files = sorted(clothes_folder("clean", 90).glob("*/*"))
    for file in files[::3]:
        Path("val", file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(Path("val", *file.parts[1:]))
    shutil.copytree("clean", "train")
    for number, file in enumerate(sorted(Path("val").glob("*/*"))[::2]):
        name = f"copy-{number}.{'png' if number % 2 else 'bmp'}"
        Image.open(file).convert("L" if number % 3 else "RGB").save(
            Path("train", file.parent.name, name)
        )


@pytest.mark.slow
def test_copies_of_validation_images_leave_the_bank_and_are_counted(leaky):
    clean = scored(*PIXELS, "data.path=clean", "data.val_path=val")
    found = scored(*PIXELS, "data.path=train", "data.val_path=val", ranks=2)
    assert (clean["shared_images"], found["shared_images"]) == (0, 15)
    for key in ("knn_top1", "linear_loss", "bank_images", "images"):
        assert found[key] == pytest.approx(clean[key]), key
    assert scores.basis(found) == scores.basis(clean)


def test_a_classifier_is_not_scored_on_images_that_it_has_learned(leaky):
    forked.hpc(*TRAIN, "train.objective=supervised", "data.path=train", "data.val_path=val")
    assert (metrics("run")[-1]["images"], metrics("run")[-1]["shared_images"]) == (15, 15)
    assert scored("run", "data.path=clean")["shared_images"] == 15


@pytest.mark.parametrize("wanted", [1, 30, 99, 1000])
def test_a_bounded_bank_is_filled_up_and_each_image_is_read_once_at_most(wanted):
    read = []

    def hashes_of(indices):
        read.extend(indices)
        return np.where(indices % 3, 7, indices + 100).astype(np.uint64)

    found = held_out._until_enough(np.arange(300), wanted, np.array([7], np.uint64), hashes_of)
    assert (found != 7).sum() == min(wanted, 100)
    assert len(found) == min(3 * wanted - 2, 300)
    assert read == list(range(len(read)))


def test_a_set_with_nothing_held_out_or_with_one_class_is_refused():
    photo_folder("photos", 8, ["ant", "bee"])
    shutil.copytree("photos", "copy")
    photo_folder("ants", 8, ["ant"])
    said = forked.hpc("evaluate", *PIXELS, "data.path=photos", "data.val_path=copy", expect=2)
    assert "have the same images" in said
    for path, message in (("photos", "have the same images"), ("ants", "every label .* is ant")):
        words = [f"data.path={path}", "data.val_path=photos", "train.batch_size=4"]
        with pytest.raises(InputError, match=message):
            recipe.load("simclr.yaml", words).check_inputs(1)


@pytest.mark.parametrize("val", ["photos/val", "link"])
def test_a_validation_folder_inside_the_training_folder_is_no_class_and_is_not_trained_on(val):
    photo_folder("photos", 8, ["ant", "valley"])
    photo_folder("photos/val", 4, ["ant", "valley"])
    Path("link").symlink_to("photos/val")
    data = Data.open(
        recipe.load("simclr.yaml", ["data.path=photos", f"data.val_path={val}"]), scoring=True
    )
    assert (data.train.classes, len(data.train), len(data.val)) == (["ant", "valley"], 8, 4)
    assert len(open_source(Path("photos").absolute(), "train")) == 12


@pytest.mark.slow
def test_images_of_a_class_that_was_never_taught_are_left_out_and_counted(leaky):
    before = scored(*PIXELS, "data.path=clean", "data.val_path=val")
    photo_folder("val", 5, ["stranger"])
    after = scored(*PIXELS, "data.path=clean", "data.val_path=val")
    assert (after["knn_top1"], after["other_class_images"]) == (before["knn_top1"], 5)
    larger = scored(*PIXELS, "data.path=clean", "data.val_path=val", "views.size=9")
    assert scores.basis(larger) != scores.basis(after)


def test_what_is_typed_is_read_as_it_is_now_in_every_command(leaky):
    def write_list(name, top, label):
        files = sorted(Path(top).glob("*/*"))
        Path(name).write_text("".join(f"{file},{label(file.parent.name)}\n" for file in files))

    classes = sorted(each.name for each in Path("clean").iterdir())
    wrong = dict(zip(classes, [*classes[1:], classes[0]], strict=True)).get
    for name, top in (("train.csv", "clean"), ("val.csv", "val")):
        write_list(name, top, str)
        write_list(f"wrong-{name}", top, wrong)
    forked.hpc(
        *TRAIN, "data.path=train.csv", "data.val_path=val.csv", prelude=STOP_AT_FOUR, expect=75
    )
    truth = scored(*PIXELS, "data.path=train.csv", "data.val_path=wrong-val.csv")["knn_top1"]
    assert truth < metrics("run")[0]["knn_top1"] / 2
    assert scored("run", "data.val_path=wrong-val.csv")["knn_top1"] == truth
    tried = scored("run", "views.std=0.01")
    assert scores.basis(tried) != scores.basis(scores.of_run(RunFolder(Path("run")))[0])
    assert "data.path was" in forked.hpc("train", "run", "data.path=wrong-train.csv", expect=2)

    write_list("val.csv", "val", wrong)
    said = forked.hpc("train", "run")
    assert metrics("run")[-1]["knn_top1"] == truth
    assert ("Scores at step 6" in said, "against step 0" in said) == (True, False)

    write_list("train.csv", "train", str)
    assert "on 60 images" in forked.hpc("train", "run", "train.steps=7", "--force")
    assert "on 75 images" in forked.hpc("train", "run", "data.path=train.csv", "--force")


def test_the_online_probe_is_judged_on_the_labelled_images_alone():
    for name, grey in (("dark/", 0), ("light/", 255), ("", 128)):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(4):
            Image.new("RGB", (8, 8), (grey, 128, 0)).save(f"photos/{name}{number}.png")
    plain = ["views.color_probability=0", "views.gray_probability=0", "train.batch_size=12"]
    forked.hpc(*TRAIN, "data.path=photos", *plain, ranks=2)
    assert metrics("run")[-1]["online_top1"] == 1
