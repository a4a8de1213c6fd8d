"""From the features of whole images to a set's metrics: for classes, for tags and for numbers."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.state.metric_names import key_of
from train.data import targets
from train.data.scored_sets import ScoredSet, renumbered
from train.evaluation import metrics, probes
from train.evaluation.features import Features
from train.evaluation.metrics import Answers, Classes, Metrics
from train.evaluation.probes import Bank
from train.network import Network

log = logging.getLogger(__name__)

EXAMPLES = 24
MOST_PROBABILITIES = 2**26
"""With more images times classes, only each image's predicted class is kept."""


@dataclass
class Judged:
    """A set's results before the bootstrap."""

    metrics: list[Metrics] = field(default_factory=list)
    tuned: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    predictions: dict[str, NDArray[Any]] = field(default_factory=dict)

    def add(self, predictor: str, own: Metrics) -> None:
        def named(counts: metrics.Floats) -> dict[str, metrics.Floats]:
            found = {key_of(predictor, name): x for name, x in own(counts).items()}
            found.pop("knn_loss", None)  # It is infinite wherever the true class gets no vote.
            return found

        self.metrics.append(named)


def judge(network: Network, scored: ScoredSet, bank: Features, queries: Features) -> Judged:
    """With an empty bank, only a supervised run's own head is judged."""
    of_task = _classes if scored.targets.kind == "class" else _tags_or_numbers
    return of_task(network, scored, bank, queries)


def has_a_head(network: Network, scored: ScoredSet) -> bool:
    """Whether the model's own last layer predicts this set's labels."""
    return network.model.classifies and not scored.name


def spread_over(count: int, most: int) -> list[int]:
    return sorted({*np.linspace(0, count - 1, most).astype(int).tolist()})


def _classes(network: Network, scored: ScoredSet, bank: Features, queries: Features) -> Judged:
    known = network.model.classes if has_a_head(network, scored) else ()
    classes, labels = renumbered(scored.train, known)
    truth = renumbered(scored.val, classes)[1][queries.indices]
    taught = Bank(bank.rows, torch.tensor(labels[bank.indices]), len(classes), network.device)
    judged = Judged(details={"classes": classes})
    judged.predictions = {"classes": np.array(classes), "labels": truth}
    for name, pieces in _predictions(network, scored, taught, queries.rows, judged):
        found, whole = _collected(pieces, truth, len(classes))
        own, details = metrics.classification(found, truth, len(classes))
        judged.add(name, own)
        judged.details[name] = details | {"examples": _examples(found, truth, scored, queries)}
        judged.predictions[f"{name}_class"] = found.predicted
        if whole is not None:
            judged.predictions[name] = whole
            columns = ((whole[:, each], truth == each) for each in np.unique(truth))
            more = ["average_precision"] * (name == "classifier")
            judged.add(name, metrics.ranking(columns, "auroc", *more)[0])
    for shots in network.model.recipe.eval.shots if len(bank.rows) else ():
        right = probes.from_few_labels(taught, queries.rows, torch.tensor(truth), shots)
        judged.add(f"{shots}shot", metrics.means(top1=right.numpy()))
    return judged


def _tags_or_numbers(
    network: Network, scored: ScoredSet, bank: Features, queries: Features
) -> Judged:
    kinds = scored.targets
    labels, truth = (
        targets.table(source.classes, kinds)[source.labels[found.indices]]
        for source, found in ((scored.train, bank), (scored.val, queries))
    )
    taught = Bank(bank.rows, torch.from_numpy(labels), len(kinds.names), network.device)
    judged = Judged(details={"classes": list(kinds.names)})
    judged.predictions = {"classes": np.array(kinds.names), "labels": truth}
    for name, pieces in _predictions(network, scored, taught, queries.rows, judged):
        answers = judged.predictions[name] = torch.cat(list(pieces)).numpy()
        own, judged.details["targets"] = (
            metrics.regression(answers, truth)
            if kinds.kind == "regression"
            else metrics.yes_or_no(answers, truth > 0)
        )
        judged.add(name, own)
    return judged


def _predictions(
    network: Network, scored: ScoredSet, bank: Bank, queries: torch.Tensor, judged: Judged
) -> Iterator[tuple[str, Iterable[torch.Tensor]]]:
    """Yield each predictor's name, and its probabilities or numbers for a few queries at a time."""
    if has_a_head(network, scored):
        pieces = queries.split(probes.rows_at_once(bank.outputs))
        yield "classifier", (_by_its_head(network, scored, rows) for rows in pieces)
    if not len(bank.rows):
        return
    yield "knn", probes.knn(bank, queries)
    is_ridge, width = scored.targets.kind == "regression", bank.rows.shape[1]
    outputs = len(bank.labels.unique()) if bank.has_classes else bank.outputs
    if width * (width if is_ridge else outputs) > probes.MOST_WEIGHTS:
        log.warning(
            f"{width:,} features for {outputs:,} outputs are too many for the linear probe."
        )
    elif is_ridge:
        yield "linear", probes.ridge(bank, queries)
    else:
        probabilities, judged.tuned["linear_lr"] = probes.linear(bank, queries)
        yield "linear", probabilities


def _by_its_head(network: Network, scored: ScoredSet, rows: torch.Tensor) -> torch.Tensor:
    """The logits are averaged over an image's views."""
    with network.frozen():
        views = rows.to(network.device).unflatten(1, (-1, network.model.width))
        logits: torch.Tensor = network.model.get_submodule("head")(views).mean(1).cpu().double()
    if (kinds := scored.targets).kind == "regression":
        return logits * logits.new_tensor(kinds.std) + logits.new_tensor(kinds.mean)
    return logits.softmax(1) if kinds.kind == "class" else logits.sigmoid()


def _collected(
    pieces: Iterable[torch.Tensor], truth: Classes, classes: int
) -> tuple[Answers, NDArray[Any] | None]:
    """Return the answers, and all the probabilities unless they are too many to keep."""
    found, kept, done = [], [], 0
    for piece in pieces:
        probabilities = np.pad(piece.numpy(), [(0, 0), (0, classes - piece.shape[1])])
        found.append(Answers.of(probabilities, truth[done : (done := done + len(piece))]))
        kept += [probabilities] * (len(truth) * classes <= MOST_PROBABILITIES)
    return Answers.joined(found), np.concatenate(kept) if kept else None


def _examples(
    found: Answers, truth: Classes, scored: ScoredSet, queries: Features
) -> list[dict[str, Any]]:
    """Return a few predictions for the report."""
    return [
        {
            "image": int(queries.indices[at]),
            "name": scored.val.name(int(queries.indices[at])),
            "truth": int(truth[at]),
            "predicted": int(found.predicted[at]),
            "confidence": round(float(found.confidence[at]), 4),
        }
        for at in spread_over(len(truth), EXAMPLES)
    ]
