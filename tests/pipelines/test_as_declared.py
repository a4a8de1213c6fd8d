"""Each format is written with random axes, bands and splits, and gives back what was written."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from pipelines.config import ViewsConfig
from pipelines.decoding import conversion, decoders
from pipelines.reading import measuring
from pipelines.reading.holding_out import open_split
from tests.pipelines.formats.test_formats import touch
from tests.pipelines.formats.test_nothing_lost import new_folder, read, write_tar
from tests.pipelines.stores.test_stores import labels_of, write_parquet

NAMES = {"n": "sample", "t": "time", "z": "depth", "c": "band", "y": "lat", "x": "lon"}


def as_a_user(path, *words, split="train"):
    """Return a split's images, their labels, and the keys that `scan` would print."""
    settings = recipe.load("simclr.yaml", [f"data.path={path}", *words])
    data = settings.data
    source = open_split(data.path, split, data, settings.choices_for(split), settings.run)
    pixels = measuring.measure(source, data, ViewsConfig())
    contents = source.fetch(range(len(source)))
    images = [conversion.converted(decoders.decode(each), pixels)[0] for each in contents]
    return np.array(images), labels_of(source), source.layout.as_keys(split)


def assert_reads(path, words, images, labels=None, split="train"):
    """The keys that are printed must give the same."""
    *found, keys = as_a_user(path, *words, split=split)
    for own_images, own_labels in (found, as_a_user(path, *keys, split=split)[:2]):
        np.testing.assert_array_equal(own_images, images, err_msg=str(keys))
        assert labels is None or own_labels == list(labels)


def values(*shape):
    return np.random.default_rng(0).integers(1, 4000, shape, np.uint16)


def npy(array):
    return decoders.as_file(np.asarray(array))


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_array(file, array, axes, labels, *, names_its_axes):
    names = [NAMES[letter] for letter in axes] if names_its_axes else None
    if file.suffix == ".npy":
        np.save(file, np.asfortranarray(array) if "t" in axes else array)
        np.save(file.with_name("labels.npy"), labels)
    elif file.suffix == ".npz":
        (np.savez if "t" in axes else np.savez_compressed)(file, x=array, y=labels)
    elif file.suffix == ".nc":
        with h5py.File(file, "w") as own:
            own.create_dataset("radiance", data=array, chunks=tuple(min(2, n) for n in array.shape))
            own["label"] = labels
            for axis, name in zip(own["radiance"].dims, names or (), strict=False):
                own[name] = np.arange(array.shape[names.index(name)])
                own[name].make_scale(name)
                axis.attach_scale(own[name])
    else:
        group = zarr.open_group(file, zarr_format=2 + ("t" in axes))
        named = {"dimension_names": names} if "t" in axes else {"fill_value": None}
        group.create_array("images", data=array, **named)
        if names and "t" not in axes:
            group["images"].attrs["_ARRAY_DIMENSIONS"] = names
        group.create_array("labels", data=labels)


