"""Training on any bands and depth, on arrays, and on rows that are no images."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn import metrics as sklearn

from hpc import load_encoder
from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, blocks, hpc, losses
from tests.pipelines.stores.test_stores import write_stores
from tests.train.methods import steps
from tests.train.methods.test_every_method import IN_FP64, RECIPES
from train import methods
from train.checkpoints import weights
from train.data.scored_sets import renumbered
from train.data.sets import Data

QUIET = ["train.device=cpu", "log={report: false, trackers: []}"]
SMALL = [*EXACT, *QUIET, "train.batch_size=8"]
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _the_examples_from_the_docs():
    write_examples()


def write_examples():
    for code in blocks("guides/science.md", "python") + blocks("guides/science.md", "yaml"):
        Path(code.split()[1]).write_text(code)


def write_storms():
    """One row in twelve has a storm, which shows in one of 18 variables at the last of 9 steps."""
    random = np.random.default_rng(1)
    with h5py.File("storms.h5", "w") as file:
        for split, count in (("train", 480), ("val", 203)):
            storm = random.random(count) < 1 / 12
            rows = random.normal(size=(count, 18, 9, 4, 4))
            rows[storm, 11, -3:] += 1
            rows = (rows * np.logspace(-3, 4, 18)[:, None, None, None] + 273).astype("f4")
            rows[0, 0] = np.nan
            file.create_dataset(f"{split}/x", data=rows, chunks=(16, 18, 9, 4, 4))
            file[f"{split}/y"] = storm


def scores_of(run):
    return json.loads(Path(run, "eval.json").read_text())


def assert_yes_or_no_scores(scores, file):
    truth, answers = (np.load(file)[name].squeeze() for name in ("labels", "classifier"))
    average = "binary" if truth.ndim == 1 else "macro"
    expected = sklearn.precision_recall_fscore_support(truth, answers > 0.5, average=average)[:3]
    expected += (sklearn.average_precision_score(truth, answers),)
    found = [scores[name] for name in ("precision", "recall", "f1", "average_precision")]
    assert found == pytest.approx(expected, abs=1e-12)


def test_a_folder_and_every_store_give_the_same_losses_on_one_rank_and_three():
    images, labels = RANDOM.integers(0, 9000, (30, 10, 14, 5), np.uint16), np.arange(30) // 10
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"tiles/{label}").mkdir(parents=True, exist_ok=True)
        np.save(f"tiles/{label}/{number:02d}.npy", image)
    write_stores(images, labels)
    words = ["train", *SMALL, "train.objective=supervised", "views.quarter_turns=true"]
    words += ["views.transform=mine:drop_a_band", "run.code=mine.py", "data.channel_axis=last"]
    said = forked.hpc(*words, "data.path=tiles", "run.dir=folder")
    assert "5 bands of uint16" in said
    assert "Three channels are needed" in said
    for number, path in enumerate(["c_images.npy", "gzip.h5", "3.zarr", "hub"]):
        forked.hpc(*words, f"data.path={path}", f"run.dir={number}")
        assert losses(str(number)) == losses("folder"), path

    words += ["data.path=c-small.npz", "run.dir=three"]
    forked.hpc(*words, ranks=3, prelude=STOP_AT_FOUR, expect=75)
    fewer = "from pipelines.reading import measuring; measuring.IMAGES_FOR_STATISTICS = 2"
    Path("c-small.npz").touch()
    forked.hpc(*words, ranks=3, prelude=fewer)  # It must not measure again.
    assert_same_losses("three", "folder")


@pytest.mark.parametrize("where", ["band", "bits"])
def test_the_probe_finds_a_class_in_a_late_band_or_in_the_low_bits(where):
    for split, count in (("train", 128), ("val", 100)):
        labels = np.arange(count) % 2
        images = RANDOM.integers(0, 64, (count, 12, 12, 6 if where == "band" else 1)) + 0x7000
        images[labels == 1, ::2, :, -1] += 100
        np.savez(f"{split}.npz", images=images.astype("u2"), labels=labels)
    words = ["train", "simclr.yaml", *QUIET, "train.steps=4", "views.size=12"]
    words += ["data.path=train.npz", "data.val_path=val.npz"]
    forked.hpc(*words, "run.dir=whole")
    assert scores_of("whole")["linear_top1"] > 0.9
    if where == "band":
        forked.hpc(*words, "data.channels=[0,1,2]", "run.dir=first")
        assert scores_of("first")["linear_top1"] < 0.7


def test_export_embed_and_load_encoder_carry_the_whole_preprocessing():
    images = RANDOM.normal(900, 200, (16, 5, 32, 32)).astype("f4")
    images[:, :, :3] = -9999
    np.save("set.npy", images)
    words = ["data.path=set.npy", "data.channels=[4,0]", "data.nodata=-9999", "views.size=32"]
    words += ["model.backbone=mobilenet_v3_small", "data.range=[[700,1500],[0,1000]]"]
    forked.hpc("train", *SMALL, *words, "train.steps=2", "log.report=true", "run.dir=run")
    assert "Nearest neighbours" in Path("run/report.html").read_text()
    np.save("other.npy", other := np.moveaxis(images[:4] + 50 * (images[:4] > 0), 1, -1))
    forked.hpc("embed", "run", "other.npy", "--out=features.npz")
    forked.hpc("export", "run", "--out=encoder.pt")
    forked.hpc("preview", "run", "--out=preview.png")
    assert np.asarray(Image.open("preview.png")).std() > 20

    about, names = json.loads(Path("encoder.pt.json").read_text()), {}
    exec("\n".join(about["build"]), names)
    names["model"].load_state_dict(torch.load("encoder.pt"))
    steps = about["preprocessing"]
    picked, (black, white) = other[..., steps["channels"]], np.transpose(steps["range"])
    by_hand = (((picked - black) / (white - black)).clip(0, 1) - steps["mean"]) / steps["std"]
    by_hand = torch.tensor(by_hand * (picked != steps["nodata"])).float().permute(0, 3, 1, 2)
    encoder, preprocess = load_encoder("run")
    torch.testing.assert_close(torch.stack([preprocess(each) for each in other]), by_hand)
    embedded = torch.tensor(np.load("features.npz")["features"])
    for model in (names["model"].eval(), encoder):
        torch.testing.assert_close(model(by_hand), embedded, rtol=1e-3, atol=0)

    Image.new("RGB", (9, 9)).save("photo.png")
    with pytest.raises(InputError, match="it has 3 bands, and the run takes 5 bands"):
        preprocess(Image.open("photo.png"))
    np.save("brighter.npy", images * 2)
    for first in ("run", next(Path("run/checkpoints").iterdir()), next(Path().glob("*.pt"))):
        later = ["data.path=brighter.npy", "train.batch_size=8", f"model.weights={first}"]
        inherited = Data.open(recipe.load("simclr.yaml", later), scoring=False).recipe.views.pixels
        assert list(inherited.mean) == steps["mean"], first


def test_every_method_takes_five_bands():
    np.save("set.npy", RANDOM.normal(size=(12, 20, 20, 5)))
    np.save("labels.npy", np.arange(12) % 2)
    bundled = {name: words for name, words in RECIPES.items() if name != "own"}
    forked.call(steps.take, bundled, [*IN_FP64, "data.path=set.npy"], Path("out.pt").absolute())
    results = torch.load("out.pt")
    for name in bundled:
        first = next(weight for weight in results[name]["model"].values() if weight.ndim == 4)
        assert (first.shape[1], bool(results[name]["losses"].isfinite().all())) == (5, True)


@pytest.mark.parametrize("bands", [1, 13])
def test_rgb_weights_are_adapted_as_timm_does(bands):
    np.save("set.npy", RANDOM.normal(size=(4, 32, 32, bands)))
    settings = recipe.load("simclr.yaml", ["data.path=set.npy", "model.backbone=resnet18"])
    model = methods.build(Data.open(settings, scoring=False).recipe)
    given = timm.create_model("resnet18").state_dict()
    weights.load_into(model, given)
    expected = timm.models.adapt_input_conv(bands, given["conv1.weight"])
    torch.testing.assert_close(model.encoder.conv1.weight.data, expected)


def test_rows_of_18_by_9_learn_a_rare_label_alike_on_one_rank_and_three():
    write_storms()
    words = ["train", "storms.yaml", "train.device=cpu", "train.precision=fp64", "train.steps=30"]
    assert 'whether the label is "1"' in forked.hpc(*words, "run.dir=one")
    forked.hpc(*words, *QUIET, "run.dir=three", ranks=3)
    assert_same_losses("three", "one")
    forked.hpc("evaluate", "three", "--predictions=p.npz", ranks=2)
    assert_yes_or_no_scores(scores_of("one"), "p.npz")
    assert scores_of("one")["average_precision"] > 0.6
    assert "average precision" in hpc("status", "one")
    assert "average precision" in Path("one/report.html").read_text()


@pytest.mark.parametrize("target", ["multilabel", "regression"])
def test_several_columns_give_tags_or_numbers_that_are_scored_as_scikit_learn_does(target):
    rows = RANDOM.normal(size=(200, 3))
    labels = rows[:, :2] > 0.5 if target == "multilabel" else 1000 * rows[:, :2] + 5000
    for number, row in enumerate(rows):
        np.save(f"{number}.npy", row)
    lines = [f"{number}.npy,{a},{b}\n" for number, (a, b) in enumerate(labels)]
    Path("train.csv").write_text("".join(["file,a,b\n", *lines[:120], "0.npy,,\n"]))
    Path("val.csv").write_text("".join(["file,a,b\n", *lines[120:]]))
    labels = labels[120:]
    words = ["simclr.yaml", *QUIET, "views.kind=none", "model.backbone=torch.nn:Flatten"]
    words += ["train={objective: supervised, batch_size: 40, steps: 60}", "optim.lr=0.2"]
    words += ["data={path: train.csv, val_path: val.csv, labels: [a, b]}", "run.dir=run"]
    assert "Left out 1 of the images, which have no label" in forked.hpc("train", *words)
    forked.hpc("evaluate", "run", "--predictions=p.npz")
    scores, saved = scores_of("run"), np.load("p.npz")
    np.testing.assert_array_equal(saved["labels"], labels)
    if target == "multilabel":
        assert_yes_or_no_scores(scores, "p.npz")
        assert scores["f1"] > 0.9
    else:
        ways = (sklearn.mean_absolute_error, sklearn.root_mean_squared_error, sklearn.r2_score)
        expected = [way(labels, saved["classifier"]) for way in ways]
        assert [scores["mae"], scores["rmse"], scores["r2"]] == pytest.approx(expected)
        assert scores["r2"] > 0.99


@pytest.mark.parametrize(("target", "weights"), [("binary", (9,)), ("class", (5 / 9, 5))])
def test_a_balanced_weight_makes_a_rare_class_count_as_much_as_a_common_one(target, weights):
    np.savez("set.npz", x=np.zeros((20, 4)), y=["sick"] * 2 + ["well"] * 18)
    words = ["data.path=set.npz", "views.kind=none", "model.backbone=torch.nn:Flatten"]
    words += [f"train={{objective: supervised, target: {target}, class_weight: balanced}}"]
    data = Data.open(recipe.load("simclr.yaml", words), scoring=False)
    assert sorted(data.recipe.train.targets.weights) == pytest.approx(weights)
    outputs = torch.zeros(20, 1, len(data.outputs), dtype=torch.float64, requires_grad=True)
    method = methods.build(data.recipe, data.outputs)
    method.loss({"projections": outputs}, data.labels(np.arange(20)), None)["loss"].backward()
    assert outputs.grad[0].abs().min() > 0
    assert outputs.grad.sum(0).abs().max() < 1e-12


def test_a_users_dataset_trains_from_the_runs_own_copy_as_an_array_does():
    images = RANDOM.integers(0, 999, (16, 16, 16, 2), np.uint16)
    Path("plates/train").mkdir(parents=True)
    for number, image in enumerate(images):
        image.tofile(f"plates/train/{'ab'[number // 8]}-{number:02d}.raw")
    np.savez("set.npz", x=images, y=np.arange(16) // 8)
    own = ["data.format=cells:Cells", "run.code=cells.py"]
    assert json.loads(hpc("scan", "plates", *own, "--json"))["classes"] == {"a": 8, "b": 8}
    words = ["train", *SMALL, "train.objective=supervised"]
    forked.hpc(*words, *own, "data.path=plates", "run.dir=own", prelude=STOP_AT_FOUR, expect=75)
    Path("cells.py").unlink()
    forked.hpc("train", "own")
    forked.hpc(*words, "data.path=set.npz", "run.dir=array")
    assert losses("own") == losses("array")


@pytest.mark.slow
def test_a_mistake_about_the_bands_is_found_before_the_queue():
    np.save("set.npy", np.zeros((200, 8, 8, 5), "u2"))
    words = ["submit", "simclr.yaml", "data.path=set.npy", "--dry-run", "cluster.launcher=local"]
    assert "data.channels has 5" in hpc(*words, "data.channels=[5]", expect=2)


def test_folders_named_00_match_labels_written_0():
    np.savez("set.npz", x=np.zeros((3, 8, 8)), y=[11, 0, 12])
    source = Data.open(recipe.load("simclr.yaml", ["data.path=set.npz"]), scoring=False).train
    classes, labels = renumbered(source, ["00", "01", "11"])
    assert [classes[label] for label in labels] == ["11", "00", "12"]
    assert labels.tolist() == [2, 0, 3]


def test_an_export_says_how_each_image_gets_a_range_of_its_own():
    images = np.random.default_rng(0).integers(0, 99, (8, 64, 64), np.uint16)
    np.save("set.npy", images := images * np.arange(1, 9, dtype=np.uint16)[:, None, None])
    words = ["data.path=set.npy", "data.range=each", "views.size=64", "train.batch_size=4"]
    forked.hpc("train", *SMALL, *words, "train.steps=1", "run.dir=run")
    forked.hpc("export", "run", "--out=encoder.pt")
    steps = json.loads(Path("encoder.pt.json").read_text())["preprocessing"]
    black, white = np.percentile(images[5], steps["range_percentiles"], method="nearest")
    by_hand = ((images[5] * 1.0 - black) / (white - black) - steps["mean"]) / steps["std"]
    np.testing.assert_allclose(load_encoder("run")[1](images[5])[0], by_hand, atol=1e-5)
