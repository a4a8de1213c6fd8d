"""report.html: one page about a run, with nothing to load from anywhere else."""

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import torch

from hpc.errors import Problem
from hpc.process import logs
from hpc.settings import recipe
from hpc.state import overview
from hpc.state.live_status import headline_scores
from hpc.state.scores import basis_in_words, left_out_in_words, of_run
from hpc.storage import files, history
from hpc.storage.runfolder import RunFolder
from pipelines import pictures
from pipelines.loader import Loader
from pipelines.pixels import Pixels
from pipelines.reading.sources import Source
from train.checkpoints import weights
from train.data.sets import Data
from train.evaluation import scoring
from train.network import Network
from train.report import charts, neighbours, page

PACKAGES = ("python", "torch", "nvidia-dali", "nvidia_dali", "opencv", "numpy", "pillow", "timm")
STYLE = page.STYLE
MOST_PAIRS = 12


def write(
    out: Path, folder: RunFolder, data: Data | None, network: Network | None, threads: int
) -> dict[str, str]:
    """Write the report, and return its charts as SVG, by name."""
    lines, scores = history.sample(folder.metrics)[0], files.read_json(folder.scores) or {}
    details = scores.get("details", {})
    best = next((name for name in ("classifier", "linear") if name in details), "")
    drawn = charts.curves(lines)
    sections = {"Training": _charts(drawn, "A dashed line marks a restart.")}
    if spent := charts.time_spent(lines):
        drawn["time"] = spent
        sections["Where the time went"] = page.svg(spent)
    if data:
        sections |= _pictures(data, network, threads)
    if best:
        title = "the classifier" if best == "classifier" else "the linear probe"
        if data and data.val and _are_at_hand(details[best]["examples"], data.val):
            answers = _predictions(data, details[best]["examples"], details["classes"])
            sections["Predictions"] = f"<p>Of {title}, at step {scores['step']:,}.</p>{answers}"
        drawn["confusion"] = charts.confusion(details[best]["confusion"], details["classes"])
        table = _per_class(details[best], details["classes"])
        sections["Confusion"] = f'<div class="row">{page.svg(drawn["confusion"])}{table}</div>'
    if each := details.get("targets"):
        rows = zip(
            details["classes"], *([f"{x:.4g}" for x in own] for own in each.values()), strict=True
        )
        sections["Scores"] = page.table(rows, ("", *(name.replace("_", " ") for name in each)))
    if of_run(folder):
        sections["Every score"] = _every_score(folder)
    sections["Versions"] = page.table(_versions(folder))
    sections["Recipe"] = (
        f"<pre>{escape(recipe.dump_to_share(recipe.load(str(folder.as_trained().path))))}</pre>"
    )

    page.write(out, folder.path.name, _headline(folder, lines, scores), sections)
    return drawn