@settings(max_examples=40)
@given(
    st.sampled_from(["nyx", "nyxc", "ntyxc", "nzyx"]).flatmap(st.permutations).map("".join),
    st.sampled_from(["images.npy", "a.npz", "a.nc", "a.zarr"]),
    st.lists(st.integers(2, 7), min_size=6, max_size=6),
    st.booleans(),
)
def test_a_stores_axes_come_from_the_file_or_the_key(axes, name, lengths, names_its_axes):
    length = dict(zip("ntzyxc", lengths, strict=True))
    array, file = values(*map(length.get, axes)), new_folder() / name
    counting = [letter for letter in axes if letter in "ntz"]
    expected = np.einsum(f"{axes}->{''.join(counting)}yx{'c' * ('c' in axes)}", array)
    expected = expected.reshape(-1, length["y"], length["x"], length["c"] if "c" in axes else 1)
    labels = np.arange(length[counting[0]]) + 10
    names_its_axes &= file.suffix in (".nc", ".zarr")
    write_array(file, array, axes, labels, names_its_axes=names_its_axes)
    each_label = labels.repeat(len(expected) // len(labels)).astype(str)
    assert_reads(file, [f"data.axes={axes}"] * (not names_its_axes), expected, each_label)


@pytest.mark.parametrize("axes", ["yxc", "cyx", "nyx", "yxcn"])
@pytest.mark.parametrize("way", ["folder", "glob", "list", "tar", "npz files", "one file"])
def test_the_key_gives_the_same_images_however_the_path_is_given(axes, way):
    arrays = values(3, *map({"y": 7, "x": 9, "c": 60, "n": 6}.get, axes))
    Path("set").mkdir()
    for number, array in enumerate(arrays):
        (np.savez if way == "npz files" else np.save)(f"set/{number}", array)
    Path("a.txt").write_text("".join(f"set/{number}.npy\n" for number in range(3)))
    write_tar("a.tar", [(f"{number}.npy", npy(array)) for number, array in enumerate(arrays)])
    path = {"glob": "set/*.npy", "list": "a.txt", "tar": "a.tar", "one file": "set/0.npy"}
    plane = "n" * ("n" in axes) + "yx" + "c" * ("c" in axes)
    expected = np.einsum(f"f{axes}->f{plane}", arrays[: 1 if way == "one file" else 3])
    expected = expected.reshape(-1, 7, 9, 60 if "c" in axes else 1)
    assert_reads(path.get(way, "set"), [f"data.axes={axes}"], expected)
    if way != "one file":  # Alone, an array with three long axes is a stack.
        with pytest.raises(InputError, match=r"Set data\.axes"):
            as_a_user(path.get(way, "set"))


@pytest.mark.parametrize("shape", [(64, 48, 3), (3, 64, 48), (32, 32, 100), (32, 32, 3, 100)])
def test_an_array_that_may_be_one_scene_needs_the_key(shape):
    np.save("a.npy", values(*shape))
    with pytest.raises(InputError, match=r"Set data\.axes"):
        as_a_user("a.npy")


def test_named_axes_that_contradict_the_usual_order_are_not_overruled():
    zarr.create_array("a.zarr", data=values(8, 9, 12), dimension_names=("lat", "lon", "month"))
    with pytest.raises(InputError, match=r"Set data\.axes"):
        as_a_user("a.zarr")


def write_splits(way, top, images, labels, splits):
    """Return the path of one set that holds all of the splits."""
    rows = {name: np.flatnonzero(np.array(splits) == name) for name in splits}
    files = [png(image) for image in images]
    each = list(enumerate(zip(files, labels, splits, strict=True)))
    if way in ("folder", "folder by class", "file names"):
        form = {"folder": "{s}/{c}/{n:02}", "folder by class": "{c}/{s}/{n:02}"}
        for n, (file, c, s) in each:
            touch(name := top / (form.get(way, "{c}/{s}_{n:02}") + ".png").format(s=s, c=c, n=n))
            name.write_bytes(file)
        return top
    if way in ("csv", "jsonl"):
        records = [{"file": f"{n}.png", "Split": s, "label": c} for n, (_, c, s) in each]
        for record, file in zip(records, files, strict=True):
            (top / record["file"]).write_bytes(file)
        lines = [";".join(row) for row in (records[0], *(record.values() for record in records))]
        lines = map(json.dumps, records) if way == "jsonl" else ["My photos;;", ";;", *lines]
        (top / f"all.{way}").write_text("\n".join(lines))
        return top / f"all.{way}"
    if way == "tar folders":
        return write_tar(top / "a.tar", [(f"{s}/{c}/{n}.png", file) for n, (file, c, s) in each])
    if way == "tar json":
        about = [
            (f"{n}.json", json.dumps({"label": c, "split": s}).encode()) for n, (_, c, s) in each
        ]
        return write_tar(top / "a.tar", [*about, *((f"{n}.png", file) for n, (file, *_) in each)])
    if way == "parquet column":
        write_parquet(top / "a.parquet", {"image": files, "label": labels, "split": splits})
    elif way == "array column":
        np.savez(top / "a.npz", images=images, labels=labels, split=splits)
    elif way == "arrays":
        by_name = {"x": images, "y": np.array(labels)}
        np.savez(
            top / "a.npz", **{f"{k}_{s}": x[rows[s]] for k, x in by_name.items() for s in rows}
        )
    for name, own in rows.items():
        if way == "tar files":
            pairs = [((f"{n}.png", files[n]), (f"{n}.cls", labels[n].encode())) for n in own]
            write_tar(top / f"set-{name}-0.tar", [member for pair in pairs for member in pair])
        elif way == "parquet files":
            columns = {"image": [files[n] for n in own], "label": [labels[n] for n in own]}
            write_parquet(top / f"{name}-0.parquet", columns)
        elif way == "hdf5 groups":
            with h5py.File(top / "a.h5", "a") as file:
                file[f"{name}/x"], file[f"{name}/y"] = images[own], np.array(labels, "S")[own]
    return top


@pytest.mark.parametrize(
    "way",
    ["folder", "folder by class", "file names", "csv", "jsonl", "tar folders", "tar json",
     "tar files", "parquet column", "parquet files", "array column", "arrays", "hdf5 groups"],
)  # fmt: skip
@settings(max_examples=3)
@given(
    st.sampled_from(["train", "Train", "training", "train2024"]),
    st.sampled_from(["val", "dev", "Validation", "val2024"]),
    st.booleans(),
)
def test_each_split_has_its_own_images_and_is_no_class(way, train, val, has_test):
    images = values(12, 6, 7, 3).astype("u1")
    labels, splits = ["ant"] * 6 + ["bee"] * 6, [train, val, "test" if has_test else train] * 4
    path = write_splits(way, new_folder(), images, labels, splits)
    for split, name in (("train", train), ("val", val)):
        own = np.flatnonzero(np.array(splits) == name)
        assert_reads(path, [], images[own], [labels[n] for n in own], split)
    if has_test:
        assert_reads(path, ["data.val_split=test"], images[2::3], labels[2::3], "val")


def test_splits_with_other_names_need_the_keys():
    images, labels = values(6, 6, 7, 3).astype("u1"), ["ant"] * 6
    for way in ("csv", "array column"):
        path = write_splits(way, new_folder(), images, labels, list("012012"))
        with pytest.raises(InputError, match=r"splits 0, 1, 2.*\n.*data\.train_split"):
            as_a_user(path)
        words = ["data.train_split=[0,2]", "data.val_split=1"]
        assert_reads(path, words, images[[0, 2, 3, 5]])
        assert_reads(path, words, images[[1, 4]], split="val")
        assert len(as_a_user(path, "data.split=none")[0]) == 6
    path = write_splits("tar files", new_folder(), images, labels, ["train", "val", "dev"] * 2)
    with pytest.raises(InputError, match=r"Set data\.val_split"):
        as_a_user(path, split="val")


def test_a_key_that_names_the_training_split_takes_images_and_labels_from_the_same_other():
    images = values(4, 6, 7, 3)
    np.savez(
        "a.npz", x_train=images, y_train=[0] * 4, x_dev=images + 1, x_test=images, y_test=[2] * 4
    )
    words = ["data.images=x_train", "data.labels=y_train"]
    assert_reads("a.npz", [*words, "data.val_split=test"], images, "2222", "val")
    with pytest.raises(InputError, match=r"data\.labels is y_train, but .* has x_dev"):
        as_a_user("a.npz", *words, split="val")


@pytest.mark.parametrize(
    ("train", "val"),
    [("cats_train", "cats_val"), ("train_256", "val_large"), ("imagesTr", "imagesTs"),
     ("ILSVRC/Data/train", "ILSVRC/Data/val"), ("train/images", "val/images")],
)  # fmt: skip
@pytest.mark.parametrize("way", ["set", "set/all.csv", "a.tar"])
def test_folders_that_are_named_alike_but_for_a_split_are_splits(train, val, way):
    labels = {f"{top}/{c}/0.png": c for top in (train, val) for c in ("ant", "bee")}
    touch(*(f"set/{name}" for name in labels))
    Path("set/all.csv").write_text("".join(f"{name},{c}\n" for name, c in labels.items()))
    write_tar("a.tar", [(name, b"") for name in labels])
    for split, top in (("train", train), ("val", val)):
        assert read(way, split)[0] == {x: c for x, c in labels.items() if x.startswith(top)}


@pytest.mark.parametrize(
    ("column", "cells"),
    [("data set", "train test"), ("is_valid", "False True"), ("IsTrain", "1 0")],
)
def test_a_column_of_splits_may_have_other_names(column, cells):
    touch("0.png", "1.png")
    rows = "".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells.split()))
    Path("a.csv").write_text(f"file,{column}\n{rows}")
    assert [read("a.csv", split)[0] for split in ("train", "val")] == [
        {"0.png": None},
        {"1.png": None},
    ]
    with pytest.raises(InputError, match="names a split"):
        read("*.png", train_split=("first",))


