"""Every file, tar member and row is used or counted, and labels reach their images."""

import csv
import io
import json
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc.errors import InputError
from pipelines import formats
from pipelines.choices import Choices
from pipelines.formats import inputs
from pipelines.formats.listing import Listing
from tests.pipelines.formats.test_formats import touch

STEMS = st.lists(
    st.sampled_from(["{}", "cat.{}", "s_1.2.{}", "my photo {}", "#{}", "猫{}", "a.rf.f{}"]),
    min_size=4,
    max_size=12,
).map(lambda forms: [form.format(number + 100) for number, form in enumerate(forms)])
KINDS = ["ant", "bee", "NA"]


def read(path, split="train", **choices):
    """Return each name's label, how many things were left out, and all that was said."""
    path, listing = Path(path).absolute(), Listing(Choices(**choices))
    entries = list(
        formats.entries(path, formats.format_of(path, split, listing.choices), split, listing)
    )
    found = {entry.name: entry.label for entry in entries}
    assert len(found) == len(entries)
    left_out = sum(each["count"] for each in listing.remarks.left_out.values())
    return found, left_out, " ".join(listing.remarks.sentences())


def new_folder():
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@given(STEMS, st.data())
def test_each_file_of_a_folder_is_used_or_counted(stems, data):
    folder, images, others = new_folder(), {}, []
    for stem in stems:
        kind = data.draw(st.sampled_from(KINDS))
        images[f"{kind}/{stem}{data.draw(st.sampled_from(['.jpg', '.HEIC', '.tif']))}"] = kind
        extra = data.draw(st.sampled_from(["{}.txt", "{}.dcm", "._{}.jpg", "{}.npy", "x{}"]))
        others.append(f"{kind}/{extra.format(stem)}")
    touch(*(folder / name for name in [*images, *others]))
    assert read(folder, images="pictures")[:2] == (images, len(others))


@given(STEMS, st.sampled_from(["cls", "json", "folders"]), st.booleans(), st.data())
def test_a_tars_members_may_be_in_any_order_and_have_any_dots(stems, where, has_masks, data):
    members, expected, spare = [("README", b"")], {}, 1
    for number, stem in enumerate(stems):
        label = KINDS[number % 3]
        key = f"./set/{label}/{stem}" if where == "folders" else stem
        expected[f"{key}.jpg"] = label
        members += [(f"{key}.jpg", b"x"), (f"{key}.txt", b"a caption")]
        members += [(f"{key}.seg.png", b"y")] * has_masks
        members += [(f"{key}.cls", f"{label}\n".encode())] * (where == "cls")
        members += [(f"{key}.json", json.dumps({"y": 1, "Label": label}).encode())] * (
            where == "json"
        )
        spare += 1 + has_masks
    tar = write_tar(new_folder() / "a.tar", data.draw(st.permutations(members)))
    found, left_out, said = read(tar)
    assert (found, left_out) == (expected, spare)
    assert ("data.images" in said) == has_masks
    if has_masks:
        masks = {name.replace(".jpg", ".seg.png"): label for name, label in expected.items()}
        assert read(tar, images="seg.png")[:2] == (masks, spare)


CAPTIONS = st.sampled_from(["two\nlines here", "#sunset", 'a 5" nail, bent', "a;b\tc", "\n\n#x"])


