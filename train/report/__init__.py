"""report.html: one page about a run, with nothing to load from anywhere else."""

import base64
import io
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from hpc.process import logs
from hpc.state.live_status import headline_scores
from hpc.storage import files, history
from hpc.storage.runfolder import RunFolder
from pipelines import pictures
from pipelines.pixels import Pixels
from pipelines.reading.sources import Source
from train.data import Data
from train.encoders.network import Network
from train.evaluation import scoring
from train.report import charts, neighbours

PACKAGES = ("python", "torch", "nvidia-dali", "nvidia_dali", "opencv", "numpy", "pillow", "timm")
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin: 2rem 0 .3rem; border-bottom: 1px solid #dde2e8; }
p { color: #556070; margin: .3rem 0 .6rem; }
img { max-width: 100%; }
.row { display: flex; flex-wrap: wrap; gap: .8rem 1.6rem; align-items: start; }
.tiles { display: flex; flex-wrap: wrap; gap: .6rem; }
figure { margin: 0; width: 84px; font-size: 12px; line-height: 1.3; overflow-wrap: anywhere; }
.wrong { color: #b3261e; }
.figure b { display: block; font-size: 1.6rem; }
.near img:first-child { margin-right: .5rem; outline: 2px solid #2563eb; }
td, th { padding: .05rem 1rem .05rem 0; text-align: left; }
pre { background: #f4f6f8; padding: 1rem; overflow-x: auto; }
"""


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
        sections["Where the time went"] = _svg(spent)
    if data:
        sections |= _pictures(data, network, threads)
    if best:
        title = "the classifier" if best == "classifier" else "the linear probe"
        if data and data.val:
            answers = _predictions(data, details[best]["examples"], details["classes"])
            sections["Predictions"] = f"<p>Of {title}, at step {scores['step']:,}.</p>{answers}"
        drawn["confusion"] = charts.confusion(details[best]["confusion"], details["classes"])
        table = _per_class(details[best], details["classes"])
        sections["Confusion"] = f'<div class="row">{_svg(drawn["confusion"])}{table}</div>'
    if each := details.get("targets"):
        rows = zip(
            details["classes"], *([f"{x:.4g}" for x in own] for own in each.values()), strict=True
        )
        sections["Scores"] = _table(rows, ("", *(name.replace("_", " ") for name in each)))
    sections["Versions"] = _table(_versions(folder))
    sections["Recipe"] = f"<pre>{escape(folder.config.read_text(errors='replace'))}</pre>"

    name = escape(folder.path.name)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{name}</title><style>{STYLE}</style><h1>{name}</h1>",
        _headline(folder, lines, scores),
        *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items()),
        "</html>",
    ]
    files.write_text(out, "\n".join(page).encode(errors="replace").decode())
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
    cards = (f'<div class="figure"><b>{value}</b>{name}</div>' for name, value in figures.items())
    why = f"<p>{status.state}: {escape(status.reason)}</p>" if status.reason else ""
    return f'{why}<div class="row">{"".join(cards)}</div>'


def _charts(drawn: Mapping[str, str], note: str) -> str:
    if not drawn:
        return "<p>No step has been logged yet.</p>"
    return f'<p>{note}</p><div class="row">{"".join(map(_svg, drawn.values()))}</div>'


def _pictures(data: Data, network: Network | None, threads: int) -> dict[str, str]:
    loader = data.loader(data.train, network.device if network else torch.device("cpu"), threads)
    sheet = _image(pictures.sheet(loader, data.plan(), 8), "views")
    pixels = data.recipe.views.pixels
    note = f"Images of the first batch, each followed by its views. {pictures.legend(pixels)}"
    sections = {"Views": f"<p>{note}</p>{sheet}"}
    if network:
        among, found = neighbours.find(network, loader, data.recipe)
        rows = (
            "".join(_thumbnail(data.train, index, 64, pixels) for index in indices)
            for indices in found
        )
        body = "".join(f'<div class="near">{row}</div>' for row in rows)
        note = f"<p>By the cosine of the features, among {among:,} training images.</p>"
        sections["Nearest neighbours"] = f'{note}<div class="row">{body}</div>'
    return sections


def _predictions(data: Data, examples: list[dict[str, Any]], classes: list[str]) -> str:
    assert data.val is not None
    source, tiles = data.val, []
    for example in (each for each in examples if each["image"] < len(source)):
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
    return _table(rows, ("weakest first", "precision", "recall", "F1", "images"))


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


def _table(rows: Iterator[tuple[object, ...]], heading: tuple[str, ...] = ()) -> str:
    top = "".join(f"<th>{name}</th>" for name in heading)
    body = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in (top, *body) if row) + "</table>"


def _thumbnail(source: Source, index: int, side: int, pixels: Pixels) -> str:
    return _image(pictures.thumbnail(source, index, side, pixels), source.name(index))


def _image(image: Image.Image, title: str) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=90)
    return _embedded("image/jpeg", content.getvalue(), title)


def _svg(text: str) -> str:
    return _embedded("image/svg+xml", text.encode(errors="replace"), "chart")


def _embedded(kind: str, content: bytes, title: str) -> str:
    source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img src="{source}" alt="{escape(title)}" title="{escape(title)}">'
