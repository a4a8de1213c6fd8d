"""Arrays and tables that hold the images themselves."""

import io
import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpc.errors import InputError
from pipelines.choices import Choices
from pipelines.decoding import decoders
from pipelines.decoding.images import BadImage
from pipelines.plan import Plan
from pipelines.reading.reader import Piece, Reader
from pipelines.reading.sources import open_source
from pipelines.reading.staging import staged
from pipelines.stores.arrays import npy, source

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 4000, (50, 6, 7, 2), np.uint16)
LABELS = RANDOM.integers(0, 3, 50)


def opened(path, split="train", **choices):
    return open_source(Path(path).absolute(), split, Choices(**choices))


def labels_of(found):
    return [[*found.classes, None][label] for label in found.labels]


def write_parquet(path, columns, names=(), **options):
    """Write what Hugging Face's datasets would, with its description of a ClassLabel."""
    features = {"label": {"names": list(names), "_type": "ClassLabel"}} if names else {}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns).replace_schema_metadata(about), path, **options)


def write_stores(images, labels):
    """Return the paths of stores that all hold these images, each in another layout."""
    for name, stored in (("c", images), ("f", np.asfortranarray(images))):
        np.save(f"{name}_images.npy", stored)
        np.save(f"{name}_labels.npy", labels)
        np.savez(f"{name}.npz", x=stored, y=np.eye(labels.max() + 1)[labels])
        np.savez_compressed(f"{name}-small.npz", images=stored, labels=labels[:, None])
    settings = {"plain": {}, "gzip": {"chunks": (7, 3, 3, 1), "compression": "gzip"}}
    for name, options in (settings | {"blosc": hdf5plugin.Blosc()}).items():
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset(
                "set/images", data=images.astype(images.dtype.newbyteorder()), **options
            )
            file["set/labels"], file["set/ids"] = labels.astype("S"), np.arange(len(labels))
    for version, options in ((2, {}), (3, {"shards": (12, *images.shape[1:])})):
        group = zarr.open_group(f"{version}.zarr", zarr_format=version)
        group.create_array("images", data=images, chunks=(4, *images.shape[1:]), **options)
        group.create_array("label", data=labels)
    kind = pa.list_(pa.list_(pa.list_(pa.from_numpy_dtype(images.dtype))))
    for part, rows in enumerate(np.array_split(np.arange(len(images)), 2)):
        columns = {"image": pa.array(images[rows].tolist(), kind), "label": labels[rows]}
        write_parquet(f"hub/data/train-0000{part}-of-00002.parquet", columns, row_group_size=9)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    write_parquet("tensors.parquet", {"image": tensors, "label": labels})
    arrays = [f"{name}{end}" for name in "cf" for end in ("_images.npy", ".npz", "-small.npz")]
    return [
        *arrays,
        "plain.h5",
        "gzip.h5",
        "blosc.h5",
        "2.zarr",
        "3.zarr",
        "hub",
        "tensors.parquet",
    ]


def test_every_layout_gives_the_rows_and_labels_that_were_written(monkeypatch):
    monkeypatch.setattr(npy, "LEAST_CHUNK_BYTES", 500)
    order = RANDOM.permutation(50).tolist()
    for path in write_stores(IMAGES, LABELS):
        found = opened(path)
        assert labels_of(found) == list(map(str, LABELS)), path
        for each in (found, staged(found, Path("stage").absolute())):
            rows = [decoders.decode(row).values for row in each.fetch([*order, *range(50)])]
            np.testing.assert_array_equal(rows, IMAGES[[*order, *range(50)]], err_msg=path)


def test_a_split_is_found_by_its_name_and_a_choice_is_told():
    arrays = {"train_images": IMAGES, "val_images": IMAGES[:4], "train_masks": IMAGES + 1}
    np.savez("a.npz", **arrays, train_labels=LABELS, val_labels=[-1, 0, 1, 2], train_age=LABELS + 5)
    assert labels_of(opened("a.npz", "val")) == [None, "0", "1", "2"]
    said = " ".join(opened("a.npz").remarks.sentences())
    assert "from train_images. data.images can choose train_masks" in said
    assert "from train_labels. data.labels can choose train_age" in said
    chosen = opened("a.npz", images="train_masks", labels=("train_age",))
    assert (chosen.classes, chosen.fetch([3])[0].max()) == (["5", "6", "7"], IMAGES[3].max() + 1)
    assert len(opened("a.npz", "val", images="train_images")) == 4
    with pytest.raises(InputError, match=r"val_labels is shaped \(4,\)"):
        opened("a.npz", labels=("val_labels",))


def test_parquet_gives_its_files_with_the_names_of_their_classes():
    Image.new("RGB", (5, 4), "teal").save(file := io.BytesIO(), "PNG")
    cells = [{"bytes": file.getvalue(), "path": "a.png"}, {"bytes": None, "path": "b.png"}, None]
    for split, labels in (("train", [1, 0, -1]), ("test", [0, 0, 0])):
        columns = {"image": cells, "label": labels}
        write_parquet(f"hub/data/{split}-00000-of-00001.parquet", columns, ["zebra", "ant"])
    Path("hub/data/b.png").write_bytes(b"beside")
    found = opened("hub/data")
    assert labels_of(found) == ["ant", "zebra", None]
    assert found.fetch([0, 1]) == [file.getvalue(), b"beside"]
    assert isinstance(found.fetch([2])[0], BadImage)
    assert found.remarks.left_out["files, which are in the split test"]["count"] == 1
    assert labels_of(opened("hub", "val")) == ["zebra"] * 3