def test_a_class_may_be_called_train_or_have_a_splits_word_in_its_name():
    touch(*(f"set/{name}/0.jpg" for name in ("bus", "train", "test tube", "bullet_train")))
    assert sorted(read("set")[0].values()) == ["bullet_train", "bus", "test tube", "train"]
    touch("set/test.jpg", "set/bus/1.jpg")
    with pytest.raises(InputError, match=r"data\.split=none"):
        read("set")


BANDS = ("B02", "B03", "B08")


@pytest.mark.parametrize(
    ("form", "endings"),
    [
        ("{c}/p{n}/{b}.tif", "[B08.tif,B02.tif]"),
        ("{c}/tile{n}_{b}.tif", "[B08.tif,B02.tif]"),
        ("{b}/{c}/tile{n}.tif", "[B08/,B02/]"),
    ],
)
@pytest.mark.parametrize("way", ["folder", "list", "tar"])
def test_the_files_of_an_images_bands_are_joined_in_the_order_of_the_key(form, endings, way):
    images, labels, members = values(4, 3, 8, 6), ["ant", "ant", "bee", "bee"], []
    for (n, b), plane in zip(np.ndindex(4, 3), images.reshape(12, 8, 6), strict=True):
        touch(name := Path("set", form.format(c=labels[n], n=n, b=BANDS[b])))
        tifffile.imwrite(name, plane[::2, ::2] if b == 2 else plane)
        members.append((str(name), name.read_bytes()))
    images[:, 2] = images[:, 2, ::2, ::2].repeat(2, 1).repeat(2, 2)
    rows = (f"{name},{labels[at // 3]}\n" for at, (name, _) in enumerate(members))
    Path("a.csv").write_text("".join(rows))
    path = {"folder": "set", "list": "a.csv", "tar": write_tar("a.tar", members)}[way]
    with pytest.raises(InputError, match=r"a file for each band.*\n.*data\.images=\[B02"):
        as_a_user(path)
    assert_reads(path, [f"data.images={endings}"], images[:, [2, 0]].transpose(0, 2, 3, 1), labels)


