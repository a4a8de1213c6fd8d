"""The report's charts, as SVG."""

import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from hpc.process import logs
from hpc.state.scores import in_set

Lines = Sequence[Mapping[str, Any]]

MOST_POINTS = 1000
MOST_NAMED_CLASSES = 25
CURVES = {
    "loss": {"loss": "training", "val_loss": "validation"},
    "learning rate": {"lr": ""},
    "accuracy": {
        "contrastive_top1": "contrastive",
        "online_top1": "online probe",
        "train_top1": "training",
        "knn_top1": "kNN",
        "linear_top1": "linear",
        "top1": "validation",
    },
    "precision and recall": {
        "average_precision": "average precision",
        "f1": "F1",
        "knn_average_precision": "kNN AP",
        "linear_average_precision": "linear AP",
    },
    "error": {
        "mae": "mean absolute",
        "rmse": "root mean square",
        "knn_rmse": "kNN RMSE",
        "linear_rmse": "linear RMSE",
    },
    "masks": {"miou": "mIoU", "pixel_accuracy": "pixel accuracy"},
    "effective rank": {"effective_rank": "features", "projection_rank": "projections"},
    "spread": {"feature_spread": "features", "projection_spread": "projections"},
    "images a second": {"images_per_s": ""},
    "share of time waiting for data": {"data_wait_fraction": ""},
}


def curves(lines: Lines) -> dict[str, str]:
    restarts = [line["step"] for line in lines if "startup_s" in line][1:]
    keys, drawn = {key for line in lines for key in line}, {}
    sets = sorted({key.rpartition("/")[0] for key in keys})
    for name, (title, series) in itertools.product(sets, CURVES.items()):
        if not (labels := {key: x for key, x in in_set(name, series).items() if key in keys}):
            continue
        axes = _axes(title := f"{name} {title}".lstrip(), 3.7, 2.5)
        for key, label in labels.items():
            _plot(axes, [line for line in lines if key in line], key, label)
        if len(axes.lines) > 1:
            axes.legend(frameon=False, fontsize=7)
        for step in restarts:
            axes.axvline(step, color="gray", linestyle="--", linewidth=0.8)
        axes.set_xlabel("step", fontsize=8)
        axes.set_ylim(bottom=None if title == "loss" else 0)
        drawn[title.replace(" ", "-")] = _svg(axes)
    return drawn


def _plot(axes: Axes, lines: Lines, key: str, label: str) -> None:
    """A score's 95% interval is a band around it."""
    points = thinned([(line["step"], line[key]) for line in lines])
    (curve,) = axes.plot(*points, "o-" if len(lines) < 20 else "-", label=label, lw=1.2, ms=4)
    ends = ("step", f"{key}_low", f"{key}_high")
    if band := [[line[each] for each in ends] for line in lines if ends[1] in line]:
        axes.fill_between(*np.transpose(band), color=curve.get_color(), alpha=0.15, lw=0)


def seconds_spent(lines: Lines) -> dict[str, float]:
    """Work that a crash undid, and time in the queue, are not in the metrics."""
    trained = [line for line in lines if "loss" in line]
    steps = np.diff([0, *(line["step"] for line in trained)])
    took_s = steps * [line["step_s"] for line in trained]
    waited_s = float(took_s @ [line["data_wait_fraction"] for line in trained])
    return {
        "learning": float(took_s.sum()) - waited_s,
        "waiting for data": waited_s,
        "scoring": sum(line.get("eval_s", 0) for line in lines),
        "starting": sum(line.get("startup_s", 0) for line in lines),
    }


def time_spent(lines: Lines) -> str | None:
    seconds = seconds_spent(lines)
    if not (total := sum(seconds.values())):
        return None
    axes = _axes("", 8, 1.3)
    bars = axes.barh(list(seconds), list(seconds.values()))
    labels = [f"{logs.duration(each)} ({each / total:.0%})" for each in seconds.values()]
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.set(xticks=[], xlim=(0, 1.2 * max(seconds.values())))
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()
    return _svg(axes)