def test_each_plane_of_an_ome_zarr_and_each_small_array_of_an_hdf5_file_is_an_image():
    stack = RANDOM.integers(0, 999, (2, 3, 5, 8, 9), np.uint16)
    levels = {"axes": [{"name": axis} for axis in "tczyx"], "datasets": [{"path": n} for n in "01"]}
    group = zarr.open_group("a.zarr", attributes={"ome": {"multiscales": [levels]}})
    group.create_array("0", data=stack, chunks=(1, 1, 2, 4, 4))
    group.create_array("1", data=stack[..., ::2, ::2])
    planes = stack.transpose(0, 2, 3, 4, 1).reshape(10, 8, 9, 3)
    np.testing.assert_array_equal(opened("a.zarr").fetch(range(10)), planes)

    with h5py.File("a.h5", "w") as file:
        for number, image in enumerate(IMAGES):
            file[f"{'ab'[number // 25]}/{number:02d}"] = image
    assert labels_of(opened("a.h5")) == ["a"] * 25 + ["b"] * 25
    np.testing.assert_array_equal(opened("a.h5").fetch(range(50)), IMAGES)


def test_a_damaged_store_is_named_and_no_pickle_is_loaded(monkeypatch):
    write_stores(IMAGES, LABELS)
    for name in ("c_images.npy", "c.npz", "gzip.h5", "tensors.parquet"):
        Path(name).write_bytes(Path(name).read_bytes()[:-900])
        with pytest.raises(InputError, match=name):
            opened(name)
    Path("2.zarr/images/1.0.0.0").write_bytes(b"junk")
    Path("2.zarr/images/2.0.0.0").unlink()
    found = opened("2.zarr")
    assert [isinstance(row, BadImage) for row in found.fetch([3, 4, 7, 8, 12])] == [0, 1, 1, 1, 0]
    assert "1 of the 13 chunks have no file" in found.remarks.notes[-1]

    np.savez("objects.npz", x=IMAGES, y=LABELS.astype(object))
    about = json.loads((file := Path("2.zarr/images/.zarray")).read_text())
    file.write_text(json.dumps(about | {"compressor": {"id": "pickle"}}))
    for name in ("objects.npz", "2.zarr"):
        with pytest.raises(InputError, match="pickle"):
            opened(name)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="pip install h5py"):
        opened("plain.h5")


@given(st.lists(st.integers(1, 30), min_size=3, max_size=20), st.integers(1, 8), st.data())
def test_an_epoch_in_lanes_takes_each_image_once(lengths, lanes, data):
    images, starts = sum(lengths), np.cumsum([0, *lengths[:-1]])
    batch_size = data.draw(st.integers(2, images))
    plan = Plan(seed=1, images=images, batch_size=batch_size, lanes=lanes, chunk_starts=(*starts,))
    taken = np.concatenate([plan.batch(step) for step in range(plan.steps_per_epoch)])
    assert len({*taken.tolist()} & {*range(images)}) == images - images % batch_size


def test_a_store_too_large_to_keep_is_mixed_and_read_about_once_an_epoch(monkeypatch):
    monkeypatch.setattr(source, "KEPT_BYTES", 16 * 40 * 64 * 3)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((4000, 8, 8, 3), "u1"), chunks=(40, 8, 8, 3))
    found, reads = opened("a.h5"), Counter()
    (part,) = found._parts
    counted = lambda start, end: reads.update([start]) or part.read(start, end)  # noqa: E731
    found._parts = [replace(part, read=counted)]
    starts, lanes = found.chunks
    plan = Plan(seed=0, images=4000, batch_size=32, lanes=lanes, chunk_starts=(*starts,))
    for _, indices, _ in Reader(found).ahead(
        (Piece(n, 0, True), plan.batch(n)) for n in range(125)
    ):
        assert len({*(indices // 40)}) >= 8
        assert len(found._kept) <= 16
    assert 100 <= reads.total() <= 125
    assert {*plan.batch(0) // 40} != {*plan.batch(125) // 40}


def test_labels_reach_their_rows_however_tools_store_them():
    cells = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES[:3])
    write_parquet(
        "a.parquet", {"x": cells, "label": pa.array(["a", "b", None]).dictionary_encode()}
    )
    write_parquet("b.parquet", {"x": cells, "label": [None, -1, 1]}, ["a", "b"])
    write_parquet("hive/label=a%20b/0.parquet", {"x": cells})
    np.savez("c.npz", trainX=IMAGES[:3], trainY=[[0, 1, 1]], testX=IMAGES, class_names=["a", "b"])
    Path("apart").mkdir()
    for name, values in (("x", IMAGES[:3]), ("y", np.reshape([4, 5, 4], (3, 1, 1, 1)))):
        with h5py.File(f"apart/train_{name}.h5", "w") as file:
            file[name] = values
    for number, name in enumerate(("each/a/0.npz", "each/a/1.npz", "each/b/0.npz")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(name, IMAGES[number])
    expected = {"a.parquet": ["a", "b", None], "b.parquet": [None, None, "b"], "hive": ["a b"] * 3}
    expected |= {"c.npz": ["a", "b", "b"], "apart": ["4", "5", "4"], "each": ["a", "a", "b"]}
    for path, labels in expected.items():
        assert labels_of(opened(path)) == labels, path
        np.testing.assert_array_equal(opened(path).fetch(range(3)), IMAGES[:3])


def test_netcdfs_scale_offset_and_fill_value_are_applied():
    with h5py.File("a.nc", "w") as file:
        file["x"] = np.array([[[-9999, 0], [100, 200]]], "i2")
        file["x"].attrs.update({"scale_factor": 0.25, "add_offset": 273, "_FillValue": -9999})
    found = opened("a.nc", axes="nyx").fetch([0])
    np.testing.assert_array_equal(found, [[[np.nan, 273], [298, 323]]])
