"""Named sets beside training images that have no labels, and the checkpoint that they choose."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from hpc import cli, load_encoder
from hpc.errors import InputError
from hpc.settings import recipe
from hpc.state import scores
from hpc.storage.runfolder import RunFolder
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, checkpoint, clothes_folder, metrics, photo_folder
from tests.pipelines.stores.scans.writing import dicom, noise
from tests.train.data.test_patients import text_of
from tests.train.evaluation.test_masks import scenes_folder
from train.data import targets
from train.data.sets import Data

TRAIN = ["train", *EXACT, "train.device=cpu", "data.path=photos", "train.batch_size=8"]
TRAIN += ["eval.enabled=true", "log.trackers=[]"]
CLOTHES = "eval.sets.clothes={path: a$$b, val_fraction: 0.4}"
TABLE = "{{path: table.csv, labels: {}, group_by: patient, val_fraction: 0.4}}"


@pytest.fixture(autouse=True)
def _sets():
    photo_folder("photos", 16)
    files = sorted(clothes_folder("a$b", 60).glob("*/*"))
    rows = (
        f"{file},{'big;dark' if n % 3 else 'dark' if n % 2 else 'big'},{n / 7},p{n // 4}\n"
        for n, file in enumerate(files)
    )
    Path("table.csv").write_text("file,tags,depth,patient\n" + "".join(rows))


def numbers_in(record):
    return {key: x for key, x in record.items() if "/" in key and type(x) in (int, float)}


def test_each_set_gets_its_tasks_scores_alike_on_any_ranks_in_training_and_later(capsys):
    words = [CLOTHES, f"eval.sets.shapes={scenes_folder('shapes', 12)}", "eval.batch_size=7"]
    words += [f"eval.sets.{name}={TABLE.format(name)}" for name in ("tags", "depth")]
    words += ["train.steps=2", "views.size=16", "eval.best=depth/knn_mae"]
    words += ["model={backbone: vit, vit_depth: 2, vit_width: 48, patch_size: 4}"]
    assert "against step 0" in forked.hpc(*TRAIN, *words, "run.dir=one", "log.report=true")
    forked.hpc(*TRAIN, *words, "run.dir=two", "train.shard=all", ranks=2)
    found = numbers_in(metrics("one")[-1])
    assert numbers_in(metrics("two")[-1]) == pytest.approx(found, abs=1e-6)
    usual = "clothes/linear_balanced_accuracy clothes/knn_auroc clothes/5shot_top1 shapes/miou"
    for key in f"{usual} tags/linear_average_precision depth/linear_r2 depth/knn_mae".split():
        assert found[f"{key}_low"] <= found[key] <= found[f"{key}_high"] > found[f"{key}_low"]
    assert (found["tags/groups"], found["tags/images"], "clothes/groups" in found) == (6, 24, False)
    page = Path("one/report.html").read_text()
    assert page.count('alt="predicted mask"') == page.count('alt="true mask"') == 3
    assert all(
        f"<h2>{x}" in page for x in ("Did it help", "Confusion on clothes", "Scores on tags")
    )

    shutil.rmtree("photos")
    forked.hpc("evaluate", "two", "--out=later.json", "--predictions=later.npz")
    later = numbers_in(json.loads(Path("later.json").read_text()))
    assert later == pytest.approx({key: found[key] for key in later}, abs=1e-6)
    assert np.load("later.npz")["tags/classes"].tolist() == ["big", "dark"]
    forked.hpc("evaluate", "two", "--step=0", "--out=later.json", "--predictions=later.npz")
    assert cli.main(["status", ".", "--json", "--against=two", "--metric=knn_top1"]) == 0
    cells = json.loads(capsys.readouterr().out)[0]["compared"]
    assert [x["metric"] for x in cells[:2]] == ["knn_top1", "miou"]
    assert (cells[0]["difference"], cells[0]["verdict"]) == (0, "no clear difference")


SCORES_BY_STEP = """
from train.loop import Training
def keep(self, scores, wanted, keep=Training._keep_the_best):
    scores.summary["clothes/knn_top1"] = {}.get(self.learner.step, 0.1)
    keep(self, scores, wanted)
