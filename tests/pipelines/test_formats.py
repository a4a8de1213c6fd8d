"""Every layout of a data set, as people really have it."""

import gzip
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from hpc.errors import InputError
from pipelines import formats
from pipelines.datasets import index, published
from pipelines.reading.sources import open_source
from tests.driver import coco_of, photo_folder


def listed(path, split="train"):
    source = open_source(Path(path).absolute(), split)
    names = [os.path.relpath(source.name(number)) for number in range(len(source))]
    return dict(
        zip(names, [[*source.classes, None][label] for label in source.labels], strict=True)
    )


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_a_folder_is_listed_by_name_without_litter_or_loops():
    names = ("b/2.JPG", "b/deep/1.png", "\u732b/1.jpg", "b/._2.JPG", "__MACOSX/2.jpg", "b/a.txt")
    touch(*(f"data/{name}" for name in names), "data/b.jpg", "data/old.tar", "data/b/\udcff.jpg")
    Path("data/b/loop").symlink_to("..")
    Path("data/a").symlink_to("\u732b")
    assert list(listed("data").items()) == [
        ("data/a/1.jpg", "a"),
        ("data/b/2.JPG", "b"),
        ("data/b/deep/1.png", "b"),
        ("data/b/\udcff.jpg", "b"),
        ("data/b.jpg", None),
        ("data/\u732b/1.jpg", "\u732b"),
    ]
    Path("data/c").symlink_to("/not/mounted")
    with pytest.raises(InputError, match="links to /not/mounted"):
        listed("data")


FIRST, SECOND = "in/my caf\xe9, 1.jpg", "in/b.PNG"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f'path,label\n"{FIRST}",7\n{SECOND},cat\n', "utf-8"),
        (f"sep=;\r\nMy photos;;\r\n;;\r\nClass;File;Note\r\n"
        f"7;{FIRST};x\r\ncat;{SECOND};y\r\n;;\r\n", "cp1252"),
        (f"{FIRST}\t7.0\r\n{SECOND}\tcat\r\n".replace("/", "\\"), "utf-16"),
        (f"# made today\n./{FIRST} 7\n\n{SECOND}  cat", "utf-8-sig"),
        (f',image,species\r0, "{FIRST}", 7 \r1,{SECOND},cat\r', "utf-8"),
    ],
    ids=["plain", "excel", "windows", "spaces", "pandas"],
)  # fmt: skip
def test_a_list_with_labels_is_read_however_it_was_saved(text, encoding):
    touch(f"set/{FIRST}", f"set/{SECOND}")
    Path("set/list.csv").write_bytes(text.encode(encoding))
    assert list(listed("set/list.csv").items()) == [(f"set/{FIRST}", "7"), (f"set/{SECOND}", "cat")]


def test_a_list_may_have_no_labels_absolute_paths_and_missing_files():
    touch(FIRST, SECOND, "lists/all.txt")
    Path("lists/all.txt").write_text(f"../gone.jpg\n{Path(FIRST).absolute()}\n../{SECOND}\n")
    assert listed("lists/all.txt") == {"gone.jpg": None, FIRST: None, SECOND: None}
    assert any(
        Path("in").absolute().is_relative_to(f)
        for f in formats.folders(Path("lists/all.txt").absolute())
    )
    Path("lists/wrong.txt").write_text(f"{SECOND}\n")
    with pytest.raises(InputError, match=r"Relative paths in it start at .*lists"):
        listed("lists/wrong.txt")


@pytest.mark.parametrize("images", ["train2017", "images/train2014"])
def test_coco_is_found_from_its_top_its_images_or_its_annotations(images):
    file = coco_of(photo_folder("photos", 4, ["ant", "bee"]), "coco", images)
    content = json.loads(file.read_text())
    del content["annotations"][-2:]
    file.write_text(json.dumps(content))
    expected = dict(
        zip(
            sorted(map(str, Path("coco", images).iterdir())),
            ["ant", "ant", "bee", None],
            strict=True,
        )
    )
    assert listed("coco") == listed(f"coco/{images}") == listed(file) == expected
    with pytest.raises(InputError, match="no annotations/instances_val"):
        listed("coco", "val")
    file.write_text('{"images": [{"id": 1}]}')
    with pytest.raises(InputError, match="lacks 'file_name'"):
        listed(file)


def webdataset_shards(count):
    webdataset = pytest.importorskip("webdataset")
    Path("shards").mkdir()
    with webdataset.ShardWriter("shards/s-%02d.tar", maxcount=2, verbose=0) as writer:
        for number in range(count):
            sample = {"seg.png": b"mask", "jpg": b"x" * number * 700, "cls": number + 8, "json": {}}
            writer.write({"__key__": f"deep/{'long' * 40}{number}", **sample})


