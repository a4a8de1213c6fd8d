import re
import shutil
from pathlib import Path

from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, metrics, photo_folder

ON_CPUS = [*EXACT, "train.device=cpu"]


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
        "Training", "Where the time went", "Views", "Nearest neighbours", "Near-duplicates",
        "Predictions", "Confusion", "Every score", "Versions", "Recipe",
    ]  # fmt: skip
    assert "<h1>&lt;b&gt;</h1>" in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}

    shutil.rmtree("photos")
    assert "the report has no pictures" in forked.hpc("report", "<b>", "--out=bare.html")
    assert "<h2>Confusion" in Path("bare.html").read_text()