@given(STEMS, st.sampled_from(",;\t"), st.sampled_from(["", "train", "images"]), st.data())
def test_each_row_of_a_table_gives_its_image_and_its_label(stems, delimiter, beside, data):
    folder, ending = new_folder(), data.draw(st.sampled_from(["", ".JPEG"]))
    columns = data.draw(st.permutations(["caption", "image_id", "x", "y", "species", ""]))
    rows, expected = [], {}
    for number, stem in enumerate(stems):
        label = KINDS[number % 3]
        rows.append({"": number, "caption": data.draw(CAPTIONS), "species": label})
        rows[-1] |= {"image_id": stem + ending, "x": number / 2, "y": number}
        expected[str(Path(beside, f"{stem}.JPEG"))] = label
    rows.insert(2, {"caption": "total", "x": 12})
    touch(*(folder / name for name in expected))
    touch(*(folder / "test" / f"{stem}.JPEG" for stem in stems))
    with (folder / "train.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    found, left_out, said = read(folder / "train.csv")
    assert (found, left_out) == (expected, 1)
    assert "The labels are from species. data.labels can choose" in said
    assert [*read(folder / "train.csv", labels=("Y",))[0].values()] == [
        *map(str, range(len(stems)))
    ]


def test_a_late_label_is_found():
    names = [f"{number}.jpg" for number in range(60)]
    touch(*names)
    Path("late.csv").write_text("\n".join(names) + ",ant\n")
    assert read("late.csv")[0] == dict.fromkeys(names) | {"59.jpg": "ant"}
    assert inputs.quick_check("key", Path("late.csv").absolute(), "train", 8).unlabelled is None


def test_captions_are_no_classes_and_na_among_numbers_is_no_label():
    touch(*(names := [f"{number}.jpg" for number in range(9)]))
    Path("captions.tsv").write_text(
        "".join(f"{name}\ta photo called {name[0]}\n" for name in names)
    )
    found, _, said = read("captions.tsv")
    assert (found, "data.labels can choose" in said) == (dict.fromkeys(names), True)
    Path("r.csv").write_text("0.jpg,1\n1.jpg,NA\n")
    assert read("r.csv")[0] == {"0.jpg": "1", "1.jpg": None}


def test_keys_settle_what_a_table_does_not_tell():
    touch("one/a.png", "two/a.png", "one/m.png", "far/train/a.png", "far/val/a.png")
    Path("t.csv").write_text("mask,photo,cloud,rain\nm.png,a.png,1,0\n")
    touch("two/m.png")
    with pytest.raises(InputError, match=r"fit several folders: .*one, .*two, .*\. Set data\.root"):
        read("t.csv")
    one = Path("one").absolute()
    assert read("t.csv", root=one)[0] == {"one/a.png": None}
    both = read("t.csv", root=one, images="mask", labels=("cloud", "3"))[0]
    assert both == {"one/m.png": '["1", "0"]'}
    assert list(read("t.csv", "val", root=Path("far/train").absolute())[0]) == ["far/val/a.png"]
    with pytest.raises(InputError, match=r"data\.labels is snow, but .* has mask, photo, cloud"):
        read("t.csv", root=one, labels=("snow",))


def test_coco_finds_its_images_and_matches_ids_however_they_are_written():
    touch("val/a.jpg", "val/b.jpg", "train/a.jpg", "train/b.jpg")
    content = {"images": [{"id": 1, "file_name": "a.jpg"}, {"id": "002", "file_name": "b.jpg"}]}
    content["categories"] = [{"id": "5", "name": "ant"}]
    content["annotations"] = [{"image_id": id_, "category_id": 5} for id_ in ("1", 2.0, 3)]
    Path("val.json").write_text(json.dumps(content))
    assert read("val.json")[:2] == ({"val/a.jpg": "ant", "val/b.jpg": "ant"}, 1)


def test_shards_are_found_beside_a_picture_but_not_beside_what_they_held():
    touch("set/cover.png", "set/_tmp/log")
    write_tar("set/0.tar", [(f"{number}.jpg", b"x") for number in range(6)])
    assert [len(read("set")[0]), read("set")[1]] == [6, 2]
    assert list(read("set", format="folder")[0]) == ["cover.png"]
    touch(*(f"set/{number}.jpg" for number in range(6)))
    with pytest.raises(InputError, match=r"Set data\.format to folder or shards"):
        read("set")
    touch(*(f"set/{number}.jpg" for number in range(20)))
    assert "data.format=shards" in read("set")[2]

    Path("twice.tar").write_bytes(2 * Path("set/0.tar").read_bytes())
    with pytest.raises(InputError, match="goes on after its end"):
        read("twice.tar")


def test_pandas_row_numbers_are_no_names_and_lines_of_json_are_a_table():
    touch(*(f"images/{number}.png" for number in range(6)))
    Path("a.csv").write_text(",id,label\n0,4,ant\n1,5,bee\n")
    records = [{"file_name": "4.png", "label": "ant"}, {"label": "bee", "file_name": "5.png"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read("a.csv")[0] == read("a.jsonl")[0] == {"images/4.png": "ant", "images/5.png": "bee"}
