"""What releases have stored must open in every later one. Never remake the files in kept/.

`run` was stopped at step 4 of 12. Only its copy of the code and its list of packages are left out.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hpc import load_encoder
from hpc.settings import recipe
from hpc.state import best
from hpc.storage.runfolder import RunFolder
from pipelines.decoding import images
from pipelines.reading.sources import open_source
from pipelines.rendering import views
from pipelines.stores.index import Index
from tests import forked
from tests.driver import EXACT, ROOT, STOP_AT_FOUR, hpc, losses, photo, photo_folder, status


def for_each_sample_with(part):
    samples = [found.parent for found in sorted(ROOT.glob(f"tests/kept/*/{part}"))]
    return pytest.mark.parametrize("kept", samples, ids=lambda sample: sample.name)


@for_each_sample_with("run")
@pytest.mark.slow
def test_a_stopped_run_goes_on_as_it_would_have(kept):
    shutil.copytree(kept / "run", "run")
    assert (status("run")["state"], status("run")["step"]) == ("stopped", 4)
    moved = [f"data.path={path}" for path in kept.glob("images*")]
    forked.hpc("report", "run", *moved)
    output = hpc("submit", "run", *moved)
    assert "Going on from step 4" in output
    first_log = (kept / "run/logs/attempt-001/rank-0.log").read_text()
    assert re.search(r"views by \w+", first_log)[0] in output
    unbroken = map(json.loads, (kept / "unbroken-metrics.jsonl").read_text().splitlines())
    # Another CPU may round a pixel the other way.
    assert losses("run") == pytest.approx([n["loss"] for n in unbroken if "loss" in n], abs=1e-3)


@for_each_sample_with("shards")
def test_shards_and_their_index_open(kept):
    source, index = open_source(kept / "shards", "train"), Index.read(kept / "shards.index")
    assert [source.classes[label] for label in source.labels] == ["ant", "ant", "bee"]
    assert (index.classes, list(index.labels)) == (["ant", "bee"], [0, 0, 1])
    for number, seed in enumerate((0, 2, 1)):
        content = Path(kept, "shards", index.shards[index.shard[number]][0]).read_bytes()
        by_index = images.decode(content[index.offset[number] :][: index.size[number]])
        assert by_index == images.picture(source.read(number))
        np.testing.assert_allclose(by_index, photo(seed, 8, 9 + seed), atol=2)


@pytest.mark.slow
def test_a_run_that_has_measured_nothing_keeps_the_first_releases_pixels():
    drawing = np.zeros((12, 12, 4), np.uint8)
    drawing[4:8, :, 3] = 255
    photo_folder("set", 4)
    Image.fromarray(drawing).save("set/drawing.png")
    Image.fromarray(np.arange(144, dtype="u2").reshape(12, 12) * 28).save("set/deep.png")
    words = [*EXACT, "train.device=cpu", "data.path=set", "train.batch_size=2", "run.dir=run"]
    forked.hpc("train", *words, "model.backbone=torch.nn:Flatten", prelude=STOP_AT_FOUR, expect=75)
    Path("run/data/measured.json").unlink()
    forked.hpc("train", "run")
    forked.hpc("embed", "run", "set", "--out=seen.npz")
    seen = (
        np.load("seen.npz")["features"].reshape(-1, 3, 144)[-2:, 0] * views.STD[0] + views.MEAN[0]
    )
    np.testing.assert_allclose(seen, [(np.arange(144) * 28 / 257).round(), [0] * 144], atol=1e-3)


def test_a_run_that_was_forced_has_its_earlier_recipe_and_its_private_keys():
    run = ROOT / "tests/kept/forced-on-a-store/run"
    assert [load_encoder(run, step)[1].config.size for step in (2, 4)] == [8, 12]
    assert recipe.load(str(run)).container.env == {"ANY": "value"}


def test_a_run_has_its_best_checkpoint_and_its_resamples():
    run = RunFolder(ROOT / "tests/kept/distilled/run")
    assert run.require_checkpoint("best") == 3
    assert "Against the random weights: +4.1 [+1.1, +6.9] better" in best.in_words(run)
