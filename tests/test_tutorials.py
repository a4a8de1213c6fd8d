"""Each tutorial's own commands, with settings added that make them quick."""

import json
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest

from hpc import load_encoder
from tests import forked
from tests.driver import blocks, clothes_folder, hpc, photo_folder
from tests.pipelines.stores.large_images import on_glass, slide
from tests.train.encoders.test_released import fetched
from tests.train.evaluation.test_masks import png, scene, write

QUICK = ["train.device=cpu", "train.batch_size=8", "train.steps=2", "log.trackers=[]"]
HERE = ["cluster.launcher=local", "cluster.tasks_per_node=1"]


def follow(page, added, call=forked.hpc, submit=hpc):
    """Run the page's lines, and return what each command printed last."""
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text)
    said = {}
    for line in "".join(blocks(page, "sh")).splitlines():
        if not (found := re.fullmatch(r"python -m hpc[ .](.*)", line)):
            Path(line.removeprefix("mkdir ")).mkdir()
            continue
        name, *words = shlex.split(found[1])
        said[name] = (submit if name == "submit" else call)(name, *words, *added.get(name, ()))
    return said


@pytest.mark.slow
@pytest.mark.long
def test_from_unlabelled_images_to_a_table_of_three_models():
    fetched("hf/facebook/dinov2-small")
    photo_folder("unlabelled", 8)
    clothes_folder("species/train", 24), clothes_folder("species/val", 12, first=24)
    for number in range(10):
        for folder, values in zip(("images", "masks"), scene(number), strict=True):
            write(f"organs/{folder}/{number}.png", png(values))

    def call(name, *words):
        small = ["views.size=56", "views.eval_size=56", "train.device=cpu"]
        if name != "submit":
            return forked.hpc(name, *words, *small * (name == "evaluate"))
        more = ["method.teacher_size=28"] * ("small.yaml" in words)
        return hpc(name, *words, *small, *QUICK, *HERE, "log.report=false", *more)

    said = follow("tutorials/adapting.md", {}, call, call)
    table = said["status"].partition("MODEL")[2]
    assert re.match(r" +species/knn_top1 +organs/miou\nreleased ", table)
    scored, compared = r"[\d.]+% \[.*?\]", r"[+-][\d.]+ \[.*?\] (better|worse|no clear difference)"
    for name in ("adapted", "distilled"):
        row = rf"{name}, step \d \(best\) +{scored} \* +{scored}\n +{compared} +{compared}"
        assert re.search(row, table), table
    assert "organs/miou" in Path("study/report.html").read_text()
    first = json.loads(next(Path("study/adapted/scores").glob("step-00000000*")).read_text())
    released = json.loads(Path("study/released.json").read_text())
    assert all(first[key] == released[key] for key in ("species/linear_loss", "organs/miou"))
    for number, words in enumerate((["adapted"], ["study/adapted", "--step=best"])):
        forked.hpc("embed", *words, "unlabelled", f"--out={number}.npz")
    np.testing.assert_allclose(*(np.load(f"{n}.npz")["features"] for n in "01"), atol=1e-5)
    images = {"images": np.zeros((1, 3, 56, 56), "f4")}
    assert onnxruntime.InferenceSession("small.onnx").run(None, images)[0].shape == (1, 512)


@pytest.mark.slow
@pytest.mark.long
def test_slides_to_an_adapted_model_and_their_features():
    fetched("hf/facebook/dinov2-small")
    pixels = on_glass(0)
    slide("slides/ant/coarse.svs", pixels)
    slide("slides/bee/fine.svs", pixels.repeat(2, 0).repeat(2, 1), microns=0.25)
    small = ["data.tile_size=32", "views.size=28", "views.eval_size=28"]
    added = {"preview": small, "submit": [*small, *QUICK, *HERE]}
    said = follow("tutorials/slides.md", added)
    assert "has 72 tiles in 2 files" in said["submit"]
    exec(blocks("tutorials/slides.md", "python")[0], {})
    with h5py.File("features/coarse.h5") as coarse, h5py.File("features/fine.h5") as fine:
        np.testing.assert_array_equal(fine["coords"], 2 * coarse["coords"][:])
        np.testing.assert_allclose(fine["features"], coarse["features"], atol=1e-3)
        assert fine["coords"].attrs["patch_size_level0"] == 64
        (x, y), features = coarse["coords"][9], coarse["features"][9]
    encoder, preprocess = load_encoder("adapted")
    expected = encoder(preprocess(pixels[y : y + 32, x : x + 32])[None])[0].detach()
    np.testing.assert_allclose(features, expected, atol=0.15)
    forked.hpc("export", "adapted", "--out=adapted.pt")
    keys = ["data.tile_size=32", "data.tile_resolution=0.5"]
    forked.hpc("embed", "adapted.pt", "slides", *keys, "--out=all.npz", ranks=2)
    whole = np.load("all.npz")
    assert (Path(whole["files"][9]).name, whole["coords"][9].tolist()) == ("coarse.svs", [x, y])
    np.testing.assert_allclose(whole["features"][9], features, atol=1e-3)
    Path("features/fine.h5").write_text("mine")
    assert "fine.h5 exists" in forked.hpc("embed", "adapted", "slides", "--out=features", expect=2)


@pytest.mark.slow
def test_multi_band_data_to_onnx_which_gives_the_features_of_embed():
    Path("tiles").mkdir()
    tiles = np.random.default_rng(0).integers(0, 4000, (9, 16, 16, 12), np.uint16)
    tiles[8] = tiles[3]
    for number, tile in enumerate(tiles):
        np.save(f"tiles/{number}.npy", tile)
    follow("tutorials/bands.md", {"submit": [*QUICK, *HERE, "views.size=16"]})
    page = Path("run/report.html").read_text()
    assert all(text in page for text in ("Before training", "effective rank", "1 pairs among 9"))

    session = onnxruntime.InferenceSession("encoder.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["simclr-hpc"])["preprocessing"]
    black, white = np.transpose(steps["range"])
    scaled = ((tiles[..., steps["channels"]] - black) / (white - black) - steps["mean"]) / steps[
        "std"
    ]
    expected = np.load("features.npz")["features"]
    for count in (1, 9):
        (found,) = session.run(None, {"images": np.moveaxis(scaled[:count], -1, 1).astype("f4")})
        np.testing.assert_allclose(found, expected[:count], rtol=1e-3, atol=1e-5)
    forked.hpc("embed", "run", "tiles/4.npy", "--out=one.npz")
    np.testing.assert_allclose(np.load("one.npz")["features"], expected[4:5], rtol=1e-3, atol=1e-5)