Training._keep_the_best = keep
"""
BEST = [CLOTHES, "eval.best=clothes/knn_top1", "eval.every_epochs=0.5", "train.steps=7"]
BEST += ["checkpoint={every_steps: 1, keep: 1}", "eval.shots=[]", "run.dir=run"]


def test_the_best_checkpoint_outlives_a_stop_and_cleaning_and_its_score_is_marked(capsys):
    prelude = SCORES_BY_STEP.format({1: 0.5, 2: 0.9, 5: 0.9, 6: 0.8})
    forked.hpc(*TRAIN, *BEST, prelude=prelude + STOP_AT_FOUR, expect=75)
    said = forked.hpc("train", "run", prelude=prelude)
    assert "Step 2 has the best clothes/knn_top1, 90.0%" in said
    assert cli.main(["clean", "run", "--yes"]) == cli.main(["status", "run"]) == 0
    assert RunFolder(Path("run")).saved_steps() == [2, 7]
    assert re.search(r"step 2 \(best\) .*\] \*\n(.|\n)*step 7 .*\]\n", capsys.readouterr().out)

    assert cli.main(["export", "run", "--step=best", "--out=best.pt"]) == 0
    weight = checkpoint("run", 2)["model"]["encoder.0.weight"].float()
    assert torch.equal(torch.load("best.pt")["0.weight"], weight)
    assert torch.equal(load_encoder("run", "best")[0][0].weight, weight)
    forked.hpc("embed", "run", "photos", "--step=best", "--out=best.npz")
    encoder, preprocess = load_encoder("run", 2)
    expected = encoder(preprocess("photos/000.jpg")[None])[0].detach()
    np.testing.assert_allclose(np.load("best.npz")["features"][0], expected, atol=0.01)
    other = "eval.sets.other={path: a$$b, val_fraction: 0.2}"
    assert "flatters" in forked.hpc("evaluate", "run", other, "--step=best", "--out=best.json")
    marks = [key for key in json.loads(Path("best.json").read_text()) if "chose" in key]
    assert marks == ["clothes/chose_checkpoint"]


def test_first_weights_that_are_never_beaten_are_the_best_and_the_user_is_told(exact_run):
    words = [*TRAIN, *BEST, f"model.weights={exact_run}", "train.steps=2"]
    said = forked.hpc(*words, prelude=SCORES_BY_STEP.format({0: 0.9}), ranks=2)
    assert "No checkpoint has beaten the first weights: step 0 has the best clothes/knn" in said
    assert "No checkpoint has beaten" in forked.hpc("export", "run", "--step=best", "--out=best.pt")
    first = checkpoint(exact_run, 10)["model"]
    for name, weight in torch.load("best.pt").items():
        assert torch.equal(weight, first[f"encoder.{name}"].to(weight.dtype)), name
    said = forked.hpc("export", exact_run, "--step=best", "--out=none.pt", expect=2)
    assert "has no best checkpoint" in said


def test_a_score_says_which_of_its_images_were_trained_on_and_a_classifier_skips_them():
    words = [*TRAIN, CLOTHES, "data.path=a$$b", "train.steps=1"]
    assert "has trained on 24 of the scored images" in forked.hpc(*words, "run.dir=all")
    forked.hpc(*words, "data.val_fraction=0.2", "train.objective=supervised", "run.dir=some")
    own, named = scores.by_set(metrics("some")[-1]).values()
    assert (own["images"], named["images"], named["shared_images"]) == (12, 12, 12)


def test_a_set_of_other_values_than_the_runs_is_scaled_by_its_own():
    values = np.random.default_rng(0).integers(0, 900, (20, 16, 16), np.uint16)
    np.savez("deep.npz", images=values, labels=np.arange(20) % 2)
    words = ["eval.sets.deep={path: deep.npz, val_fraction: 0.5}", CLOTHES]
    with pytest.raises(InputError, match=r"1 band of uint16.\nSet eval.sets.deep.channels to 3"):
        Data.open(recipe.load("simclr.yaml", words), scoring=True)
    settings = recipe.load("simclr.yaml", [*words, "eval.sets.deep.channels=[0,0,0]"])
    _, deep, clothes = Data.open(settings, scoring=True).sets
    assert (deep.pixels.range[0], clothes.pixels) == (pytest.approx((0, 899), abs=3), None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval.sets.a.val_path=photos", "eval.sets.a.path must be given"),
        ("eval.sets.a.pth=photos", "Did you mean eval.sets.a.path"),
        ("eval.sets.a.path=nowhere", "eval.sets.a.path: .*nowhere does not exist"),
        ("eval.sets.a.path=photos", "scores need labels, but in eval.sets.a.path"),
        ("eval.sets.a.path=a$$b", "set eval.sets.a.val_fraction in its place.$"),
        ("eval.sets.a.path=a$$b eval.sets.a.root=.", "eval.sets.a.root is set, but has no effect"),
        ("eval.best=a/miou", "eval.sets has no a"),
        ("eval.best=knn_top", "Did you mean knn_top"),
        ("eval.best=knn_top1 data.path=photos eval.sets.a.path=demo", "Did you mean a/knn_top1"),
        ("eval.best=a/miou eval.sets.a.path=demo", "that set's scores are knn_top1"),
    ],
)
def test_a_mistake_is_named_by_the_sets_own_key_before_the_queue(words, message):
    def check():
        settings = recipe.load("simclr.yaml", [*words.split(), "train.batch_size=8"])
        settings.check_inputs(1)
        settings.check_before_queue()

    with pytest.raises(InputError, match=message):
        check()


def test_decimal_commas_are_numbers_once_that_is_settled():
    text = Path("table.csv").read_text().replace(";", "|").replace(",", ";")
    Path("table.csv").write_text(re.sub(r"(;\d+)\.(\d{1,2})\d*", r"\1,\2", text))
    words = [f"eval.sets.a={TABLE.format('depth')}"]
    with pytest.raises(InputError, match=r"Set eval.sets.a.target to regression or to multilabel"):
        Data.open(recipe.load("simclr.yaml", words), scoring=True)
    settings = recipe.load("simclr.yaml", [*words, "eval.sets.a.target=regression"])
    scored = Data.open(settings, scoring=True).sets[1]
    expected = [int(100 * number / 7) / 100 for number in scored.val.chosen]
    found = targets.table(scored.val.classes, scored.targets)[scored.val.labels, 0]
    assert found == pytest.approx(expected)


def test_a_container_is_shown_each_set_and_the_teacher(exact_run):
    words = ["data.path=demo", f"method.teacher={exact_run}", CLOTHES]
    shown = recipe.load("distill.yaml", [*words, "eval.sets.b={path: demo, val_path: photos}"])
    assert shown.input_paths() == [Path("a$b").absolute(), Path("photos").absolute(), exact_run]


def test_a_medical_set_beside_photos_names_no_patient():
    for patient in range(8):
        name = f"MRN0451/MRN0451-{patient % 2}/{patient}.dcm"
        dicom(name, noise(16, 16, seed=patient), PatientID=str(patient))
    words = ["eval.sets.scans={path: MRN0451, val_fraction: 0.5, channels: [0, 0, 0]}"]
    forked.hpc(*TRAIN, *words, "train.steps=1", "log.report=true", "run.dir=run")
    assert "MRN0451" in Path("run/eval.json").read_text()
    assert "MRN0451" not in text_of("run/report.html")
    assert "Confusion on scans" in text_of("run/report.html")
