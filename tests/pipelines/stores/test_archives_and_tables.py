"""Zip files, MATLAB's files and Arrow folders."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import scipy.io
from PIL import Image

from hpc.errors import InputError, Problem
from pipelines.stores import changes
from tests.pipelines.stores.scans.writing import assert_images, dicom, new, noise, opened, reasons
from tests.pipelines.stores.test_stores import labels_of

IMAGES = noise(6, 8, 10, 3, dtype="u1")
PETS = ["cat", "dog"] * 3


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError


def write_zip(name, members, method=zipfile.ZIP_DEFLATED, file=io.BytesIO):
    with zipfile.ZipFile(content := file(), "w", method) as archive:
        for member, own in members.items():
            archive.writestr(member, own)
    new(name).write_bytes(content.getvalue())
    return Path(name)


def write_matlab(name, version, **variables):
    if version == 5:
        scipy.io.savemat(name, variables, do_compression=True)
        return name
    with h5py.File(name, "w", userblock_size=512) as file:
        for title, values in variables.items():
            is_cell = values.dtype == object
            if is_cell:
                for text in values:
                    file[f"#refs#/{text}"] = np.array([[*map(ord, text)]], "u2").T
                    file[f"#refs#/{text}"].attrs["MATLAB_class"] = np.bytes_("char")
                values = np.array([[file[f"#refs#/{x}"].ref for x in values]], h5py.ref_dtype)
            own = file.create_dataset(title, data=values.T, chunks=not is_cell or None)
            own.attrs["MATLAB_class"] = np.bytes_("cell" if is_cell else "double")
    with Path(name).open("r+b") as file:
        file.write(b"MATLAB 7.0 MAT-file".ljust(124) + b"\0\2IM")
    return name


def write_arrow(name, images, writer=pa.ipc.new_stream, **options):
    features = {"image": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": PETS[:2]}}
    columns = {
        "site": pa.array(["here"] * len(images)).dictionary_encode(),
        "image": [{"bytes": png(each), "path": None} for each in images],
        "kind": np.arange(len(images)) % 2,
    }
    table = pa.table(
        columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    with writer(str(new(name)), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=4)
    return name


@pytest.mark.parametrize(
    "how", [(zipfile.ZIP_STORED,), (zipfile.ZIP_DEFLATED,), (zipfile.ZIP_DEFLATED, Pipe)]
)
def test_a_zip_file_is_read_as_the_folder_that_it_unpacks_to(how):
    members = {"__MACOSX/pets/._0.png": b"", "pets/notes.txt": b"", "pets/train/": b""}
    for n, (image, pet) in reversed([*enumerate(zip(IMAGES, PETS, strict=True))]):
        members[f"pets/{'train' if n < 4 else 'val'}/{pet}é/{n}.png"] = png(image)
    shutil.unpack_archive(write_zip("pets.zip", members, *how), ".")
    for split, order in (("train", [0, 2, 1, 3]), ("val", [4, 5])):
        assert_images(source := opened("pets.zip", split), IMAGES[order])
        assert labels_of(source) == labels_of(opened("pets", split))


def test_the_folder_that_holds_all_of_a_zip_file_is_no_class():
    write_zip("pets.zip", {f"pets/{pet}/0.png": png(IMAGES[0]) for pet in PETS[:2]})
    assert labels_of(opened("pets.zip")) == PETS[:2]


def test_several_zip_files_are_one_set_and_dicom_needs_no_extension():
    for pet, image in zip(PETS[:2], IMAGES, strict=False):
        write_zip(f"{pet}.zip", {f"{pet}/IM1": dicom("a", image, "RGB").read_bytes()})
    assert_images(source := opened("*.zip"), IMAGES[:2])
    assert labels_of(source) == PETS[:2]


def test_a_damaged_member_is_bad_and_an_unusable_zip_file_is_refused(monkeypatch):
    members = {f"{n}.png": png(image) for n, image in enumerate(IMAGES[:2])}
    content = write_zip("a.zip", members, zipfile.ZIP_STORED).read_bytes()
    Path("a.zip").write_bytes(content.replace(members["0.png"][60:70], bytes(10)))
    source = opened("a.zip")
    monkeypatch.setattr(changes, "SHARD_CHECK_S", 0)
    source.files.index.listed_ns = 0
    os.utime("a.zip")
    assert reasons(source) == ["it is damaged in the zip file: its checksum is wrong", None]
    write_zip("a.zip", {"00.png": members["0.png"], ".png": members["1.png"]}, zipfile.ZIP_STORED)
    source.changes._shards.clear()
    with pytest.raises(Problem, match="has changed"):
        source.fetch([1])
    Path("cut.zip").write_bytes(content[:-30])
    with pytest.raises(InputError, match="not a whole zip file"):
        opened("cut.zip")
    with pytest.raises(InputError, match="another method than deflate"):
        opened(write_zip("b.zip", members, zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_has_its_images_last_and_counts_from_one(version):
    numbers, names = np.arange(6.0)[:, None] % 2 + 1, np.array(PETS[:2], object)
    write_matlab("a.mat", version, X=IMAGES.transpose(1, 2, 3, 0), y=numbers, classes=names)
    for told in (None, "hdf5"):
        assert_images(source := opened("a.mat", format=told), IMAGES)
        assert labels_of(source) == PETS
    write_matlab("python.mat", version, X=IMAGES, y=numbers.T)
    assert_images(opened("python.mat"), IMAGES)
    write_matlab("grey.mat", version, X=IMAGES[..., 0].transpose(1, 2, 0))
    with pytest.raises(InputError, match=r"Set data\.axes"):
        opened("grey.mat")
    assert_images(opened("grey.mat", axes="yxn"), IMAGES[..., 0])


def test_a_matlab_file_may_be_one_image_in_a_struct_or_only_describe_photos():
    for n, image in enumerate(IMAGES[:2]):
        scan = {"image": image, "label": PETS[n], "spectrum": np.ones((8, 10))}
        scipy.io.savemat(new(f"set/{n}.mat"), {"scan": scan, "raw": 1j * np.ones((8, 10, 3))})
    assert_images(source := opened("set"), IMAGES[:2])
    assert labels_of(source) == PETS[:2]
    for n, image in enumerate(IMAGES[2:4]):
        Path(f"set/{n}.png").write_bytes(png(image))
    assert_images(opened("set"), IMAGES[2:4])


def test_a_saved_dataset_dict_has_its_splits_and_its_class_names():
    new("set/dataset_dict.json").write_text(json.dumps({"splits": ["train", "other"]}))
    write_arrow("set/train/data-00000-of-00002.arrow", IMAGES)
    write_arrow("set/train/data-00001-of-00002.arrow", IMAGES[:2])
    write_arrow("set/train/cache-12ab.arrow", IMAGES)
    write_arrow("set/other/data-00000-of-00001.arrow", IMAGES[2:])
    assert_images(source := opened("set"), [*IMAGES, *IMAGES[:2]])
    assert (labels_of(source), source.chunks) == (PETS + PETS[:2], None)
    assert_images(opened("set", "val", val_split="other"), IMAGES[2:])
    assert labels_of(opened("set", labels=("site",))) == ["here"] * 8


def test_a_compressed_arrow_file_is_read_by_batches_and_a_cut_one_is_refused():
    source = opened(write_arrow("a.arrow", IMAGES, pa.ipc.new_file, compression="zstd"))
    assert_images(source, IMAGES)
    assert source.chunks.starts.tolist() == [0, 4]
    os.truncate(write_arrow("b.arrow", IMAGES), Path("b.arrow").stat().st_size - 100)
    with pytest.raises(InputError, match="can't be read as arrow"):
        opened("b.arrow")
