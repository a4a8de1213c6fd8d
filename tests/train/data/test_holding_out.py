"""data.val_fraction and data.group_by, and what a run takes its labels for."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc.errors import InputError
from hpc.settings import recipe
from hpc.storage.runfolder import RunFolder
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, hpc, photo
from tests.pipelines.formats.test_nothing_lost import new_folder, write_tar
from tests.pipelines.stores.test_stores import labels_of, write_parquet
from tests.pipelines.test_as_declared import npy, values
from train.data.sets import Data


def opened(*words):
    return Data.open(recipe.load("simclr.yaml", [*map(str, words)]), scoring=True)


def names_in(source):
    return {Path(source.name(at)).name for at in range(len(source))}


def write_photos(top, names):
    for seed, name in enumerate(names):
        Path(top, name).parent.mkdir(parents=True, exist_ok=True)
        photo(seed, 16, 16).save(Path(top, name))


@settings(max_examples=15)
@given(st.lists(st.integers(5, 60), min_size=2, max_size=5), st.sampled_from([0.2, 0.25, 0.5]))
def test_each_class_gives_its_share_whatever_the_seed_and_the_folder(counts, fraction):
    labels, folder = np.repeat(np.arange(len(counts)), counts), new_folder()
    np.savez(folder / "a.npz", x=values(len(labels), 5, 6, 3).astype("u1"), y=labels)
    data = opened(f"data.path={folder}/a.npz", f"data.val_fraction={fraction}")
    held = Counter(labels_of(data.val))
    for label, count in enumerate(counts):
        assert abs(held[str(label)] - fraction * count) <= 1
    assert abs(len(data.val) - fraction * len(labels)) <= 0.5
    assert sorted(map(int, [*names_in(data.train), *names_in(data.val)])) == [*range(len(labels))]
    moved = shutil.copy(folder / "a.npz", new_folder())
    again = opened(f"data.path={moved}", f"data.val_fraction={fraction}", "run.seed=7")
    assert names_in(again.val) == names_in(data.val)


@pytest.mark.parametrize("way", ["csv", "npz", "parquet", "tar", "folder", "file"])
def test_no_patient_is_on_both_sides(way):
    patients, images = np.arange(60) // 3, values(60, 8, 8, 2)
    labels = [*map(str, patients % 2)]
    images[:, 0, 0, 0] = patients
    path, key = {"folder": "set", "file": "set"}.get(way, f"a.{way}"), "patient"
    rows = list(enumerate(zip(labels, patients.tolist(), strict=True)))
    if way == "npz":
        np.savez(path, images=images, labels=labels, patient=patients, classes=["a", "b"])
    elif way == "parquet":
        write_parquet(path, {"image": [*map(npy, images)], "label": labels, "patient": patients})
    elif way == "tar":
        about = [(f"{n}.json", json.dumps({"label": c, key: p}).encode()) for n, (c, p) in rows]
        write_tar(path, about + [(f"{n}.npy", npy(image)) for n, image in enumerate(images)])
    else:
        for n, (c, p) in rows:
            Path(f"set/{c}/{p}").mkdir(parents=True, exist_ok=True)
            name, array = (p, images[patients == p]) if way == "file" else (f"{p}/{n}", images[n])
            np.save(f"set/{c}/{name}", array)
        lines = (f"set/{c}/{p}/{n}.npy,p{p},{c}\n" for n, (c, p) in rows)
        Path("a.csv").write_text("file,patient,finding\n" + "".join(lines))
        key = key if way == "csv" else way
    data = opened(f"data.path={path}", "data.val_fraction=0.2", f"data.group_by={key}")
    pixels = data.recipe.views.pixels
    trained, scored = (
        {int(side.read(at, pixels).data[0, 0, 0]) for at in range(len(side))}
        for side in (data.train, data.val)
    )
    assert (len(trained), len(scored), trained & scored) == (16, 4, set())
    assert Counter(labels_of(data.val)) == {"0": 6, "1": 6}


def test_groups_that_cannot_be_kept_apart_are_refused():
    write_photos("set", [f"{c}/{n}.png" for c in "ab" for n in range(5)])
    words = ["data.path=set", "data.val_fraction=0.2"]
    with pytest.raises(InputError, match="each class has too few groups"):
        opened(*words, "data.group_by=folder")
    with pytest.raises(InputError, match="has no columns"):
        opened(*words, "data.group_by=patient")
    Path("set/train.csv").write_text("file,label,patient\na/0.png,a,7\nb/0.png,b,8\n")
    Path("set/val.csv").write_text("file,label,patient\na/1.png,a,9\nb/1.png,b,8\n")
    with pytest.raises(InputError, match=r"share 1 of the groups .* such as 8"):
        opened("data.path=set/train.csv", "data.val_path=set/val.csv", "data.group_by=patient")


def test_new_files_move_no_old_one_and_join_their_groups():
    write_photos("set", [f"{c}/{c}{p}/{c}{p}-0.png" for c in "ab" for p in range(10)])
    words = ["data.path=set", "data.val_fraction=0.3", "data.group_by=folder"]
    first = opened(*words)
    Path("run/data").mkdir(parents=True)
    first.sides.write(RunFolder(Path("run")).sides)
    write_photos("set", [f"{c}/{c}{p}/{c}{p}-1.png" for c in "ab" for p in range(40)])
    unrecorded = opened(*words)
    assert names_in(unrecorded.val) & names_in(first.train), "the test needs an image that moves"
    for key in ("run.dir", "model.weights"):
        later = opened(*words, f"{key}=run")
        for before, now in ((first.train, later.train), (first.val, later.val)):
            assert {
                x.replace("-0", end) for x in names_in(before) for end in ("-0", "-1")
            } <= names_in(now)
        assert Counter(labels_of(later.val)) == {"a": 15, "b": 15}


def test_rows_that_have_moved_and_another_share_of_an_earlier_runs_images_are_refused():
    images, labels = values(24, 5, 6, 3), np.arange(24) % 2
    np.savez("a.npz", x=images[:20], y=labels[:20])
    Path("run/data").mkdir(parents=True)
    words = ["data.path=a.npz", "data.val_fraction=0.2"]
    (first := opened(*words)).sides.write(RunFolder(Path("run")).sides)
    with pytest.raises(InputError, match=r"Set data\.val_fraction=0\.2 and data\.group_by=null"):
        opened("data.path=a.npz", "data.val_fraction=0.5", "model.weights=run")
    np.savez("a.npz", x=images, y=labels)
    assert names_in(opened(*words, "run.dir=run").val) >= names_in(first.val)
    np.savez("a.npz", x=np.roll(images, 4, 0), y=labels)
    with pytest.raises(InputError, match="have moved or changed"):
        opened(*words, "run.dir=run")


def test_a_run_on_band_files_holds_out_the_same_images_on_one_rank_and_three():
    for n, image in enumerate(values(30, 2, 16, 16)):
        Path(f"set/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        for band, plane in zip(("B02", "B03"), image, strict=True):
            tifffile.imwrite(f"set/{'ab'[n % 2]}/{n}_{band}.tif", plane)
    words = ["train", *EXACT, "train.device=cpu", "train.batch_size=8", "eval.enabled=true"]
    words += ["data.path=set", "data.images=[B02.tif,B03.tif]", "data.val_fraction=0.2"]
    said = forked.hpc(*words, "run.dir=one", "data.stage_dir=stage", "log.report=true")
    assert "data.path is read as data.format=folder 'data.images=[B02.tif,B03.tif]'" in said
    assert "on 24 images" in said
    forked.hpc(*words, "run.dir=three", ranks=3, prelude=STOP_AT_FOUR, expect=75)
    for band in ("B02", "B03"):
        shutil.copy(f"set/a/0_{band}.tif", f"set/a/late_{band}.tif")
    forked.hpc(*words, "run.dir=three", ranks=3)
    assert_same_losses("three", "one")
    one, three = (json.loads(Path(run, "data/split.json").read_text()) for run in ("one", "three"))
    assert (one, len(one["held_out"])) == (three, 6)
    forked.hpc("embed", "one", "set", "--split=val", "--out=val.npz")
    embedded = {
        name.split("/set/")[1].removesuffix("B02.tif") for name in np.load("val.npz")["names"]
    }
    assert embedded - {"a/late_"} == {*one["held_out"]}
    said = hpc("submit", "one", "data.val_fraction=0.5", "--force", expect=2)
    assert "would hold out images that this run has trained on" in said


def targets_of(heading, labels, *words):
    np.save("0.npy", values(8, 8, 3))
    Path("a.csv").write_text(f"file,{heading}\n" + "".join(f"0.npy,{each}\n" for each in labels))
    settings = recipe.load("simclr.yaml", ["data.path=a.csv", "train.objective=supervised", *words])
    return Data.open(settings, scoring=False).recipe.train.targets


@pytest.mark.parametrize(
    ("heading", "labels"),
    [("label", range(0, 600, 10)), ("label", [3, 17, 40, 5]),
     ("made", [2019, 2020, 2021] * 9), ("cell_count", [0, 1, 2] * 9),
     ("grade", [0.5, 1, 1.5] * 9), ("target", [f"[{n} {n // 3}]" for n in range(30)])],
)  # fmt: skip
def test_numbers_that_may_be_amounts_need_the_key(heading, labels):
    with pytest.raises(InputError, match=r"Set train\.target to regression or to"):
        targets_of(heading, labels)
    assert targets_of(heading, labels, "train.target=regression").kind == "regression"


def test_numbered_classes_need_no_key_but_scores_on_years_do():
    for labels in ([3, 7, 9] * 5, [*range(1, 90)] * 2):
        assert targets_of("label", labels).kind == "class"
    np.savez("a.npz", x=values(30, 5, 6, 3), y=1990 + np.arange(30) % 5)
    words = ["data.path=a.npz", "data.val_fraction=0.2"]
    with pytest.raises(InputError, match=r"may be amounts or not.\nSet train.target to .* class"):
        recipe.load("simclr.yaml", words).check_before_queue()
    assert len(opened(*words, "train.target=class").val.classes) == 5


def test_a_space_separates_tags_only_between_numbers_or_by_the_key():
    tags = "train.target=multilabel"
    assert targets_of("label", ["sea lion", "red fox"], tags).names == ("red fox", "sea lion")
    assert targets_of("label", ["16 0", "7"], tags).names == ("0", "16", "7")
    labels = ["clear water", "clear", "haze water"]
    with pytest.raises(InputError, match=r"Set train\.split_tags"):
        targets_of("label", labels, tags)
    assert targets_of("label", labels, tags, "train.split_tags=true").names == (
        "clear",
        "haze",
        "water",
    )
    assert len(targets_of("label", labels, tags, "train.split_tags=false").names) == 3


def test_a_reading_key_that_neither_path_heeds_is_refused_before_the_queue():
    write_photos("set", ["a/0.png", "b/0.png"])
    with pytest.raises(InputError, match=r"data\.labels is set, but has no effect on"):
        recipe.load("simclr.yaml", ["data.path=set", "data.labels=species"]).check_inputs(1)
