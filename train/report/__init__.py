"""report.html: one page about a run. This gathers its content, and `templates/` lays it out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hpc.errors import Problem
from hpc.process import logs
from hpc.settings import recipe
from hpc.state import overview
from hpc.state.live_status import ACCURACIES, headline_scores
from hpc.state.scores import basis_in_words, left_out_in_words, of_run
from hpc.storage import files, history
from hpc.storage.runfolder import RunFolder
from pipelines import pictures
from pipelines.stores.interface import Source
from train.checkpoints import weights
from train.data.privacy import Privacy
from train.data.sets import Data
from train.network import Network
from train.report import charts, neighbours, page

PACKAGES = ("python", "torch", "nvidia-dali", "nvidia_dali", "opencv", "numpy", "pillow", "timm")


def write(
    out: Path, folder: RunFolder, data: Data | None, network: Network | None, threads: int
) -> dict[str, str]:
    """Write the report, and return its charts as SVG, by name."""
    has_patients = data and any(each and each.is_medical for each in (data.train, data.val))
    privacy = Privacy(True) if has_patients else Privacy.of(folder.path)
    data = None if privacy.is_needed else data  # A name may be burnt into the pixels.
    lines = history.sample(folder.metrics)[0]
    scores = privacy.score(files.read_json(folder.scores) or {})
    details = scores.get("details", {})
    curves = charts.curves(lines)
    drawn = curves | ({"time": spent} if (spent := charts.time_spent(lines)) else {})
    content = _pictures(data, network, threads) if data else {}
    if best := next((name for name in ("classifier", "linear") if name in details), ""):
        own = details[best]
        drawn["confusion"] = charts.confusion(own["confusion"], details["classes"])
        present = [number for number, count in enumerate(own["support"]) if count]
        content["weakest"] = sorted(present, key=own["f1"].__getitem__)
        if data and data.val and _are_at_hand(own["examples"], data.val):
            content["examples"] = own["examples"]
    page.write(
        out,
        "run.html",
        title=privacy.name(folder.path.name),
        has_patients=privacy.is_needed,
        status=folder.status(),
        figures=_figures(folder, lines, scores),
        curves=curves,
        drawn=drawn,
        data=data,
        scores=scores,
        details=details,
        best=best,
        every_score=[*map(privacy.score, of_run(folder))],
        versions=_versions(folder),
        recipe=recipe.dump_to_share(recipe.load(str(folder.as_trained().path)), privacy.settings),
        headline_scores=headline_scores,
        measured=lambda each: basis_in_words(each) + left_out_in_words(each),
        **content,
    )
    return drawn


def _figures(folder: RunFolder, lines: charts.Lines, scores: Mapping[str, Any]) -> dict[str, str]:
    """Return the figures at the top of the page, by their names."""
    status, trained = folder.status(), [line for line in lines if "loss" in line]
    figures = {
        title + " top-1" * (title in ACCURACIES.values()): value
        for title, value in headline_scores(scores).items()
    }
    if trained:
        seconds = charts.seconds_spent(lines)
        rates = sorted(line["images_per_s"] for line in trained)
        figures |= {
            "loss": f"{trained[-1]['loss']:.3f}",
            "steps": f"{trained[-1]['step']:,} of {status.total_steps or 0:,}",
            "images/s": f"{rates[len(rates) // 2]:,.0f}",
            "time": logs.duration(sum(seconds.values())),
        }
    figures["restarts"] = str(status.restarts)
    if bad := len(files.read_lines(folder.bad_files)):
        figures["bad files"] = f"{bad:,}"
    if hours := overview.gpu_hours(status):
        figures["GPU hours"] = f"{hours:,.2f}"
    return figures


def _are_at_hand(examples: list[dict[str, Any]], source: Source) -> bool:
    """The scores may be of other images than data.val_path has now."""
    return all(
        each["image"] < len(source) and each.get("name") in (None, source.name(each["image"]))
        for each in examples
    )


def _pictures(data: Data, network: Network | None, threads: int) -> dict[str, Any]:
    loader = data.loader(data.train, network.device if network else torch.device("cpu"), threads)
    networks = {"Before training": network and _untrained(data, network), "After": network}
    shown = {when: each for when, each in networks.items() if each}
    return {
        "sheet": pictures.sheet(loader, data.plan(), 8),
        "legend": pictures.legend(data.recipe.views.pixels),
        "samples": shown and neighbours.sampled(shown, loader, data.recipe),
        "thumbnail_of": pictures.thumbnail,
    }


def _untrained(data: Data, network: Network) -> Network | None:
    """Return the network that the run began with, unless its first weights are not at hand."""
    first, wanted = Network(data.recipe, network.bound, network.model.classes), data.recipe.model
    try:
        if wanted.first_weights:
            weights.load_into(first.model, weights.read(wanted, data.recipe.eval.network))
    except (Problem, OSError):
        return None
    return first


def _versions(folder: RunFolder) -> Iterator[tuple[str, object]]:
    snapshot = files.read_json(folder.code / "snapshot.json") or {}
    git = snapshot.get("git") or {}
    commit = git.get("commit", "")[:12] + " with changes" * git.get("modified", False)
    yield "simclr-hpc", f"{snapshot.get('version', '')} {commit}"
    if snapshot.get("image"):
        yield "image", snapshot["image"]["path"]
    for file in sorted(folder.logs.glob("attempt-*/versions.json"))[-1:]:
        installed = files.read_json(file)
        yield from (
            (name, installed[name])
            for name in installed
            if name.lower().startswith(PACKAGES) and not name.startswith("python-")
        )