def test_bands_may_be_columns_or_arrays_and_an_image_that_lacks_one_is_counted():
    images = values(5, 8, 6, 2)
    np.savez("a.npz", nir=images[..., 1], red=images[..., 0], labels=np.arange(5))
    cells = {name: [*map(npy, images[..., at])] for at, name in enumerate(("red", "nir"))}
    write_parquet("a.parquet", {name: pa.array(own) for name, own in cells.items()})
    for name, own in cells.items():
        for number, content in enumerate(own):
            Path(f"{number}_{name}.npy").write_bytes(content)
    Path("a.csv").write_text("nir,red\n" + "".join(f"{n}_nir.npy,{n}_red.npy\n" for n in range(5)))
    for path in ("a.npz", "a.parquet", "a.csv"):
        with pytest.raises(InputError, match=r"Set data\.images to one of them"):
            as_a_user(path)
        assert_reads(path, ["data.images=[red,nir]"], images)
    Path("3_red.npy").unlink()
    found, _, said = read("*.npy", bands=("red.npy", "nir.npy"))
    assert (len(found), "1 of the files, whose image lacks a band" in said) == (8, True)


@pytest.mark.parametrize(
    ("image", "mask", "key"),
    [
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png", "masks"),
        ("{c}/{n}.png", "{c}/{n}_mask.png", "_mask.png"),
        ("{c}/img_{n}.png", "{c}/seg_{n}.png", "seg*"),
        ("{c}/a_{n}_leftImg8bit.png", "{c}/a_{n}_gtFine_color.png", "_gtFine_color.png"),
        ("{c}/{n}/images/{n}.png", "{c}/{n}/masks/other.png", "masks"),
        ("JPEGImages/{c}/{n}.jpg", "Segmentation_{c}/{n}.png", "*Segmentation_*"),
        ("JPEGImages/{c}/{n}.jpg", "SegmentationClass/{c}/{n}.png", "SegmentationClass"),
    ],
)
@pytest.mark.parametrize("way", ["set", "a.txt", "a.tar"])
def test_masks_are_never_images(image, mask, key, way):
    pairs = [[x.format(c=c, n=n) for x in (image, mask)] for n, c in enumerate(["ant", "bee"] * 2)]
    touch(*(names := [f"set/{name}" for pair in pairs for name in pair]))
    Path("a.txt").write_text("\n".join(names))
    write_tar("a.tar", [(name, b"") for name in names])
    with pytest.raises(InputError, match=r"data\.masks=\S+ to leave them out") as asked:
        read(way)
    offered = str(asked.value).partition("data.masks=")[2].split()[0].rstrip("'")
    assert offered == key
    assert recipe.load("simclr.yaml", ["data.path=set", f"data.masks={key}"]).data.masks == (key,)
    found, left_out, _ = read(way, masks=(offered,))
    assert (sorted(x.removeprefix("set/") for x in found), left_out) == (
        sorted(x for x, _ in pairs),
        4,
    )
    assert way == "a.txt" or {*found.values()} == {"ant", "bee"}
    assert len(read(way, masks=("none",))[0]) == 8