def test_the_webdataset_librarys_shards_are_read_by_folder_glob_or_braces():
    webdataset_shards(5)
    for path in ("shards", "shards/*.tar", "sh*/s-0?.tar", "shards/s-{00..02}.tar"):
        source = open_source(Path(path).absolute(), "train")
        assert source.fetch([4, 0, 1, 2]) == [b"x" * size * 700 for size in (4, 0, 1, 2)]
        assert [source.classes[label] for label in source.labels] == list(source.classes)
        assert source.classes == ["8", "9", "10", "11", "12"]
    with pytest.raises(InputError, match=r"s-03\.tar does not exist"):
        listed("shards/s-{00..03}.tar")


@pytest.mark.parametrize("damage", [gzip.compress, lambda tar: tar[:3072], lambda tar: tar[:3333]])
def test_a_shard_that_is_compressed_or_cut_short_is_named(damage):
    webdataset_shards(4)
    shard = Path("shards/s-01.tar")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(InputError, match=r"s-01\.tar is not a whole, uncompressed tar"):
        listed("shards")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifars_pickles_are_read_without_being_loaded(protocol):
    random = np.random.default_rng(0)
    planes, labels = random.integers(0, 256, (2000, 3072), np.uint8), random.integers(0, 3, 2000)
    batch = {b"fine_labels": labels.tolist(), b"coarse_labels": [0] * 2000, b"data": planes}
    Path("root/cifar-100-python").mkdir(parents=True)
    meta = {b"fine_label_names": [b"a", b"b", b"c"], b"coarse_label_names": [b"z"], b"x": Trap()}
    for name, content in {"train": batch, "test": batch, "meta": meta}.items():
        Path("root/cifar-100-python", name).write_bytes(pickle.dumps(content, protocol))
    with tarfile.open("cifar-100-python.tar.gz", "w:gz", compresslevel=0) as tar:
        tar.add("root/cifar-100-python", "cifar-100-python")
    for path in ("root", "root/cifar-100-python", "cifar-100-python.tar.gz"):
        source = open_source(Path(path), "train")
        assert (source.classes, source.labels.tolist()) == (["a", "b", "c"], labels.tolist())
        assert source.read(1999).data[5, 7, 2] == planes[1999, 2 * 1024 + 5 * 32 + 7]
    assert not Path("sprung").exists()


def test_cifars_binary_files_are_read_in_order():
    folder = Path("cifar-10-batches-bin")
    folder.mkdir()
    (folder / "batches.meta.txt").write_text("a\nb\nc\n\n")
    for name, label in {"data_batch_2": 1, "data_batch_1": 0, "test_batch": 2}.items():
        (folder / f"{name}.bin").write_bytes(bytes([label] + [10] * 1024 + [20] * 2048))
    assert [list(listed(folder, split).values()) for split in ("train", "val")] == [
        ["a", "b"],
        ["c"],
    ]
    assert open_source(folder, "val").read(0).data[0, 0].tolist() == [10, 20, 20]


def test_mnist_is_read_as_torchvision_reads_it():
    import torchvision

    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for file in published.DEMO_FOLDER.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    theirs, ours = (
        torchvision.datasets.FashionMNIST("data", train=False),
        open_source(Path("data"), "val"),
    )
    assert ours.labels.tolist() == theirs.targets.tolist()
    assert np.array_equal(ours.read(999).data[..., 1], theirs.data[999])
    shutil.copytree(raw, "data/MNIST/raw")
    with pytest.raises(InputError, match="holds several data sets"):
        open_source(Path("data"), "val")


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_demo_set_has_ten_classes_of_about_equal_size(split):
    source = open_source("demo", split)
    assert len(source) == len(source.labels) == published.DEMO_COUNTS[split]
    np.testing.assert_allclose(np.bincount(source.labels) / len(source), [0.1] * 10, atol=0.02)


def test_the_index_is_made_once_and_again_only_when_a_folder_changes(monkeypatch):
    listings, entries = [], formats.entries
    monkeypatch.setattr(formats, "entries", lambda *given: listings.append(1) or entries(*given))
    touch("data/a/deep/1.jpg")
    before = sorted(Path("data").rglob("*"))
    assert (len(listed("data")), len(listed("data")), len(listings)) == (1, 1, 1)
    assert sorted(Path("data").rglob("*")) == before  # It may be read-only.
    touch("data/a/deep/2.jpg")
    assert (len(listed("data")), len(listed("data")), len(listings)) == (2, 2, 2)


def test_a_cache_that_cannot_be_written_is_said_and_done_without(monkeypatch, warnings_logged):
    touch("data/1.jpg", "not-a-folder")
    monkeypatch.setenv("SIMCLR_HPC_CACHE", "not-a-folder/cache")
    assert len(listed("data")) == 1
    assert "can't be cached" in warnings_logged[0]


def test_a_damaged_index_is_named():
    touch("data/1.jpg")
    index.cached(Path("data").absolute(), "train").copy_to(Path("kept"))
    assert index.Index.read(Path("kept")).name(0) == "1.jpg"
    Path("kept").write_bytes(Path("kept").read_bytes()[:-20])
    with pytest.raises(InputError, match="kept is damaged"):
        index.Index.read(Path("kept"))
