import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, metrics, photo_folder
from train.report import page as pages

ON_CPUS = [*EXACT, "train.device=cpu"]


def marked_steps(page, run):
    """Return the step of each dashed line in the first chart, which has a dot for each step."""
    chart = base64.b64decode(re.search(r'svg\+xml;base64,(.*?)"', page)[1]).decode()
    dots = [float(x) for x in re.findall(r'<use [^>]* x="([\d.]+)"[^>]*fill: #1f77b4', chart)]
    dashed = [float(x) for x in re.findall(r'<path d="M ([\d.]+) [^>]*stroke-dasharray', chart)]
    return np.interp(dashed, dots, [line["step"] for line in metrics(run) if "loss" in line])


def test_the_report_is_one_page_with_restarts_marked_and_names_kept_as_text():
    photo_folder("photos", 12, ["<script>", "$\\frac$ \u732b"])
    photo_folder("val", 6, ["<script>", "$\\frac$ \u732b"], first_seed=12)
    words = [
        "data.path=photos",
        "data.val_path=val",
        "eval.enabled=true",
        "train.batch_size=6",
        "run.dir=<b>",
    ]
    forked.hpc("train", *ON_CPUS, *words, prelude=STOP_AT_FOUR, expect=75)
    forked.hpc("train", "<b>")
    assert [line["step"] for line in metrics("<b>") if "startup_s" in line] == [1, 5]
    forked.hpc("report", "<b>")
    page = Path("<b>/report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Did it help?", "Training", "Where the time went", "Views", "Nearest neighbours",
        "Near-duplicates", "Predictions", "Confusion", "Every score", "Versions", "Recipe",
    ]  # fmt: skip
    assert marked_steps(page, "<b>") == pytest.approx([5])
    assert pages.is_ours(Path("<b>/report.html"))
    assert "<h1>&lt;b&gt;</h1>" in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}

    shutil.rmtree("photos")
    assert "the report has no pictures" in forked.hpc("report", "<b>", "--out=bare.html")
    assert "<h2>Confusion" in Path("bare.html").read_text()


def test_a_page_of_an_earlier_release_may_be_replaced_and_another_page_may_not():
    Path("earlier.html").write_text(
        '<!doctype html><html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<title>run</title><style>\n"
        "body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; }"
    )
    Path("other.html").write_text("<title>run</title><style>\nbody { font: 15px/1.5 serif; }")
    assert pages.is_ours(Path("earlier.html"))
    assert not pages.is_ours(Path("other.html"))