def test_one_key_names_the_masks_of_every_split_and_a_list_may_pair_them_with_spaces():
    names = [
        f"{folder}/{n}.png" for n in "01" for folder in ("train", "trainannot", "val", "valannot")
    ]
    touch(*(f"set/{name}" for name in names))
    with pytest.raises(InputError, match=r"Set data\.masks=annot to"):
        read("set")
    assert list(read("set", "val", masks=("trainannot",))[0]) == ["val/0.png", "val/1.png"]
    Path("set/a.txt").write_text("".join(f"train/{n}.png trainannot/{n}.png\n" for n in "01"))
    assert read("set/a.txt")[0] == {"train/0.png": None, "train/1.png": None}


def test_each_kind_of_mask_is_asked_about_until_the_key_names_all():
    touch(*(f"set/{folder}/{n}.png" for n in "01" for folder in ("images", "mask", "1st_manual")))
    with pytest.raises(InputError, match=r"'data\.masks=\[mask,1st_manual\]'"):
        read("set", masks=("mask",))
    assert len(read("set", masks=("mask", "1st_manual"))[0]) == 2


def test_files_that_differ_only_in_their_last_words_may_be_bands():
    touch(*(f"set/POS00{n}_{stain}.TIF" for n in range(3) for stain in "DFR"))
    with pytest.raises(InputError, match=r"data\.images=\[D\.TIF,F\.TIF,R\.TIF\]"):
        read("set")
    assert len(read("set", images=".TIF")[0]) == 9


@pytest.mark.parametrize(
    "form",
    ["r0{n}f01-ch{b}sk1fl1.tiff", "A0{n}_T1Z01C0{b}.tif", "B0{b}_2020_{n}.tif", "a{n}_c{b}.tif",
     "a{n}_w{b}0123456{b}-89ab-cdef-0123-456789abcdef.tif", "a{n}_{colour}.jpg"],
)  # fmt: skip
def test_the_key_that_is_offered_joins_a_microscopes_files(form):
    names = [form.format(n=n, b=b, colour=["blue", "red"][b]) for n in range(3) for b in range(2)]
    touch(*(f"set/{name}" for name in names))
    with pytest.raises(InputError, match="a file for each band") as asked:
        read("set")
    offered = str(asked.value).split("'")[1]
    bands = recipe.load("simclr.yaml", ["data.path=set", offered]).data.images
    assert list(read("set", bands=bands)[0]) == names


