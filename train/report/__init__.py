"""report.html: one page about a run. This gathers its content, and `templates/` lays it out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hpc.errors import Problem
from hpc.process import logs
from hpc.settings import recipe
from hpc.state import best, comparing, intervals, overview
from hpc.state.metric_names import ACCURACIES, TITLES, headline_keys, headline_scores
from hpc.state.scores import Score, basis_in_words, by_set, left_out_in_words, of_run
from hpc.storage import files, history
from hpc.storage.runfolder import RunFolder
from pipelines import pictures
from train.checkpoints import weights
from train.data.privacy import Privacy
from train.data.sets import Data
from train.network import Network
from train.report import charts, neighbours, page, sets_shown

PACKAGES = ("python", "torch", "nvidia-dali", "nvidia_dali", "opencv", "numpy", "pillow", "timm")


def write(
    out: Path, folder: RunFolder, data: Data | None, network: Network | None, threads: int
) -> dict[str, str]:
    """Write the report, and return its charts as SVG, by name."""
    has_patients = data and (data.train.is_medical or any(each.is_medical for each in data.sets))
    privacy = Privacy(True) if has_patients else Privacy.of(folder.path)
    data = None if privacy.is_needed else data  # A name may be burnt into the pixels.
    lines = history.sample(folder.metrics)[0]
    record = privacy.score(files.read_json(folder.scores) or {})
    sets = [sets_shown.of(score, data) for score in by_set(record).values()]
    curves = charts.curves(lines)
    drawn = curves | ({"time": spent} if (spent := charts.time_spent(lines)) else {})
    for each in (each for each in sets if each.confusion):
        drawn[f"{each.score['set']}-confusion".lstrip("-")] = each.confusion
    page.write(
        out,
        "run.html",
        title=privacy.name(folder.path.name),
        has_patients=privacy.is_needed,
        status=folder.status(),
        figures=_figures(folder, lines, [each.score for each in sets]),
        compared=comparing.of_run(folder),
        verdict=best.in_words(folder),
        curves=curves,
        drawn=drawn,
        data=data,
        sets=sets,
        every_score=[*map(privacy.score, of_run(folder))],
        versions=_versions(folder),
        recipe=recipe.dump_to_share(recipe.load(str(folder.as_trained().path)), privacy.settings),
        headlines=_headlines,
        measured=lambda each: basis_in_words(each) + left_out_in_words(each),
        **_pictures(data, network, threads) if data else {},
    )
    return drawn


def _headlines(score: Score) -> str:
    shown = (f"{TITLES[x]} {intervals.with_its_interval(score, x)}" for x in headline_keys(score))
    return ", ".join(shown) + ", which chose the checkpoint" * ("chose_checkpoint" in score)


def _figures(folder: RunFolder, lines: charts.Lines, scores: list[Score]) -> dict[str, str]:
    """Return the figures at the top of the page, by their names."""
    status, trained = folder.status(), [line for line in lines if "loss" in line]
    figures = {
        f"{score['set']} {title}".lstrip() + " top-1" * (title in ACCURACIES.values()): value
        for score in scores
        for title, value in headline_scores(score).items()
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
