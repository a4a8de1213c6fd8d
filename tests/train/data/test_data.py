"""Training on the user's own images, whatever their layout and state."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import (
    EXACT,
    STOP_AT_FOUR,
    assert_same_losses,
    coco_of,
    hpc,
    losses,
    metrics,
    photo_folder,
)
from tests.pipelines.test_loader import spoil
from train.data.scored_sets import renumbered
from train.data.sets import Data

SMALL = [*EXACT, "train.device=cpu", "train.batch_size=8", "views.size=12"]


def test_a_folder_a_list_coco_and_shards_give_the_same_losses():
    files = sorted(photo_folder("photos", 20, ["ant", "bee"]).glob("*/*"))
    Path("list.csv").write_text("".join(f"{file};{file.parent.name}\n" for file in files))
    coco_of("photos", "coco")
    hpc("pack", "photos", "shards", "--no-shuffle", "--shard-size=7")
    paths = ["photos", "list.csv", "coco/train2017", "shards/shard-{000000..000002}.tar"]
    for number, path in enumerate(paths):
        labelled = [f"data.path={path}", "train.objective=supervised", f"run.dir={number}"]
        forked.hpc(
            "train",
            *SMALL,
            *labelled,
            *["data.stage_dir=$PWD/local"] * (number % 2),
            env={"PWD": str(Path.cwd())},
        )
        assert losses(str(number)) == losses("0")
    assert len(losses("0")) == 10
    assert len(list(Path("local").iterdir())) == 2


def test_bad_files_are_named_once_and_change_nothing_between_ranks_or_across_a_resume():
    reasons = spoil(photo_folder("photos", 40).absolute())
    words = ["train", *SMALL, "data.path=photos", "data.max_bad_fraction=0.2"]
    alone = forked.hpc(*words, "run.dir=one")
    shared = forked.hpc(*words, "run.dir=two", ranks=2, prelude=STOP_AT_FOUR, expect=75)
    photo_folder("photos/new", 9)  # The run keeps the list that it started with.
    shared += forked.hpc("train", "two", ranks=2)
    assert_same_losses("two", "one")
    for folder, output in (("one", alone), ("two", shared)):
        listed = Path(folder, "bad-files.jsonl").read_text().splitlines()
        assert sorted(json.loads(line)["file"] for line in listed) == sorted(reasons)
        assert [output.count(f"{name} is bad") for name in reasons] == [1] * 7

    Path("two/data/train.index").unlink()
    assert "began with 40 images, and data.path now has 49" in forked.hpc("train", "two", expect=2)


def test_too_many_bad_files_stop_the_run_after_a_save():
    spoil(photo_folder("photos", 40))
    output = forked.hpc("train", *SMALL, "data.path=photos", "run.dir=run", ranks=2, expect=1)
    assert "images are bad, which is over data.max_bad_fraction (0.05)" in output
    assert [file.name for file in Path("run/checkpoints").iterdir()] == [
        f"step-{len(losses('run')):08d}.pt"
    ]


def test_class_numbers_agree_when_either_split_lacks_a_class():
    photo_folder("train", 6, ["ant", "bee", "caf\xe9"])
    photo_folder("val", 3, ["bee", "cafe\u0301", "dog"])
    data = Data.open(
        recipe.load("simclr.yaml", ["data.path=train", "data.val_path=val"]), scoring=True
    )
    classes, labels = renumbered(data.val, data.train.classes)
    assert (classes, list(labels)) == (["ant", "bee", "caf\xe9", "dog"], [1, 2, 3])
    photo_folder("other", 1, ["0"])
    with pytest.raises(InputError, match="has no class of"):
        Data.open(
            recipe.load("simclr.yaml", ["data.path=train", "data.val_path=other"]), scoring=True
        )


def test_a_share_of_the_labels_takes_as_much_of_every_class():
    def share(fraction):
        words = ["train.objective=supervised", f"train.label_fraction={fraction}"]
        return Data.open(recipe.load("simclr.yaml", words), scoring=False).train

    whole, tenth, hundredth = share(1), share(0.1), share(0.01)
    assert list(np.bincount(tenth.labels)) == list(-(-np.bincount(whole.labels) // 10))
    assert set(map(hundredth.name, range(len(hundredth)))) < set(map(tenth.name, range(len(tenth))))
    assert whole.labels[int(tenth.name(77).split()[-1])] == tenth.labels[77]


def test_a_node_may_stage_for_longer_than_any_timeout():
    photo_folder("photos", 8)
    slow = """
import time
from train.data import sets
from train.distributed import handshake
handshake.HOST_PATIENCE_S = 0
def staged(*arguments, staged=sets.staged):
    time.sleep(5 * int(os.environ["RANK"]))
    return staged(*arguments)
sets.staged = staged
from hpc.process import heartbeat
heartbeat.is_watched = lambda: False
"""
    words = ["data.path=photos", "data.stage_dir=local", "watchdog={startup_s: 3, stall_s: 3}"]
    forked.hpc("train", *SMALL, *words, "run.dir=run", ranks=2, prelude=slow)
    assert (len(losses("run")), len(list(Path("local").iterdir()))) == (10, 1)


def test_a_column_of_thousands_of_names_gets_no_online_probe():
    (file,) = photo_folder("photos", 1).iterdir()
    Path("list.csv").write_text("".join(f"{file},video{n}\n" for n in range(2001)))
    words = ["data.path=list.csv", "eval.enabled=true", "train.steps=1", "run.dir=run"]
    assert "Leaving the online probe out" in forked.hpc("train", *SMALL, *words)
    assert "online_top1" not in metrics("run")[0]


def test_a_stage_folder_with_an_unset_variable_is_an_error(monkeypatch):
    monkeypatch.delenv("LOCAL_DISK", raising=False)
    settings = recipe.load("simclr.yaml", ["data.stage_dir=$LOCAL_DISK/x"])
    with pytest.raises(InputError, match=r"\$LOCAL_DISK, which is not set on this node"):
        settings.data.stage_folder()


def test_preview_shows_what_the_settings_do():
    Path("red").mkdir()
    Image.new("RGB", (60, 60), (200, 30, 30)).save("red/only.png")
    for name, probability in (("same.png", 0), ("gray.png", 1)):
        words = ["views.color_probability=0", f"views.gray_probability={probability}"]
        forked.hpc("preview", "simclr.yaml", "data.path=red", *words, "--out", name)
    same, gray = Image.open("same.png"), Image.open("gray.png")
    assert [same.getpixel((x, 50)) for x in (50, 170, 290)] == [(200, 30, 30)] * 3
    assert [gray.getpixel((x, 50)) for x in (50, 170, 290)] == [(200, 30, 30), (81,) * 3, (81,) * 3]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_on_a_staged_store_knows_its_images_again(version):
    """The copy holds each array as an .npy file, and version 1 has the hash of that."""
    rows = np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), np.uint8)
    np.save("rows.npy", rows)
    words = ["data.path=rows.npy", "data.stage_dir=stage", "train.batch_size=4", "run.dir=run"]
    forked.hpc("train", *EXACT, *words, "train.device=cpu", prelude=STOP_AT_FOUR, expect=75)
    if version == 1:
        for row in rows:
            with Path("copy").open("ab") as copy:
                np.save(copy, row)
        digest = hashlib.sha256(Path("copy").read_bytes()).hexdigest()[:16]
        Path("run/data/sample.json").write_text(json.dumps({"format_version": 1, "train": digest}))
    assert "Going on from step 4" in forked.hpc("train", "run")
