"""Scoring a model on the validation images, each of which counts exactly once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.errors import Problem
from hpc.state.live_status import ACCURACIES, headline_scores
from hpc.state.scores import crop_in_words, left_out_in_words
from hpc.storage.runfolder import FORMAT_VERSION
from pipelines.config import ViewsConfig
from train.data import targets
from train.data.sets import Data, renumbered
from train.distributed.world import World
from train.evaluation import features, metrics, probes, target_metrics
from train.evaluation.classifiers import CLASSIFIERS, head_outputs
from train.evaluation.features import Features
from train.evaluation.held_out import Selection
from train.network import Network

MOST_PROBABILITIES = 2**26
"""With more images times classes, only each image's predicted class is kept."""


@dataclass
class Scores:
    """The result of one evaluation. It is empty on every rank but 0."""

    summary: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    predictions: dict[str, NDArray[Any]] = field(default_factory=dict)
    bad: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each split, what is wrong with each bad image."""

    measured_on: dict[str, str] = field(default_factory=dict)

    def record(self, step: int) -> dict[str, Any]:
        """Return what goes in eval.json."""
        heading = {"format_version": FORMAT_VERSION, "step": step}
        return heading | self.summary | {"measured_on": self.measured_on, "details": self.details}


def score(
    network: Network, data: Data, world: World, chosen: Selection,
    between_batches: Callable[[], None] = lambda: None,
) -> Scores:  # fmt: skip
    """With an empty bank, kNN and the probe are left out."""
    assert data.val is not None
    recipe, in_bank, labelled = data.recipe, chosen.bank, chosen.queries
    bank = features.compute(network, recipe, data.train, in_bank, world, between_batches)
    queries = features.compute(network, recipe, data.val, labelled, world, between_batches)
    if world.rank != 0:
        return Scores()
    for key, found, asked in (("data.path", bank, in_bank), ("data.val_path", queries, labelled)):
        if len(asked) and not len(found.indices):
            name, reason = next(iter(found.bad.items()))
            raise Problem(f"no image of {key} can be scored. {name} is bad: {reason}.")
    judge = _judge if recipe.train.targets.kind == "class" else _judge_targets
    scores = judge(network, data, bank, queries)
    scores.measured_on = {
        "train": str(recipe.data.path),
        "val": str(recipe.data.validation),
        "fingerprint": chosen.fingerprint,
        "view": _view_in_words(recipe.views.scored),
    }
    if data.train.is_medical or data.val.is_medical:
        scores.measured_on["kind"] = "medical"
    if network.model.teachers:
        scores.measured_on["network"] = network.model.network
    scores.bad = {"train": bank.bad, "val": queries.bad}
    scores.predictions["names"] = np.array([data.val.name(at) for at in queries.indices.tolist()])
    scores.summary |= {
        "images": len(queries.indices),
        "bad_images": len(queries.bad),
        **chosen.left_out,
        "bank_images": len(bank.indices),
    }
    return scores


def _view_in_words(views: ViewsConfig) -> str:
    if views.kind == "foveated":
        windows = ", ".join(map(str, views.windows))
        return f"{views.eval_fixations} fixations of {views.size} px, with windows of {windows}"
    return "whole rows" if views.kind == "none" else crop_in_words(views.size, views.eval_crop)


def in_words(summary: dict[str, Any]) -> str:
    text = ", ".join(f"{title} {value}" for title, value in headline_scores(summary).items())
    return text + left_out_in_words(summary)


def table(summary: dict[str, Any]) -> str:
    if not ACCURACIES.keys() & summary.keys():
        return f"{summary['images']:,} images"
    columns = ("top1", "top5", "loss", "precision", "recall", "f1")
    lines = [f"{summary['images']:,} images".ljust(16) + "".join(f"{name:>10}" for name in columns)]
    for name in CLASSIFIERS:
        figures = [summary.get(_key(name, column)) for column in columns]
        if figures[0] is not None:
            cells = ("".rjust(10) if figure is None else f"{figure:10.4f}" for figure in figures)
            lines.append(ACCURACIES.get(_key(name, "top1"), name).ljust(16) + "".join(cells))
    return "\n".join(lines)


def _judge(network: Network, data: Data, bank: Features, queries: Features) -> Scores:
    assert data.val is not None
    supervised = network.model.classifies
    classes, bank_labels = renumbered(data.train, network.model.classes if supervised else ())
    truth = renumbered(data.val, classes)[1][queries.indices]
    taught = torch.tensor(bank_labels[bank.indices])
    known = probes.Bank(bank.rows, taught, len(classes), network.device)

    scores = Scores(details={"classes": classes})
    scores.predictions = {"classes": np.array(classes), "labels": truth}
    for name, classifier in CLASSIFIERS.items():
        if (predicted := classifier(network, known, queries.rows)) is None:
            continue
        probabilities, tuned = predicted
        found, whole = _collected(probabilities, truth, len(classes))
        summary, scores.details[name] = metrics.classification(found, truth, len(classes))
        scores.summary |= {_key(name, figure): value for figure, value in (tuned | summary).items()}
        examples = metrics.examples(found, truth, queries.indices)
        scores.details[name]["examples"] = [
            each | {"name": data.val.name(each["image"])} for each in examples
        ]
        scores.predictions[f"{name}_class"] = found.predicted
        if whole is not None:
            scores.predictions[name] = whole
    scores.summary.pop("knn_loss", None)  # It is infinite wherever the true class gets no vote.
    if (given := scores.predictions.get("classifier")) is not None:
        each = [target_metrics.average_precision(given[:, n], truth == n) for n in np.unique(truth)]
        scores.summary["average_precision"] = float(np.mean(each))
    return scores


def _collected(
    pieces: Iterable[torch.Tensor], truth: NDArray[np.int64], classes: int
) -> tuple[metrics.Answers, NDArray[Any] | None]:
    """Return the answers, and all the probabilities unless they are too many to keep."""
    found, kept, done = [], [], 0
    for piece in pieces:
        probabilities = np.pad(piece.numpy(), [(0, 0), (0, classes - piece.shape[1])])
        found.append(metrics.Answers.of(probabilities, truth[done : (done := done + len(piece))]))
        kept += [probabilities] * (len(truth) * classes <= MOST_PROBABILITIES)
    return metrics.Answers.joined(found), np.concatenate(kept) if kept else None


def _judge_targets(network: Network, data: Data, bank: Features, queries: Features) -> Scores:
    """Score yes-or-no answers or numbers."""
    assert data.val is not None
    kinds, outputs = data.recipe.train.targets, head_outputs(network, queries.rows)
    truth = targets.table(data.val.classes, kinds)[data.val.labels[queries.indices]]
    if kinds.kind == "regression":
        answers = outputs.numpy() * kinds.std + kinds.mean
        summary, each = target_metrics.regression(answers, truth)
    else:
        answers = outputs.sigmoid().numpy()
        summary, each = target_metrics.yes_or_no(answers, truth)
    predictions = {"classes": np.array(kinds.names), "labels": truth, "classifier": answers}
    return Scores(summary, {"classes": list(kinds.names), "targets": each}, predictions)


def _key(classifier: str, figure: str) -> str:
    if classifier != "classifier":
        return f"{classifier}_{figure}"
    return "val_loss" if figure == "loss" else figure  # "loss" marks a line of training.
