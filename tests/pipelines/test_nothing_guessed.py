"""A choice comes from a key, the file or the one usual candidate, or else the command stops."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr

from hpc.errors import InputError
from hpc.settings import recipe
from pipelines.config import DataConfig, ViewsConfig
from pipelines.decoding import conversion, decoders
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout, inputs
from pipelines.pixels import PHOTOS, Pixels
from pipelines.reading import measuring, packing
from pipelines.reading.sources import open_source
from tests.pipelines.formats.test_formats import touch
from tests.pipelines.formats.test_nothing_lost import read
from tests.pipelines.stores.test_stores import IMAGES, LABELS, labels_of, opened, write_stores
from train.data import recognition
from train.data.sets import Data


def stored_layout(path):
    return Layout.from_json(json.loads(json.dumps(opened(path).layout.as_json())))


def test_every_store_is_read_by_its_stored_layout_after_it_has_moved():
    layouts = {path: stored_layout(path) for path in write_stores(IMAGES, LABELS)}
    assert (layouts["plain.h5"].images, layouts["plain.h5"].labels) == (
        "set/images",
        ("set/labels",),
    )
    files, moved = list(Path().iterdir()), Path("moved").absolute()
    moved.mkdir()
    for file in files:
        shutil.move(file, moved)
    for path, layout in layouts.items():
        found = open_source(moved / path, "train", layout=layout)
        assert (found.layout, labels_of(found)) == (layout, [*map(str, LABELS)]), path
        np.testing.assert_array_equal(found.fetch(range(50)), IMAGES)


def test_a_layout_keeps_each_files_arrays_and_names_one_that_is_gone():
    (folder := Path("set").absolute()).mkdir()
    np.savez("set/a.npz", scans=IMAGES[:2], labels=[0, 1])
    np.savez("set/b.npz", others=IMAGES[2:4], y=[2, 3])
    layout = stored_layout("set")
    np.savez("set/a.npz", scans=IMAGES[:2], labels=[0, 1], images=IMAGES[8:10])
    np.savez("set/c.npz", images=IMAGES, labels=LABELS)
    found = open_source(folder, "train", layout=layout)
    np.testing.assert_array_equal(found.fetch(range(len(found))), IMAGES[:4])
    assert labels_of(found) == ["0", "1", "2", "3"]

    np.savez("set/b.npz", images=IMAGES[2:4], y=[2, 3])
    with pytest.raises(InputError, match=r"b\.npz has no array others\. It has images, y"):
        open_source(folder, "train", layout=layout)


def write_trees(**labels):
    with h5py.File("a.h5", "w") as file:
        file["class_names"] = ["ash", "birch", "cedar"]
        for split, own in labels.items():
            file[f"x_{split}"], file[f"y_{split}"] = IMAGES[:3], own


def test_classes_count_from_0_and_an_absent_class_renames_no_other():
    write_trees(train=[1, 2, 2], val=[1, 1, 2])
    assert labels_of(opened("a.h5", "val")) == ["birch", "birch", "cedar"]
    assert labels_of(opened("a.h5", "val", first_label=1)) == ["ash", "ash", "birch"]

    write_trees(train=[1, 2, 3], val=[1, 1, 2])  # Only a count from 1 names every label.
    assert labels_of(opened("a.h5", "val")) == ["ash", "ash", "birch"]
    assert "data.first_label=1" in opened("a.h5", "val").layout.as_keys("val")
    assert labels_of(opened("a.h5", first_label=0)) == ["birch", "cedar", "3"]

    write_trees(train=[1, 3, 3], val=[1, 1, 3])
    with pytest.raises(InputError, match=r"If 1 means ash, set data\.first_label=1"):
        inputs.quick_check("data.path", Path("a.h5").absolute(), "train", 1)


def test_two_paths_whose_labels_may_count_differently_need_the_key():
    for name, labels in (("a", [1, 2, 3]), ("b", [1, 1, 2])):
        np.savez(name, x=IMAGES[:3] + ord(name), y=labels, classes=["ash", "birch", "cedar"])
    words = ["data.path=a.npz", "data.val_path=b.npz"]
    with pytest.raises(InputError, match=r"Set data\.first_label to 1 or to 0"):
        recipe.load("simclr.yaml", words).check_before_queue()
    data = Data.open(recipe.load("simclr.yaml", [*words, "data.first_label=1"]), scoring=True)
    assert labels_of(data.val) == ["ash", "ash", "birch"]


@pytest.mark.parametrize(
    ("folders", "taken"),
    [
        (["images", "train_masks"], "images"),
        (["train", "test"], "train"),
        (["images/train", "masks/train", "images/val"], "images/train"),
        (["train_masks"], None),
        (["images", "train"], None),
    ],
)
def test_a_lists_names_start_at_the_one_folder_with_a_usual_name(folders, taken):
    touch(*(f"set/{folder}/a.png" for folder in folders))
    Path("set/train.txt").write_text("a.png\n")
    if taken:
        assert list(read("set/train.txt")[0]) == [f"{taken}/a.png"]
    else:
        with pytest.raises(InputError, match=rf"set/{folders[-1]}\. Set data\.root"):
            read("set/train.txt")


@pytest.mark.parametrize("arrays", [90, 91])
def test_a_folder_of_pictures_and_arrays_needs_the_key(arrays):
    touch(
        *(f"set/{n}.npy" for n in range(arrays)), *(f"set/z{n}.png" for n in range(9)), "set/z.jpg"
    )
    with pytest.raises(InputError, match=r"Set data\.images to pictures or to \.npy"):
        inputs.quick_check("data.path", Path("set").absolute(), "train", 1)
    assert len(read("set", images=".npy")[0]) == arrays
    assert len(read("set", images="pictures")[0]) == 10


def as_photo(content, pixels=PHOTOS):
    return conversion.converted(decoders.decode(content), pixels)[0][0, :, 0].tolist()


@pytest.mark.parametrize(("highest", "earlier"), [(16_383, 255), (16_384, 64)])
def test_a_deep_image_among_photos_is_scaled_by_its_depth_alone(highest, earlier):
    content = imagecodecs.png_encode(np.array([[0, highest]], "u2"))
    assert as_photo(content) == [0, 64]
    assert as_photo(content, Pixels(kind="photos")) == [0, earlier]


def test_a_declared_depth_is_white_and_floats_that_have_none_are_bad():
    values = np.array([[0, 819, 2457]], "u2")
    tifffile.imwrite(tiff := io.BytesIO(), values, bitspersample=12)
    pgm = b"P5 3 1 4095\n" + values.astype(">u2").tobytes()
    for content in (tiff.getvalue(), pgm, imagecodecs.jpeg2k_encode(values, bitspersample=12)):
        assert as_photo(bytes(content)) == [0, 51, 153]
    assert as_photo(values / 4095) == [0, 51, 153]
    with pytest.raises(BadImage, match=r"beyond 0 to 1, unlike a photo\. Pass data\.range"):
        as_photo(values.astype("f4"))


def bands_of(path, **keys):
    data = DataConfig(**keys)
    source = open_source(Path(path).absolute(), "train", data.choices)
    return measuring.measure(source, data, ViewsConfig()).bands


def test_an_array_of_an_unusual_shape_needs_its_axis_before_the_queue():
    for shape, bands in (((4, 9, 7), 4), ((9, 9, 60), 60), ((12, 8, 8), 12)):
        np.save(f"{bands}.npy", np.ones((2, *shape), "u2"))
        assert bands_of(f"{bands}.npy") == bands
    np.save("patches.npy", np.ones((2, 3, 3, 60), "u2"))
    with pytest.raises(InputError, match=r"Set data\.axes to a letter for each"):
        bands_of("patches.npy")
    np.save("cubes.npy", np.ones((2, 8, 6, 20), "u2"))
    with pytest.raises(InputError, match=r"cubes\.npy is shaped \(2, 8, 6, 20\)"):
        recipe.load("simclr.yaml", ["data.path=cubes.npy"]).check_before_queue()
    assert [bands_of("cubes.npy", channel_axis=end) for end in ("first", "last")] == [8, 20]


def test_the_axis_that_a_store_declares_needs_no_key_and_is_kept_in_its_shards():
    levels = {"axes": list("zcyx"), "datasets": [{"path": "0"}]}
    group = zarr.open_group("a.zarr", attributes={"multiscales": [levels]})
    group.create_array("0", data=np.ones((2, 20, 8, 6), "u2"))
    packing.pack(opened("a.zarr"), Path("shards"), packing.Options(10, None, None))
    assert bands_of("a.zarr") == bands_of("shards") == 20


@pytest.mark.parametrize(
    "text",
    [
        '0.jpg,ant\n1.jpg,"bee\n2.jpg,ant\n',
        '0.jpg,ant\n1.jpg,"bee\n2.jpg,ant"\n',
        '0.jpg,ant\n1.jpg,"bee" hive\n',
        'file,label\n"1.jpg,bee\n2.jpg,ant\n',
    ],
)
def test_a_stray_quote_is_an_error_that_names_its_line(text):
    touch("0.jpg", "1.jpg", "2.jpg")
    Path("list.csv").write_text(text)
    with pytest.raises(InputError, match=r"list\.csv, line 2: not valid CSV"):
        read("list.csv")


@pytest.mark.parametrize(
    ("labels", "given", "is_taken"),
    [([1, 2], "data.first_label=1", True), ([0, 1], "data.first_label=1", False),
     ([0, 1], "data.images=x", True), ([0, 1], "data.images=other", False)],
)  # fmt: skip
def test_an_earlier_releases_run_takes_only_the_key_that_says_what_was_guessed(
    labels, given, is_taken, monkeypatch
):
    np.savez("a.npz", x=IMAGES[:2], other=IMAGES[2:4], y=labels, classes=["ash", "birch"])
    settings = recipe.load("simclr.yaml", ["data.path=a.npz", given, "run.dir=run"])
    learned = {"data.path": str(settings.data.path), "data.images": None}
    monkeypatch.setattr(type(settings), "_learned", lambda self: learned)
    sample = {"train": hashlib.sha256(IMAGES[:2].tobytes()).hexdigest()[:16]}
    monkeypatch.setattr(recognition, "_recorded", lambda settings: sample)
    counts_as_unset = settings.learning_settings()[given.partition("=")[0]] is None
    assert counts_as_unset == is_taken