def test_a_picture_of_each_files_name_needs_the_key_and_a_class_of_tiffs_is_no_preview():
    touch(*(f"set/{c}/{n}.tif" for c in ("fist", "thumbs_up", "overview") for n in range(2)))
    assert len(read("set")[0]) == 6
    touch(*(name.with_suffix(".jpg") for name in Path("set/fist").iterdir()))
    with pytest.raises(InputError, match=r"Set data\.images to \.jpg or to \.tif"):
        read("set/fist")


def test_an_array_of_labels_for_each_pixel_is_a_mask():
    images = values(3, 16, 16, 3)
    Path("set").mkdir()
    for number, image in enumerate(images):
        np.savez(f"set/{number}", image=image, label=image[..., 0] % 2)
    assert_reads("set", [], images, [None] * 3)


def test_a_mask_in_a_column_or_an_array_is_left_out_and_a_key_names_an_unusual_one():
    images = values(5, 8, 6, 3)
    np.savez("a.npz", photos=images, masks=images.astype("u8"))
    assert_reads("a.npz", [], images)
    np.savez("b.npz", photos=images, outlines=images.astype("u8"))
    write_parquet("b.parquet", {"outlines": [*map(npy, images + 1)], "photos": [*map(npy, images)]})
    for path in ("b.npz", "b.parquet"):
        with pytest.raises(InputError, match=r"may be the images: (photos|outlines)"):
            as_a_user(path)
        assert_reads(path, ["data.masks=outlines"], images)


@pytest.mark.parametrize("ending", ["npy", "tif", "npz"])
def test_previews_do_not_change_what_a_folder_is(ending):
    images = values(3, 8, 8, 5)
    write = {"npy": np.save, "npz": np.savez}.get(ending) or (
        lambda name, image: tifffile.imwrite(name, image, photometric=1, planarconfig="contig")
    )
    touch("set/preview.png", "set/quicklook_1.jpg", "set/thumbnails/0.png", "set/thumbnails/1.png")
    for number, image in enumerate(images):
        write(f"set/{number}.{ending}", image)
    assert_reads("set", [], images)


@pytest.mark.parametrize("image", ["png", "npy"])
@pytest.mark.parametrize(
    ("field", "write", "words"),
    [
        ("cls", lambda n: b"%d" % n, []),
        ("cls.npy", lambda n: npy(np.int64(n)), []),
        ("label.npy", lambda n: npy([float(n)]), []),
        ("label.txt", lambda n: b"%d\n" % n, []),
        ("meta.json", lambda n: b'{"class": %d}' % n, []),
        ("species.npy", lambda n: npy(str(n)), ["data.labels=species"]),
    ],
)
def test_a_label_may_be_any_kind_of_member_beside_any_kind_of_image(image, field, write, words):
    images = values(3, 6, 7, 3).astype("u1")
    members = [(f"{n}.{image}", {"png": png, "npy": npy}[image](x)) for n, x in enumerate(images)]
    write_tar("a.tar", members + [(f"{n}.{field}", write(n + 4)) for n in range(3)])
    assert_reads("a.tar", words, images, "456")


def test_a_pickled_label_is_refused_and_each_file_may_hold_its_images_label():
    write_tar("a.tar", [("0.png", b""), ("0.label.pyd", b"")])
    with pytest.raises(InputError, match="is a pickle, which is never loaded"):
        read("a.tar", labels=("label",))
    images = values(3, 6, 7, 3)
    Path("set").mkdir()
    for number, image in enumerate(images):
        np.savez(f"set/{number}", image=image, label=7 - number)
    assert_reads("set", [], images, "765")