def _headline(folder: RunFolder, lines: list[dict[str, Any]], scores: Mapping[str, Any]) -> str:
    status, trained = folder.status(), [line for line in lines if "loss" in line]
    figures = {
        title + " top-1" * (title in scoring.TITLES.values()): value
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
    # A reason can quote any line of a log, and so a secret.
    notes = [f"The run is {status.state}. `hpc status` says why."] * bool(status.reason)
    notes += [f"Scored at step {scores['step']:,}, {_measured(scores)}."] if scores else []
    return page.cards(figures) + "".join(f"<p>{escape(note)}</p>" for note in notes)


def _measured(scores: Mapping[str, Any]) -> str:
    return basis_in_words(scores) + left_out_in_words(scores)


def _are_at_hand(examples: list[dict[str, Any]], source: Source) -> bool:
    """The scores may be of other images than data.val_path has now."""
    return all(
        each["image"] < len(source) and each.get("name") in (None, source.name(each["image"]))
        for each in examples
    )


def _every_score(folder: RunFolder) -> str:
    rows = (
        (
            f"{each['step']:,}",
            ", ".join(map(" ".join, headline_scores(each).items())),
            _measured(each),
        )
        for each in of_run(folder)
    )
    return page.table(rows, ("step", "scores", "measured"))


def _charts(drawn: Mapping[str, str], note: str) -> str:
    if not drawn:
        return "<p>No step has been logged yet.</p>"
    return f'<p>{note}</p><div class="row">{"".join(map(page.svg, drawn.values()))}</div>'


def _pictures(data: Data, network: Network | None, threads: int) -> dict[str, str]:
    loader = data.loader(data.train, network.device if network else torch.device("cpu"), threads)
    sheet = page.image(pictures.sheet(loader, data.plan(), 8), "views")
    pixels = data.recipe.views.pixels
    note = f"Images of the first batch, each followed by its views. {pictures.legend(pixels)}"
    sections = {"Views": f"<p>{note}</p>{sheet}"}
    return sections | (_without_labels(data, network, loader) if network else {})


def _without_labels(data: Data, network: Network, loader: Loader) -> dict[str, str]:
    networks = {"Before training": _untrained(data, network), "After": network}
    shown = {title: each for title, each in networks.items() if each}
    if not (samples := neighbours.sampled(list(shown.values()), loader, data.recipe)):
        return {}

    def pictures_of(groups: list[list[int]]) -> list[str]:
        pixels = data.recipe.views.pixels
        rows = ("".join(_thumbnail(data.train, at, 64, pixels) for at in own) for own in groups)
        return [f'<div class="near">{row}</div>' for row in rows]

    columns = "".join(
        f"<div><p><b>{title}</b>: an effective rank of {own.effective_rank():.1f}, of "
        f"{own.features.shape[1]:,} features.</p>{''.join(pictures_of(own.nearest()))}</div>"
        for title, own in zip(shown, samples, strict=True)
    )
    among, pairs = (
        f"among {len(samples[-1].indices):,} training images",
        samples[-1].near_duplicates(),
    )
    return {
        "Nearest neighbours": f"<p>By the cosine of the features, {among}.</p>"
        f'<div class="row">{columns}</div>',
        "Near-duplicates": f"<p>{len(pairs):,} pairs {among} have nearly the same features.</p>"
        f'<div class="row">{"".join(pictures_of(pairs[:MOST_PAIRS]))}</div>',
    }


def _untrained(data: Data, network: Network) -> Network | None:
    """Return the network that the run began with, unless its first weights are not at hand."""
    first, wanted = Network(data.recipe, network.bound, network.model.classes), data.recipe.model
    try:
        if wanted.first_weights:
            weights.load_into(first.model, weights.read(wanted))
    except (Problem, OSError):
        return None
    return first


def _predictions(data: Data, examples: list[dict[str, Any]], classes: list[str]) -> str:
    assert data.val is not None
    source, tiles = data.val, []
    for example in examples:
        predicted, truth = (escape(classes[example[key]]) for key in ("predicted", "truth"))
        caption = f"{predicted} {example['confidence']:.0%}"
        if example["predicted"] != example["truth"]:
            caption = f'<span class="wrong">{caption}<br>is {truth}</span>'
        picture = _thumbnail(source, example["image"], 84, data.recipe.views.pixels)
        tiles.append(f"<figure>{picture}<figcaption>{caption}</figcaption></figure>")
    return f'<div class="tiles">{"".join(tiles)}</div>'


def _per_class(details: Mapping[str, Any], classes: list[str], most: int = 15) -> str:
    present = [number for number, count in enumerate(details["support"]) if count]
    worst = sorted(present, key=details["f1"].__getitem__)[:most]
    figures = ("precision", "recall", "f1")
    rows = (
        (classes[n], *(f"{details[name][n]:.3f}" for name in figures), details["support"][n])
        for n in worst
    )
    return page.table(rows, ("weakest first", "precision", "recall", "F1", "images"))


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


def _thumbnail(source: Source, index: int, side: int, pixels: Pixels) -> str:
    return page.image(pictures.thumbnail(source, index, side, pixels), source.name(index))
