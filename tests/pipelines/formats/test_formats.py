"""Every layout of a data set, as people really have it."""

import gzip
import json
import os
from pathlib import Path

import pytest

from hpc.errors import InputError
from pipelines import formats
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
    touch(*(f"data/{name}" for name in names), "data/b.jpg", "data/old.tgz", "data/b/\udcff.jpg")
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
        f"7;{FIRST};x\r\ncat;{SECOND};y\r\n;;\r\n", "utf-8-sig"),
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


@pytest.mark.parametrize("label", ["caf\xe9".encode("cp1252"), "\u732b".encode("shift-jis")])
def test_a_list_in_another_encoding_is_refused_and_never_garbled(label):
    touch("a.jpg")
    Path("list.csv").write_bytes("a.jpg,caf\xe9\n".encode() * 2000 + b"a.jpg," + label)
    with pytest.raises(InputError, match=r"list\.csv is not valid UTF-8"):
        listed("list.csv")


def test_a_list_may_have_no_labels_absolute_paths_and_missing_files():
    touch(FIRST, SECOND, "lists/all.txt")
    Path("lists/all.txt").write_text(f"../gone.jpg\n{Path(FIRST).absolute()}\n../{SECOND}\n")
    assert listed("lists/all.txt") == {"gone.jpg": None, FIRST: None, SECOND: None}
    assert any(
        Path("in").absolute().is_relative_to(f)
        for f in formats.folders(Path("lists/all.txt").absolute())
    )
    Path("lists/wrong.txt").write_text("elsewhere/b.png\n")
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
