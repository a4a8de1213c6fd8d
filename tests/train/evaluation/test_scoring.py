import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as theirs
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pipelines.reading.sources import open_source
from tests import forked
from tests.driver import EXACT, assert_same_losses, losses, metrics, photo_folder
from train.evaluation import probes

ON_CPUS = [*EXACT, "train.device=cpu"]


@pytest.fixture(scope="module")
def pixels():
    source = open_source("demo", "train")
    rows = np.stack([source.read(index).data[3::4, 3::4, 0].ravel() for index in range(5000)]) + 1.0
    bank = probes.Bank(torch.tensor(rows[:4000]), torch.tensor(source.labels[:4000]), 10, "cpu")
    return bank, rows[4000:], source.labels[4000:]


def test_knn_in_chunks_votes_as_scikit_learn_does(pixels, monkeypatch):
    monkeypatch.setattr(probes, "BANK_CHUNK", 130)
    monkeypatch.setattr(probes, "QUERY_CHUNK", 333)
    bank, queries, _ = pixels
    reference = KNeighborsClassifier(200, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    expected = reference.fit(bank.rows, bank.labels).predict_proba(queries)
    ours = torch.cat(list(probes.knn(bank, torch.tensor(queries))))
    np.testing.assert_allclose(ours, expected, atol=1e-9)


def test_the_linear_probe_is_as_good_as_scikit_learns(pixels):
    bank, queries, truth = pixels
    pieces, rate = probes.linear(bank, torch.tensor(queries))
    ours = torch.cat(list(pieces))
    reference = make_pipeline(StandardScaler(), LogisticRegression(max_iter=999))
    expected = reference.fit(bank.rows, bank.labels).predict_proba(queries)
    assert np.mean(ours.argmax(1).numpy() == expected.argmax(1)) > 0.93
    assert theirs.log_loss(truth, ours) == pytest.approx(theirs.log_loss(truth, expected), abs=0.02)
    assert min(probes.PROBE_RATES) < rate


def test_numbers_and_tags_are_predicted_as_scikit_learn_does(pixels):
    rows, queries = pixels[0].rows[:600], pixels[1]
    classes = pixels[0].labels[:600]
    numbers = torch.stack([classes * 100.0, (classes % 3 == 0) * 1.0], 1).double()
    bank = probes.Bank(rows, numbers, 2, "cpu")
    nearest = KNeighborsRegressor(200, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    ridge = make_pipeline(StandardScaler(), RidgeCV(probes.RIDGE_PENALTIES, alpha_per_target=True))
    for ours, reference in ((probes.knn, nearest), (probes.ridge, ridge)):
        found = torch.cat(list(ours(bank, torch.tensor(queries))))
        np.testing.assert_allclose(found, reference.fit(rows, numbers).predict(queries), atol=1e-6)
    rows, is_tagged = pixels[0].rows, pixels[0].labels % 3 == 0
    tags = probes.Bank(rows, is_tagged[:, None].double(), 1, "cpu")
    found = torch.cat(list(probes.linear(tags, torch.tensor(queries))[0]))[:, 0].numpy()
    reference = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, is_tagged)
    truth, expected = pixels[2] % 3 == 0, reference.predict_proba(queries)[:, 1]
    assert np.mean((found > 0.5) == (expected > 0.5)) > 0.93
    assert theirs.log_loss(truth, found) == pytest.approx(
        theirs.log_loss(truth, expected), abs=0.02
    )


def test_a_few_labels_do_worse_than_all_which_give_the_nearest_mean(pixels):
    bank, queries, truth = pixels
    one, five, every = (
        probes.from_few_labels(bank, torch.tensor(queries), torch.tensor(truth), shots).numpy()
        for shots in (1, 5, 4000)
    )
    unit = torch.nn.functional.normalize(bank.rows - bank.rows.mean(0))
    centres = np.stack([unit[bank.labels == each].mean(0) for each in range(10)])
    distances = theirs.pairwise.cosine_distances(queries - bank.rows.mean(0).numpy(), centres)
    np.testing.assert_array_equal(every, distances.argmin(1) == truth)
    assert 0.2 < one.mean() < five.mean() - 0.05 < every.mean() - 0.05


def test_with_two_classes_one_label_each_gives_the_mean_over_all_choices_of_them():
    """Ten draws would be some points away, as often up as down."""
    errors = []
    for seed in range(6):
        labels = torch.arange(40) % 2
        rows = torch.randn(40, 4, generator=torch.Generator().manual_seed(seed)) + labels[:, None]
        found = probes.from_few_labels(probes.Bank(rows, labels, 2, "cpu"), rows, labels, 1)
        near = torch.tensor(theirs.pairwise.cosine_similarity(rows - rows.mean(0)))
        said = near[:, 1::2, None] > near[:, None, ::2]
        errors.append(found.mean() - (said == labels[:, None, None]).double().mean())
    assert max(map(abs, errors)) < 0.02


def test_one_and_three_ranks_count_alike_and_as_scikit_learn_does(exact_run):
    shutil.copytree(exact_run, "run")
    words = ["evaluate", "run", "train.precision=fp32", "eval.batch_size=96"]
    forked.hpc(*words, "--out=one.json")
    forked.hpc(*words, "--predictions=answers.npz", ranks=3)
    assert Path("one.json").read_text() == Path("run/eval.json").read_text()

    scores, answers = json.loads(Path("one.json").read_text()), np.load("answers.npz")
    truth = answers["labels"]
    assert (scores["images"], scores["bank_images"], len(set(answers["names"]))) == (
        1000,
        5000,
        1000,
    )
    assert list(truth) == list(open_source("demo", "val").labels)
    for name in ("knn", "linear"):
        predicted, details = answers[name].argmax(1), scores["details"][name]
        assert scores[f"{name}_top1"] == theirs.accuracy_score(truth, predicted)
        auroc = theirs.roc_auc_score(truth, answers[name], multi_class="ovr")
        assert scores[f"{name}_auroc"] == pytest.approx(auroc)
        options = {"y_true": truth, "y_pred": predicted, "zero_division": 0}
        each = theirs.precision_recall_fscore_support(**options)
        means = theirs.precision_recall_fscore_support(**options, average="macro")
        for figure, per_class, mean in zip(
            ("precision", "recall", "f1"), each, means, strict=False
        ):
            assert details[figure] == pytest.approx(per_class)
            assert scores[f"{name}_{figure}"] == pytest.approx(mean)
        matrix = theirs.confusion_matrix(truth, predicted)
        assert details["confusion"] == [[*at, matrix[*at]] for at in np.argwhere(matrix).tolist()]
    assert scores["linear_top5"] == theirs.top_k_accuracy_score(truth, answers["linear"], k=5)
    assert scores["linear_loss"] == pytest.approx(theirs.log_loss(truth, answers["linear"]))


def test_a_rank_may_get_no_image_and_bad_or_unlabelled_ones_are_counted_apart():
    photo_folder("my photos", 23, ["ant", "bee"])
    photo_folder("val", 4, ["ant", "bee", "bee", ""])
    Path("val/bee/002.jpg").write_bytes(b"")
    settings = [
        "data.path=my photos",
        "model.backbone=resnet18",
        "optim.name=lars",
        "eval.enabled=true",
    ]
    settings += ["train.batch_size=7", "train.steps=2", "train.precision=bf16", "views.size=16"]
    output = forked.hpc(
        "train", *ON_CPUS, *settings, "views.blur_probability=0.5", "run.dir=run", ranks=2
    )
    assert "Skipping evaluation" in output

    words = ["evaluate", "run", "data.val_path=val", "train.precision=fp32", "--out"]
    assert "images left out: 1 bad, 1 unlabelled" in forked.hpc(*words, "one.json")
    forked.hpc(*words, "three.json", ranks=3)
    one, three = (json.loads(Path(name).read_text()) for name in ("one.json", "three.json"))
    assert one == three
    assert (one["images"], one["bad_images"], one["unlabelled_images"]) == (2, 1, 1)
    assert not Path("run/eval.json").exists()


def test_the_online_probe_changes_no_loss_and_is_the_same_on_any_ranks(exact_run):
    for ranks in (1, 2):
        forked.hpc(
            "train",
            *ON_CPUS,
            "eval.enabled=true",
            "eval.bank_size=50",
            f"run.dir={ranks}",
            ranks=ranks,
        )
    assert_same_losses("2", exact_run)
    one, two = (
        [(n["online_top1"], n.get("effective_rank")) for n in metrics(run)[1:-1]] for run in "12"
    )
    assert one == two


def test_a_collapse_is_warned_of_once():
    Path("flat.py").write_text(
        "from torch.nn import *\n"
        "def net(): return Sequential(AdaptiveAvgPool3d(1), Flatten(), Linear(1, 9, bias=False))"
    )
    words = ["model.backbone=flat:net", "train.steps=205", "train.batch_size=8", "views.size=8"]
    output = forked.hpc("train", *ON_CPUS, *words, "run.dir=run")
    assert output.count("may have collapsed: at step 100, the effective rank is 1.0") == 1
    assert output.count("may have collapsed") == 1


def test_a_classifier_learns_and_the_linear_protocol_leaves_the_encoder_alone():
    words = [
        "train",
        "supervised-mnist.yaml",
        "data.path=demo",
        "train.device=cpu",
        "log.report=false",
    ]
    forked.hpc(*words, "train.epochs=2", "run.dir=scratch", ranks=2)
    scores = [line["top1"] for line in metrics("scratch") if "top1" in line]
    assert (len(scores), scores[0] < 0.2, scores[-1] > 0.6) == (3, True, True)

    frozen = ["model.weights=scratch", "train.freeze_encoder=true", "train.label_fraction=0.1"]
    sgd = "optim={name: sgd, nesterov: true, lr: 0.3}"
    forked.hpc(*words, *frozen, sgd, "train.epochs=10", "eval.every_epochs=", "run.dir=linear")
    before, after = (
        torch.load(max(Path(run).glob("checkpoints/*")))["model"] for run in ("scratch", "linear")
    )
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "head.weight",
        "head.bias",
    ]
    assert (len(losses("linear")), metrics("linear")[-1]["top1"] > 0.6) == (4, True)
    output = forked.hpc("evaluate", "linear")
    assert f"classifier {metrics('linear')[-1]['top1']:.1%}, kNN" in output