def confusion(cells: Sequence[Sequence[int]], classes: Sequence[str]) -> str:
    """`cells` holds the true class, the predicted one and a count."""
    truth, predicted, counts = np.transpose(cells)
    shares = counts / np.bincount(truth, counts)[truth]
    side = min(len(classes), MOST_POINTS)
    picture = np.zeros((side, side), np.float32)
    np.maximum.at(picture, (truth * side // len(classes), predicted * side // len(classes)), shares)
    axes = _axes("", 5.5, 5)
    axes.imshow(picture, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="predicted", ylabel="true class")
    if len(classes) <= MOST_NAMED_CLASSES:
        names = [name.encode(errors="replace").decode()[:20] for name in classes]
        axes.set_xticks(range(side), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(side), names, parse_math=False)
        for row, column, count, share in zip(truth, predicted, counts, shares, strict=True):
            color = "white" if share > 0.5 else "black"
            axes.text(column, row, count, ha="center", va="center", fontsize=7, color=color)
    return _svg(axes)


def colors(count: int) -> list[str]:
    """Return colours that can be told apart, or with many, that run from the best to the worst."""
    palette = matplotlib.colormaps["tab10" if count <= 10 else "viridis"]
    places = range(count) if count <= 10 else np.linspace(0, 0.95, count)
    return [to_hex(palette(place)) for place in places]


def class_colors(count: int) -> list[str]:
    return [
        to_hex(matplotlib.colormaps["tab20"](2 * at % 20 + at // 10 % 2)) for at in range(count)
    ]


def overlaid(title: str, series: Sequence[tuple[Any, str]]) -> str:
    """Each series is its steps and values, and its colour."""
    axes = _axes(title, 3.7, 2.7)
    for (steps, values), color in series:
        axes.plot(steps, values, "o-" if len(steps) < 20 else "-", color=color, lw=1, ms=3)
    axes.set_xlabel("step", fontsize=8)
    return _svg(axes)


def against(
    setting: str,
    score: str,
    points: Sequence[tuple[Any, float, str]],
    baselines: Mapping[str, float],
) -> str:
    """Each point is a run's value of the setting, its score and its colour."""
    given, scores, own_colors = zip(*points, strict=True)
    axes = _axes(score, 3.7, 2.7)
    if all(type(value) in (int, float) for value in given) and setting != "run.seed":
        places = np.array(given, float)
        if places.min() > 0 and places.max() >= 10 * places.min():
            axes.set_xscale("log")
        if len(ticks := np.unique(places)) <= 6:
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
    else:
        names, places = np.unique([str(value)[-24:] for value in given], return_inverse=True)
        axes.set_xticks(
            range(len(names)), names, rotation=30 * (len("".join(names)) > 36), parse_math=False
        )
        axes.set_xlim(-0.5, len(names) - 0.5)
    distinct = np.unique(places)
    means = [np.mean(scores, where=places == at) for at in distinct]
    axes.plot(distinct, means, color="gray", lw=1)
    axes.scatter(places, scores, c=own_colors, s=18, zorder=3)
    for name, value in baselines.items():
        axes.axhline(value, color="black", linestyle="--", lw=0.8)
        at_the_left = axes.get_yaxis_transform()
        axes.text(0.01, value, name, transform=at_the_left, va="top", fontsize=7, parse_math=False)
    axes.set_xlabel(setting, fontsize=8, parse_math=False)
    return _svg(axes)


def thinned(points: list[tuple[int, float]], most: int = MOST_POINTS) -> Any:
    """Average neighbours, so that a long run's page stays small."""
    groups = np.array_split(np.array(points), min(len(points), most))
    return np.transpose([group.mean(0) for group in groups])


def _axes(title: str, width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").add_subplot()
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    # The browser draws the text, and has fonts for scripts that matplotlib lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        axes.figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
