"""Label masks in each way that people store them, and their scores."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hpc.errors import InputError
from hpc.settings import recipe
from pipelines.decoding import masks
from tests import forked
from train.data.sets import Data

COLORS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (224, 224, 192)], np.uint8)


def scene(seed, noise=0):
    """Return an image of two boxes, and its mask. The top rows are to be ignored."""
    random, mask = np.random.default_rng(seed), np.zeros((48, 64), np.uint8)
    for label in (1, 2):
        top, left = random.integers(0, 28, 2)
        mask[top : top + 20, left : left + 30] = label
    pixels = COLORS[mask] + random.normal(0, noise + 1, (12, 16, 3)).repeat(4, 0).repeat(4, 1)
    mask[:3] = 255
    return pixels.clip(0, 255).astype(np.uint8), mask


def png(values):
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(
        content := io.BytesIO(), "PNG"
    )
    return content.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def scenes_folder(top, count, as_file=png, noise=0):
    for seed in range(count):
        (image, mask), split = scene(seed, noise), "val" if seed % 4 == 3 else "train"
        write(f"{top}/{split}/{seed:02}.png", png(image))
        write(f"{top}/{split}annot/{seed:02}.png", as_file(mask))
    return f"{{path: {top}, masks: annot}}"


def in_colors(mask):
    return COLORS[np.minimum(mask, 3)]


def with_a_palette(mask):
    picture = Image.fromarray(mask).convert("P")
    picture.putpalette(in_colors(np.arange(256)).tobytes())
    return png(picture)


def with_its_own_palette(mask):
    order = np.random.default_rng(int(mask.sum())).permutation(4).astype(np.uint8)
    picture = Image.fromarray(order[np.minimum(mask, 3)]).convert("P")
    picture.putpalette(COLORS[order.argsort()].tobytes())
    return png(picture)


def stored_as(way):
    images, labels = map(np.stack, zip(*map(scene, range(8)), strict=True))
    splits = np.where(np.arange(8) % 4 == 3, "val", "train")
    if way == "list":
        scenes_folder("set", 8)
        rows = (f"{x}annot/{n:02}.png;{x}/{n:02}.png;{x}\n" for n, x in enumerate(splits))
        Path("set/all.csv").write_text("truth;image;split\n" + "".join(reversed(list(rows))))
        return "{path: set/all.csv, masks: truth}"
    if way == "npz":
        arrays = {"images": images, "masks": labels}
        both = {f"{x}_{name}": arrays[name][splits == x] for name in arrays for x in {*splits}}
        np.savez("set.npz", **both)
        return "{path: set.npz, masks: masks}"
    if way == "held out":
        np.savez("set.npz", images=images, seg=labels[..., None].astype(np.float32))
        return "{path: set.npz, masks: seg, val_fraction: 0.25}"
    if way == "parquet":
        columns = {"image": [*map(png, images)], "annotation": [*map(png, labels)], "split": splits}
        pq.write_table(pa.table(columns), "set.parquet")
        return "{path: set.parquet, masks: annotation}"
    if way == "tar":
        with tarfile.open("set.tar", "w") as tar:
            for number, pair in enumerate(zip(images, labels, strict=True)):
                for ending, values in zip(("png", "seg.png"), pair, strict=True):
                    write(f"{number}.{ending}", png(values))
                    tar.add(f"{number}.{ending}")
        return "{path: set.tar, masks: seg.png, val_fraction: 0.25}"
    return scenes_folder("set", 8, {"folder": png, "palette": with_a_palette}[way])


def opened(keys, *more):
    settings = recipe.load("simclr.yaml", [f"eval.sets.a={keys}", *more])
    settings.check_sets()
    return Data.open(settings, scoring=True).sets[1]


@pytest.mark.parametrize("way", ["folder", "palette", "list", "npz", "held out", "parquet", "tar"])
def test_each_image_gets_its_own_mask_however_they_are_stored(way):
    scored = opened(stored_as(way))
    expected = {image.tobytes(): mask for image, mask in map(scene, range(8))}
    for split, source in (("train", scored.train), ("val", scored.val)):
        for index in range(len(source)):
            data = source.read(index).data
            image = np.asarray(Image.open(io.BytesIO(data))) if data.ndim == 1 else data
            mask = expected.pop(image.tobytes()).astype(int)
            found = scored.masks[split].read(index)
            np.testing.assert_array_equal(found, np.where(mask == 255, -1, mask))
    assert (expected, len(scored.val)) == ({}, 2)


@pytest.mark.parametrize("as_file", [lambda mask: png(in_colors(mask)), with_its_own_palette])
def test_colours_are_classes_and_one_can_be_ignored(as_file):
    scored = opened(scenes_folder("set", 8, as_file), "eval.sets.a.ignore_label=#E0E0C0")
    found, mask = scored.masks["val"].read(0), scene(3)[1]
    names = [{*map(masks.name_of, found[mask == label].tolist())} for label in (0, 2, 255)]
    assert names == [{"#c82828"}, {"#2828c8"}, {"-1"}]


def test_tiles_have_their_part_of_the_mask_and_their_file_as_a_group():
    tiles = ["eval.sets.a={tile_size: 16, tile_min_content: 0, target: masks}"]
    scored = opened(scenes_folder("set", 8), *tiles)
    np.testing.assert_array_equal(scored.masks["val"].read(12 + 5), scene(7)[1][16:32, 16:32])
    assert np.unique(scored.groups, return_counts=True)[1].tolist() == [12, 12]


def test_255_is_the_foreground_beside_0_alone_and_a_question_among_greys():
    binary = scenes_folder("binary", 8, lambda mask: png((mask == 1) * np.uint8(255)))
    assert {*opened(binary).masks["val"].read(0).ravel()} == {0, 255}
    greys = scenes_folder("greys", 8, lambda mask: png(np.where(mask == 1, 128, mask // 2 * 255)))
    with pytest.raises(InputError, match=r"0, 128.*\nSet eval.sets.a.ignore_label to none or"):
        opened(greys)


def as_a_jpeg(mask):
    Image.fromarray(mask).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


@pytest.mark.parametrize(
    ("as_file", "more", "message"),
    [
        (as_a_jpeg, [], "is a JPEG"),
        (lambda mask: png(mask.T), [], "is 64 by 48, so its mask of 48 by 64 does not cover it"),
        (png, ["eval.sets.a={path: set/train, val_path: set/val}"], "a.masks gives no mask"),
    ],
)
def test_masks_that_would_be_misread_are_refused(as_file, more, message):
    with pytest.raises(InputError, match=message):
        opened(scenes_folder("set", 8, as_file), *more)


def test_miou_is_that_of_an_independent_probe_on_any_number_of_ranks():
    scenes_folder("set", 42, noise=90)
    Path("set/valannot/39.png").write_text("damaged")
    Path("set/valannot/35.png").unlink()
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(AvgPool2d(4), Flatten())"
    )
    words = ["evaluate", "simclr.yaml", "model.backbone=mine:net", "views.size=32"]
    words += ["data={path: set, val_path: set, masks: annot}", "eval.batch_size=3"]
    assert "39.png is bad" in forked.hpc(*words, "train.device=cpu", "--out=one.json")
    forked.hpc(*words, "train.device=cpu", "--out=three.json", "--predictions=all.npz", ranks=3)
    assert Path("one.json").read_text() == Path("three.json").read_text()

    def patches(image):
        small = np.asarray(Image.fromarray(image).resize((32, 32), Image.Resampling.BICUBIC))
        return small.reshape(8, 4, 8, 4, 3).mean((1, 3)).reshape(-1, 3)

    def most_frequent(mask):
        cells = mask.reshape(8, 6, 8, 8).swapaxes(1, 2).reshape(64, -1)
        return [np.bincount(each[each != 255]).argmax() for each in cells]

    images, labels = zip(*(scene(seed, 90) for seed in range(42) if seed % 4 != 3), strict=True)
    probe = make_pipeline(StandardScaler(), LogisticRegression())
    probe.fit(np.vstack([*map(patches, images)]), np.hstack([*map(most_frequent, labels)]))
    images, truth = map(np.stack, zip(*(scene(seed, 90) for seed in range(3, 32, 4)), strict=True))
    logits = np.stack([probe.decision_function(patches(x)).T.reshape(3, 8, 8) for x in images])
    said = torch.nn.functional.interpolate(torch.tensor(logits), (48, 64), mode="bilinear").argmax(
        1
    )
    expected = jaccard_score(truth[truth != 255], said.numpy()[truth != 255], average=None)
    found = json.loads(Path("one.json").read_text())
    assert found["details"]["masks"]["iou"] == pytest.approx(expected, abs=0.01)
    assert found["miou_low"] < found["miou"] == pytest.approx(expected.mean(), abs=0.005)
    assert (found["images"], found["bad_images"], found["unlabelled_images"]) == (8, 1, 1)
    assert np.load("all.npz")["true_pixels"].sum() == (truth != 255).sum()
